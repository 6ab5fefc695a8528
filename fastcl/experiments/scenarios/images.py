"""Labelled images: their scaling, and their tasks by class or by permutation."""

import dataclasses
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from fastcl.data import DataError, Images, LabelledData
from fastcl.data.samples import SampleSet
from fastcl.data.tasks import permutations
from fastcl.experiments.recipe import IMAGES, Recipe
from fastcl.experiments.scenarios.stream import Batch, Stream, Task, for_scoring, split_into_tasks


def suits_convolutions(shape: torch.Size) -> bool:
    """Whether one sample is an image [C, H, W] that outlasts the CNN's two blocks."""
    return len(shape) == 3 and min(shape[1:]) >= 10


def split_images(
    parts: list[LabelledData[Images]], recipe: Recipe, seed: int, is_convolutional: bool
) -> Stream:
    data = for_scoring(parts[0], recipe)
    if is_convolutional and not suits_convolutions(data.train.pixels.shape[1:]):
        raise DataError("the CNN needs images of at least 10 x 10 pixels")
    tasks = split_into_tasks(parts, recipe, seed)
    fitted_on: Any = tasks[0].train if recipe.scale_on == "first-task" else data.train
    mean, deviation = _moments(fitted_on, recipe)
    tasks = [
        task.mapped(partial(_TaskImages, task=index, mean=mean, deviation=deviation))
        for index, task in enumerate(tasks)
    ]
    return Stream(IMAGES, tasks, data.class_names, is_convolutional=is_convolutional)


def permuted_images(parts: list[LabelledData[Images]], recipe: Recipe, seed: int) -> Stream:
    data = for_scoring(parts[0], recipe)
    moments, classes = _moments(data.train, recipe), list(range(len(data.class_names)))
    tasks = []
    for index, order in enumerate(permutations(data.train.pixels[0].numel(), recipe.tasks, 0)):
        train, test = (_TaskImages(s, index, *moments, order) for s in (data.train, data.test))
        tasks.append(Task(f"permutation {index}" if index else "unpermuted", classes, train, test))
    return Stream(IMAGES, tasks, data.class_names)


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
