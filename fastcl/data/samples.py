"""What every reader returns: labelled samples in memory, for training and for testing."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor
from torch.utils.data import Dataset


class DataError(ValueError):
    """Data that cannot be used. The message is one line, and names the cause."""


class NoTable(DataError):
    """A file with nothing to learn from. In a folder, it is taken for notes."""


class SampleSet(Dataset[Any]):
    """A `Dataset` that can also gather a whole batch at once, which is much faster."""

    labels: Tensor  # [N], counted from 0

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Tensor) -> Self:
        """Gives a copy of some samples.

        Args:
            indices: Those of the samples.
        """
        raise NotImplementedError

    def batch(self, indices: Tensor) -> tuple[Tensor, ...]:
        """Gives some samples as one batch.

        Args:
            indices: Those of the samples, `[B]`.
        """
        raise NotImplementedError

    def describe(self) -> str:
        return f"{len(self):,} samples"

    def doubts(self) -> list[str]:
        """Notes on whatever suggests that the file was not read as it was meant."""
        return []

    def of_classes(self, classes: list[int]) -> Self:
        """Gives a copy of the samples of some classes.

        Args:
            classes: Their labels.
        """
        return self.take(
            torch.isin(self.labels, torch.tensor(classes, device="cpu")).nonzero()[:, 0]
        )

    def at_most(self, count: int) -> Self:
        """Up to `count` samples, always the same, with the classes in their proportions."""
        if count >= len(self):
            return self
        spaced = (torch.arange(count, device="cpu") * len(self) + len(self) // 2) // count
        return self.take(self._by_class()[spaced].sort().values)

    def hold_out(self) -> tuple[Self, Self]:
        """The rest, and a fifth of each class, always the same. A lone sample is not held out."""
        is_held = torch.zeros(len(self), dtype=torch.bool, device="cpu")
        for members in self._by_class().split(self.labels.bincount().tolist()):
            is_held[members[: max(round(len(members) / 5), int(len(members) > 1))]] = True
        return self.take((~is_held).nonzero()[:, 0]), self.take(is_held.nonzero()[:, 0])

    def batches(self, size: int) -> Iterator[tuple[Tensor, ...]]:
        """Gives every sample once, in order, in batches.

        Args:
            size: The samples in each batch.
        """
        return map(self.batch, torch.arange(len(self), device="cpu").split(size))

    def bounded_batches(self, size: int) -> Iterator[tuple[Tensor, ...]]:
        """The same, in smaller batches wherever padding would take much memory."""
        return self.batches(size)

    def shuffled_batches(
        self, size: int, generator: torch.Generator
    ) -> Iterator[tuple[Tensor, ...]]:
        """Endless passes, each in a new order, in batches of nearly equal size."""
        count = -(-len(self) // size)
        width, longer = divmod(len(self), count)
        while True:
            order = torch.randperm(len(self), generator=generator, device="cpu")
            for index in range(count):
                start = index * width + min(index, longer)
                yield self.batch(order[start : start + width + (index < longer)])

    def _by_class(self) -> Tensor:
        """All indices, sorted by class, and in a fixed random order within each."""
        shuffled = torch.randperm(
            len(self), generator=torch.Generator().manual_seed(0), device="cpu"
        )
        return shuffled[self.labels[shuffled].argsort(stable=True)]


Set = TypeVar("Set", bound=SampleSet)


@dataclasses.dataclass(frozen=True)
class LabelledData(Generic[Set]):
    """What a reader returns.

    Attributes:
        train, test: `Sequences` or `Images`.
        class_names: The file's own label for each class.
        notes: What the reader had to decide, for the user to know.

    Example:
        >>> from fastcl.data import load_digits
        >>> data = load_digits()
        >>> len(data.train) > len(data.test), len(data.class_names)
        (True, 10)
    """

    train: Set
    test: Set
    class_names: list[str]
    notes: tuple[str, ...] = ()

    @staticmethod
    def split_from(samples: Set, class_names: list[str]) -> "LabelledData[Set]":
        """For a file with no test samples of its own."""
        train, test = samples.hold_out()
        note = (
            f"The data has no test split, so a stratified fifth was held out: "
            f"{len(test):,} of {len(samples):,} samples."
        )
        return LabelledData(train, test, class_names, (note,))
