"""The analytic gate as a classifier by itself, with no experts."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcl.experiments.methods.learner import Learner, Setup, likeliest, positions_among
from fastcl.experiments.scenarios.stream import Batch
from fastcl.nn import AnalyticGate


class AnalyticLearner(Learner):
    model: AnalyticGate
    takes_steps = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = AnalyticGate(setup.stream.input_shape[1], features=self.recipe.gate_features)
        self.model.to(setup.device)

    def start_task(self, index: int) -> None:
        """It learns in `end_task` alone."""

    def step(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def end_task(self, index: int) -> None:
        classes, train = self.setup.classes_of(index), self.stream.tasks[index].train
        batches = ((x, n, positions_among(classes, y)) for x, n, y in self.read(train))
        self.model.learn_task(batches, len(classes))

    def can_predict(self, index: int) -> bool:
        return index < len(self.model.class_counts)

    def save_model(self, path: Path) -> None:
        from fastcl.estimators import SequenceClassifier  # These import scikit-learn.
        from fastcl.estimators.knowledge import Knowledge
        from fastcl.estimators.models import SequenceModel

        stream, names = self.stream, np.array(self.stream.class_names)
        labels = torch.tensor([label for task in stream.tasks for label in task.classes])
        counts = torch.cat([task.train.labels for task in stream.tasks]).bincount(
            minlength=len(names)
        )
        scaling: Any = stream.scaling
        model = SequenceModel.of_gate(self.model, scaling, labels, counts)
        known = Knowledge(
            model, names, counts.double().numpy(), counts.numpy() > 0, 0, stream.longest
        )
        SequenceClassifier._knowing(known, features=self.model.features).save(path)

    def answers(self, batch: Batch, task: int | None) -> Tensor:
        x, lengths, _ = batch
        parts = self.model.scores(x, lengths).split(self.model.class_counts, 1)
        tasks = range(len(parts)) if task is None else [task]
        labels = torch.cat([self.setup.classes_of(index) for index in tasks])
        # A label that several tasks share has the sum of their scores.
        classes, columns = labels.unique(return_inverse=True)
        joined = torch.cat([parts[index] for index in tasks], 1)
        scores = joined.new_zeros(len(x), len(classes)).index_add_(1, columns, joined)
        return likeliest(scores, classes)
