"""Keeps a pass over remembered samples within the memory that a training batch takes."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from fastcl._checks import checked_integer, count_or_none
from fastcl._model.batches import Samples
from fastcl._model.checkpointing import recomputed

_Result = TypeVar("_Result")
_MOST_FROM_LOADER = 256  # A loader that only fills the memory may give a whole task at once.


class ChunkSize:
    """The most samples in one pass: the user's number, or else the largest training batch.

    Until a task has shown a training batch, those that ended the last task stand in for it.
    """

    def __init__(self, given: int | None) -> None:
        self.given = count_or_none("chunk_size", given)
        self.trained, self.loaded = 0, _MOST_FROM_LOADER

    @property
    def value(self) -> int:
        return self.given or self.trained or self.loaded

    def see_batch(self, size: int) -> None:
        if torch.is_grad_enabled():  # A validation batch may be larger.
            self.trained = max(self.trained, size)

    def after_task(self, sizes: list[int]) -> "ChunkSize":
        """`sizes` are those of the batches that ended it."""
        after = ChunkSize(self.given)
        after.loaded = min(max(sizes, default=self.value), _MOST_FROM_LOADER)
        return after

    def state(self) -> list[int]:
        return [self.trained, self.loaded]

    def resumed(self, state: list[int] | None) -> "ChunkSize":
        """Formats 1 and 2 have no such state."""
        resumed = ChunkSize(self.given)
        if state is not None:
            resumed.trained, resumed.loaded = (checked_integer("batch_sizes", n) for n in state)
        return resumed


def measured(batches: Iterable[Samples], sizes: list[int]) -> Iterator[Samples]:
    """The same batches. Each one's size is added to `sizes` as it passes."""
    for samples in batches:
        sizes.append(samples.size)
        yield samples


def piecewise(run: Callable[[int], _Result], count: int, model: nn.Module) -> Iterator[_Result]:
    """`run(index)` for each piece. All but the last keep no activations, and rerun in backward."""
    for index in range(count):
        yield run(index) if index == count - 1 else recomputed(partial(run, index), model)
