"""Streams of tasks, ready to train on.

Every batch is `(*inputs, y)`: `(x, lengths, y)` for sequences, and `(x, task, y)` for images.
"""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastcl.data import DataError, LabelledData, Scaling
from fastcl.data.samples import SampleSet, Set
from fastcl.data.tasks import group_classes
from fastcl.experiments.recipe import COPY, SEQUENCES, Recipe, SettingError

Batch = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    classes: list[int]
    train: SampleSet
    test: SampleSet

    def mapped(self, change: Callable[[Any], SampleSet]) -> "Task":
        return dataclasses.replace(self, train=change(self.train), test=change(self.test))


@dataclasses.dataclass(frozen=True)
class Objective:
    """How a network's outputs on a batch are trained and scored."""

    loss: Callable[[Tensor, Batch], Tensor]
    # Which outputs are right, where there is one at every step. Otherwise a sample has one class.
    hits_by_step: Callable[[Tensor, Batch], Tensor] | None = None

    @property
    def per_step(self) -> bool:
        return self.hits_by_step is not None


CLASSIFICATION = Objective(lambda logits, batch: cross_entropy(logits, batch[-1]))


@dataclasses.dataclass(frozen=True)
class Stream:
    kind: str
    tasks: list[Task]
    class_names: list[str]  # One per output.
    scaling: Scaling | None = None  # of sequences
    is_convolutional: bool = False
    objective: Objective = CLASSIFICATION
    unscaled: list[Task] | None = None  # the same tasks in the data's own units

    @property
    def task_classes(self) -> list[list[str]]:
        return [[self.class_names[index] for index in task.classes] for task in self.tasks]

    @property
    def input_shape(self) -> torch.Size:
        """Of the first sample: [T, D] or [C, H, W]."""
        return self.tasks[0].train.batch(torch.tensor([0]))[0].shape[1:]

    @property
    def is_ragged(self) -> bool:
        sets = (samples for task in self.tasks for samples in (task.train, task.test))
        return (
            len({n for own in sets for b in own.bounded_batches(1024) for n in b[1].tolist()}) > 1
        )

    def limited(self, recipe: Recipe) -> "Stream":
        def cut(task: Task) -> Task:
            train = task.train.at_most(recipe.train_samples or len(task.train))
            test = task.test.at_most(recipe.test_samples or len(task.test))
            return dataclasses.replace(task, train=train, test=test)

        unscaled = self.unscaled and [*map(cut, self.unscaled)]
        return dataclasses.replace(self, tasks=[*map(cut, self.tasks)], unscaled=unscaled)

    @cached_property
    def lengths(self) -> list[float]:
        """The mean length of each task's sequences, or 1 for other samples."""
        return [float(own.double().mean()) for own in self._sampled_lengths]

    @property
    def longest(self) -> int:
        """Of up to a thousand training sequences of each task."""
        return int(torch.cat(self._sampled_lengths).max())

    def steps_of(self, index: int, recipe: Recipe) -> int:
        return recipe.steps_for(
            len(self.tasks[index].train), self.lengths[index], self._typical_task
        )

    def _typical_task(self) -> tuple[float, float]:
        count = fmean(len(task.train) for task in self.tasks)
        return count, float(torch.cat(self._sampled_lengths).double().mean())

    @cached_property
    def _sampled_lengths(self) -> list[Tensor]:
        if self.kind not in (SEQUENCES, COPY):
            return len(self.tasks) * [torch.ones(1)]
        sampled = (task.train.at_most(1000).bounded_batches(100) for task in self.tasks)
        return [torch.cat([lengths for _, lengths, _ in batches]) for batches in sampled]


def for_scoring(data: LabelledData[Set], recipe: Recipe) -> LabelledData[Set]:
    """Under `validation`, the test data is dropped, and part of training takes its place."""
    if not recipe.validation:
        return data
    return LabelledData(*data.train.hold_out(), data.class_names, data.notes)


def split_into_tasks(
    parts: list[LabelledData[Any]], recipe: Recipe, seed: int, order: list[int] | None = None
) -> list[Task]:
    """Several parts are a task each. A single one is split by class, in `order` if given."""
    if len(parts) > 1:
        if recipe.tasks > len(parts):
            raise SettingError(f"the data has {len(parts)} tasks, got tasks={recipe.tasks}")
        chosen = [for_scoring(part, recipe) for part in parts[: recipe.tasks]]
        return [_task(part, classes_in(part), index) for index, part in enumerate(chosen)]
    data = for_scoring(parts[0], recipe)
    order = order or list(range(len(data.class_names)))
    if recipe.shuffle_classes:
        order = np.random.RandomState(seed).permutation(order).tolist()  # Its stream is frozen.
    groups = group_classes(order, recipe.tasks)
    return [_task(data, classes, index) for index, classes in enumerate(groups)]


def classes_in(data: LabelledData[Any]) -> list[int]:
    return torch.cat([data.train.labels, data.test.labels]).unique().tolist()


def _task(data: LabelledData[Any], classes: list[int], index: int) -> Task:
    name = ", ".join(data.class_names[label] for label in classes)
    train, test = data.train.of_classes(classes), data.test.of_classes(classes)
    if not len(train) or not len(test):
        split = "test" if len(train) else "training"
        raise DataError(f"task {index} (classes {name:.80}) has no {split} samples")
    return Task(name, classes, train, test)
