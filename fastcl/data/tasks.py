"""Turns any map-style `Dataset` into a stream of tasks."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset

from fastcl._checks import checked_count
from fastcl.data.samples import DataError, SampleSet


class ClassSubset(Subset[Any]):
    """The samples of a data set whose label is among `classes`."""

    def __init__(self, dataset: Dataset[Any], indices: list[int], classes: list[Any]) -> None:
        super().__init__(dataset, indices)
        self.classes = classes


class Permuted(Dataset[Any]):
    """A data set whose inputs have their values in another, fixed order."""

    def __init__(self, dataset: Any, order: Tensor) -> None:
        self.dataset, self.order = dataset, order

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        x, *rest = _sample(self.dataset, index)
        x = torch.as_tensor(x, device=x.device if isinstance(x, Tensor) else "cpu")
        if x.numel() != len(self.order):
            raise DataError(
                f"inputs must share one size to be permuted; sample {index} has {x.numel()} "
                f"values and the first has {len(self.order)}"
            )
        return x.flatten()[self.order].view(x.shape), *rest


def split_by_class(
    dataset: Dataset[Any], tasks: int | Iterable[Iterable[Any]], *, labels: Any = None
) -> list[ClassSubset]:
    """Gives one subset of a data set for each task, with its `classes`. Labels stay as they are.

    Args:
        dataset: Any data set with a length, whose samples end in their label.
        tasks: How many tasks to make of the sorted labels, or each task's own labels. To split a
            test set like its training set, pass `[task.classes for task in training_tasks]`.
        labels: One per sample. Without them, every sample is loaded, and its last item is read.
    """
    size = size_of(dataset)
    if labels is None and isinstance(dataset, SampleSet):
        labels = dataset.labels
    elif labels is None:
        # Not `dataset.targets`, which knows nothing of a target_transform.
        labels = [_sample(dataset, index)[-1] for index in range(size)]
    labels = [plain_label(label) for label in labels]
    if len(labels) != size:
        raise DataError(f"labels must have one entry for each of {size} samples, got {len(labels)}")

    if isinstance(tasks, Iterable):
        groups = [[plain_label(label) for label in group] for group in tasks]
    else:
        groups = group_classes(sorted(set(labels)), checked_count("tasks", tasks))
    subsets = []
    for number, group in enumerate(groups):
        wanted = set(group)
        indices = [index for index, label in enumerate(labels) if label in wanted]
        if not indices:
            raise DataError(f"task {number} (classes {group}) has no samples")
        subsets.append(ClassSubset(dataset, indices, group))
    return subsets


def permute(dataset: Dataset[Any], tasks: int, *, seed: int = 0) -> list[Permuted]:
    """Gives one view of a data set for each task, each with its own order of the input values.

    The first view is unchanged.

    Args:
        dataset: Any data set with a length, whose samples start with their input.
        tasks: How many views to make.
        seed: Equal seeds give a test set the same orders.
    """
    size_of(dataset)
    size = torch.as_tensor(_sample(dataset, 0)[0], device="cpu").numel()
    return [Permuted(dataset, order) for order in permutations(size, tasks, seed)]


def permutations(size: int, count: int, seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    others = range(checked_count("tasks", count) - 1)
    return [
        torch.arange(size, device="cpu"),
        *(torch.randperm(size, generator=generator, device="cpu") for _ in others),
    ]


def group_classes(classes: list[Any], count: int) -> list[list[Any]]:
    """`count` runs of consecutive classes. Earlier runs take any that are left over."""
    if not 1 <= count <= len(classes):
        raise DataError(f"cannot split {len(classes)} classes into {count} tasks")
    parts = torch.arange(len(classes), device="cpu").tensor_split(count)
    return [[classes[index] for index in part] for part in parts]


def size_of(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(f"dataset must have a length and indices, got {type(dataset).__name__}")
    if len(dataset) == 0:
        raise DataError("dataset is empty")
    return len(dataset)


def _sample(dataset: Any, index: int) -> Any:
    sample = dataset[index]
    if not isinstance(sample, (tuple, list)):
        raise TypeError(
            f"a sample must be (input, ..., label), got {type(sample).__name__}; "
            "split_by_class takes any other kind together with labels="
        )
    return sample


def plain_label(label: Any) -> Any:
    """A label that compares and hashes by value."""
    if isinstance(label, (Tensor, np.ndarray)) and len(label.reshape(-1)) != 1:
        raise DataError(f"a label must be one value, got shape {list(label.shape)}")
    label = label.item() if isinstance(label, (Tensor, np.ndarray, np.generic)) else label
    if label != label:
        raise DataError("a label is NaN")
    return label
