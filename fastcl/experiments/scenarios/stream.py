"""Streams of tasks, ready to train on.

Every batch is `(x, side, y)`. `side` holds the lengths of sequences, or the task of images.
"""

import dataclasses
import math
from typing import Any, Self

import torch
from torch import Tensor

from fastcl.data import DataError, Images, LabelledData, Scaling, Sequences
from fastcl.data.samples import SampleSet, Set
from fastcl.data.tasks import group_classes, permutations
from fastcl.experiments.recipe import IMAGES, SEQUENCES, Recipe

Batch = tuple[Tensor, ...]


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    classes: list[int]
    train: SampleSet
    test: SampleSet


@dataclasses.dataclass(frozen=True)
class Stream:
    kind: str
    tasks: list[Task]
    class_names: list[str]  # One per output.
    scaling: Scaling | None = None  # of sequences
    is_convolutional: bool = False

    @property
    def input_shape(self) -> torch.Size:
        """Of the first sample: [T, D] or [C, H, W]."""
        return self.tasks[0].train.batch(torch.tensor([0]))[0].shape[1:]

    def limited(self, recipe: Recipe) -> "Stream":
        tasks = [
            dataclasses.replace(
                task,
                train=task.train.at_most(recipe.train_samples or len(task.train)),
                test=task.test.at_most(recipe.test_samples or len(task.test)),
            )
            for task in self.tasks
        ]
        return dataclasses.replace(self, tasks=tasks)

    def steps_of(self, index: int, recipe: Recipe) -> int:
        if recipe.steps:
            return recipe.steps
        if recipe.epochs:
            return math.ceil(recipe.epochs * -(-len(self.tasks[index].train) // recipe.batch_size))
        # 30 epochs, or fewer for long sequences, to keep a run within minutes.
        samples = sum(len(task.train) for task in self.tasks) / len(self.tasks)
        if self.kind == SEQUENCES:
            sampled = (t.train.at_most(1000).batches(100) for t in self.tasks)
            length = float(torch.cat([b[1] for own in sampled for b in own]).double().mean())
            samples = min(samples, 2e6 / 30 / length)
        return min(max(round(30 * samples / recipe.batch_size), 300), 1500)


def for_scoring(data: LabelledData[Set], recipe: Recipe) -> LabelledData[Set]:
    """Under `validation`, the test data is dropped, and part of training takes its place."""
    if not recipe.validation:
        return data
    return LabelledData(*data.train.hold_out(), data.class_names, data.notes)


def scaled(
    data: LabelledData[Sequences], recipe: Recipe, centre: float = 0, spread: float = 1
) -> tuple[LabelledData[Sequences], Scaling]:
    """`centre` and `spread` are the scenario's fixed scaling."""
    frames = data.train.frames
    if recipe.scaling == "fitted":
        scaling = Scaling.fit(frames)
    else:
        ones = torch.ones(frames.shape[1], dtype=torch.float64)
        scaling = Scaling(centre * ones, spread * ones, compress=False)
    train, test = (
        dataclasses.replace(s, frames=scaling(s.frames)) for s in (data.train, data.test)
    )
    return dataclasses.replace(data, train=train, test=test), scaling


def split_sequences(
    data: LabelledData[Sequences], recipe: Recipe, order: list[int] | None = None, **fixed: float
) -> Stream:
    data, scaling = scaled(for_scoring(data, recipe), recipe, **fixed)
    return Stream(SEQUENCES, _by_class(data, recipe, order), data.class_names, scaling)


def split_images(data: LabelledData[Images], recipe: Recipe, is_convolutional: bool) -> Stream:
    data = for_scoring(data, recipe)
    if is_convolutional and min(data.train.pixels.shape[2:]) < 10:
        raise DataError("the CNN needs images of at least 10 x 10 pixels")
    moments = _moments(data.train, recipe)
    tasks = [
        dataclasses.replace(
            task,
            train=_TaskImages(task.train, index, *moments),
            test=_TaskImages(task.test, index, *moments),
        )
        for index, task in enumerate(_by_class(data, recipe))
    ]
    return Stream(IMAGES, tasks, data.class_names, is_convolutional=is_convolutional)


def permuted_images(data: LabelledData[Images], recipe: Recipe) -> Stream:
    data = for_scoring(data, recipe)
    moments, classes = _moments(data.train, recipe), list(range(len(data.class_names)))
    tasks = []
    for index, order in enumerate(permutations(data.train.pixels[0].numel(), recipe.tasks, 0)):
        train, test = (_TaskImages(s, index, *moments, order) for s in (data.train, data.test))
        tasks.append(Task(f"permutation {index}" if index else "unpermuted", classes, train, test))
    return Stream(IMAGES, tasks, data.class_names)


def _by_class(
    data: LabelledData[Any], recipe: Recipe, order: list[int] | None = None
) -> list[Task]:
    tasks: list[Task] = []
    for classes in group_classes(order or list(range(len(data.class_names))), recipe.tasks):
        name = ", ".join(data.class_names[index] for index in classes)
        train, test = data.train.of_classes(classes), data.test.of_classes(classes)
        if not len(train) or not len(test):
            split = "test" if len(train) else "training"
            raise DataError(f"task {len(tasks)} (classes {name:.80}) has no {split} samples")
        tasks.append(Task(name, classes, train, test))
    return tasks


def _moments(images: Images, recipe: Recipe) -> tuple[float, float]:
    """The mean and deviation by which pixels in 0..1 are scaled."""
    if recipe.scaling == "fixed":
        return 0, 1
    shares = images.pixels.flatten().bincount(minlength=256).double() / images.pixels.numel()
    levels = torch.arange(256) / 255
    mean = float(shares @ levels.double())
    return mean, float((shares @ (levels.double() - mean).square()).sqrt()) or 1


@dataclasses.dataclass(frozen=True, eq=False)
class _TaskImages(SampleSet):
    images: SampleSet
    task: int
    mean: float
    deviation: float
    order: Tensor | None = None

    @property
    def labels(self) -> Tensor:  # type: ignore[override]
        return self.images.labels

    def take(self, indices: Tensor) -> Self:
        return dataclasses.replace(self, images=self.images.take(indices))

    def batch(self, indices: Tensor) -> Batch:
        x, y = self.images.batch(indices)
        if self.order is not None:
            x = x.flatten(1).index_select(1, self.order).view(x.shape)
        return x.sub_(self.mean).div_(self.deviation), torch.full_like(y, self.task), y
