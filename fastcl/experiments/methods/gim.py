"""GIM, trained by the recipe of `fastcl.estimators`."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from fastcl.estimators.gim.linear_memory import settle_memories
from fastcl.estimators.gim.optimizer import minimise
from fastcl.estimators.gim.saved_model import SavedModel
from fastcl.estimators.gim.training import make_gim, start_task
from fastcl.experiments.methods.frozen import FrozenOutputs
from fastcl.experiments.methods.learner import NO_ANSWER, Learner, Setup, likeliest, share_of
from fastcl.experiments.scenarios.stream import Batch
from fastcl.nn import GIM


class GimLearner(Learner):
    model: GIM
    freezes_tasks = True

    def __init__(self, setup: Setup, cell: str) -> None:
        super().__init__(setup)
        self.model = make_gim(self.stream.input_shape[1], cell, self.recipe).to(setup.device)
        self._frozen = FrozenOutputs(self.model.experts)
        self._evidence: dict[tuple[int, int], Tensor] = {}

    def start_task(self, index: int) -> None:
        classes, length = self.stream.tasks[index].classes, self.stream.lengths[index]
        self.optimizers = start_task(self.model, classes, self.recipe, length)

    def step(self, batch: Batch) -> Tensor:
        x, lengths, y = batch
        return minimise(self.model(x, y, lengths=lengths), self.model, self.optimizers)

    def end_task(self, index: int) -> None:
        settle_memories(self.model)
        self.model.end_task(self.read(self.stream.tasks[index].train))

    def can_predict(self, index: int) -> bool:
        return index < self.model.task_count

    def answers(self, batch: Batch, task: int | Tensor | None) -> Tensor:
        x, lengths, _ = batch
        labels, has_answer = self.model._answers(x, lengths, task)
        return labels.where(has_answer, NO_ANSWER)

    def test_answers(self, index: int) -> Iterator[tuple[Tensor, Tensor]]:
        gim = self.model
        for number, (x, lengths, y) in enumerate(self.read(self.stream.tasks[index].test)):
            key = index, number
            evidence = self._evidence[key] = gim._evidence(x, lengths, self._evidence.get(key))
            outputs = self._frozen.every_output(key, x, lengths)
            yield likeliest(gim._probabilities(evidence, outputs), gim.classes), y

    def save_model(self, path: Path) -> None:
        if self.stream.scaling is not None:
            SavedModel(
                self.model, self.stream.scaling, self.stream.class_names, self.stream.longest
            ).save(path)

    def figures(self, embeddings: list[Tensor]) -> dict[str, Any]:
        """How well the gate routes, and how alike it finds the tasks."""
        gim, read, tasks = self.model, self.read, self.stream.tasks
        confusion, group_routing, group_accuracy, relatedness = [], [], [], []
        with self.evaluating():
            for index, task in enumerate(tasks):
                chosen = torch.cat(
                    [gim.route(x, lengths) for x, lengths, _ in read(task.test)]
                ).cpu()
                confusion.append(
                    (chosen.bincount(minlength=len(tasks)).double() / len(chosen)).tolist()
                )
                relatedness.append(gim.relatedness(read(task.test), index).tolist())

                # The paper's protocol: each batch comes from one task, and votes as one group.
                routed, right = [], []
                for x, lengths, y in map(self.prepared, task.test.batches(self.recipe.group_size)):
                    voted = gim.route(x, lengths, groups=0 * y)
                    routed.append(voted == index)
                    right.append(self.answers((x, lengths, y), voted) == y)
                group_routing.append(share_of(routed))
                group_accuracy.append(share_of(right))
        return {
            "routing_accuracy": fmean(row[index] for index, row in enumerate(confusion)),
            "routing_confusion": confusion,
            "group_routing_accuracy": fmean(group_routing),
            "group_accuracy": fmean(group_accuracy),
            "relatedness": relatedness,
        }
