"""`SequenceClassifier`, on the data in its own units, as its users run it."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._stored import classifiers as stored
from fastcl.data import Sequences
from fastcl.data.samples import SampleSet
from fastcl.experiments.methods.learner import Learner, Setup, likeliest
from fastcl.experiments.scenarios.stream import Batch

_BATCH = 512


class _Holder(nn.Module):
    """The runner measures and saves a learner through a module's state."""

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.classifier = classifier

    def get_extra_state(self) -> dict[str, Any]:
        return self.classifier._state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.classifier = self.classifier._from_state(state)


class AnalyticLearner(Learner):
    model: _Holder
    takes_steps = False

    def __init__(self, setup: Setup) -> None:
        from fastcl.estimators import SequenceClassifier  # It imports scikit-learn.

        stream = dataclasses.replace(setup.stream, tasks=setup.stream.unscaled or [])
        super().__init__(dataclasses.replace(setup, stream=stream))
        self.model = _Holder(
            SequenceClassifier(
                channels_first=False,
                features=self.recipe.gate_features,
                random_state=torch.initial_seed(),
            )
        )
        self._tasks_done = 0

    def start_task(self, index: int) -> None:
        """It learns in `end_task` alone."""

    def step(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def end_task(self, index: int) -> None:
        batches = [*self.read(self.stream.tasks[index].train)]
        X = [sequence for batch in batches for sequence in _sequences_in(batch)]
        y = [self.stream.class_names[label] for *_, labels in batches for label in labels.tolist()]
        self.model.classifier.partial_fit(X, y)
        self._tasks_done = index + 1

    def can_predict(self, index: int) -> bool:
        return index < self._tasks_done

    def save_model(self, path: Path) -> None:
        self.model.classifier.save(path)

    def answers(self, batch: Batch, task: int | None) -> Tensor:
        classifier = self.model.classifier
        learned = classifier._taught()  # A test sequence of any length is scored, with no warning.
        probabilities, _ = learned.answers(classifier._read(_sequences_in(batch), learned), False)
        numbers = {name: number for number, name in enumerate(self.stream.class_names)}
        classes = torch.tensor([numbers[name] for name in classifier.classes_], device="cpu")
        scores = torch.from_numpy(probabilities)
        if task is not None:
            scores[:, ~torch.isin(classes, self.setup.classes_of(task).cpu())] = -1
        return likeliest(scores, classes)

    def read(self, samples: SampleSet) -> Iterable[Batch]:
        """On the CPU, and with all of their digits."""
        if isinstance(samples, Sequences):
            return samples.bounded_batches(_BATCH, torch.float64)
        return samples.bounded_batches(_BATCH)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"tasks_done": self._tasks_done}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "tasks_done" in state:
            self._tasks_done = state["tasks_done"]
            super().load_state_dict(state)
        else:
            content, self._tasks_done = stored.of_checkpoint(state["model"], self.stream)
            self.model.set_extra_state(content)


def _sequences_in(batch: Batch) -> list[Any]:
    x, lengths, _ = batch
    return [padded[:length] for padded, length in zip(x.numpy(), lengths.tolist(), strict=True)]
