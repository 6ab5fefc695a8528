"""The general way to remember: whole batches, as the loader gave them.

A memory handles such a batch as one item, in a `Samples` whose only part is a list of batches.
"""

from collections.abc import Mapping, Sized
from copy import deepcopy
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastcl._model.batches import LABELS, Batch, Samples, is_plain, map_leaves, storable

NO_CUT = "none"  # as `sample_dims`
_BATCHES = "whole batches"


def as_item(batch: Batch) -> Samples:
    """One item, with a copy of `batch`."""

    def copy_of(leaf: Any) -> Any:
        return storable(leaf, copy=True) if is_plain(leaf) else deepcopy(leaf)

    return Samples({_BATCHES: [map_leaves(copy_of, batch)]}, {(_BATCHES,): 0}, 1)


def holds_batches(items: Samples) -> bool:
    return (_BATCHES,) in items.dims


def stored(items: Samples, copy: bool = False) -> Samples:
    """In plain values, and with no graph. Whole batches are such copies already."""
    if holds_batches(items):
        return items
    return Samples(storable(items.batch, copy=copy), items.dims, items.size)


def opened(items: Samples) -> list[Samples]:
    """Each whole batch with its number of samples, and no part to cut. Other samples stay."""
    if not holds_batches(items):
        return [items]
    return [Samples(batch, {}, count_of(batch)) for batch in items.batch[_BATCHES]]


def samples_per_item(items: Samples) -> list[int]:
    return [part.size for part in opened(items)] if holds_batches(items) else items.size * [1]


def count_of(batch: Batch) -> int:
    """The samples that a whole batch counts for: as many as it has targets."""
    has_fields = isinstance(batch, (tuple, list)) and not isinstance(batch, PackedSequence)
    return max(1, _length_of(batch[-1] if has_fields and batch else batch))


def _length_of(part: Any) -> int:
    if isinstance(part, PackedSequence):
        return int(part.batch_sizes[0])
    if isinstance(part, Tensor):
        return len(part) if part.ndim else 1
    if isinstance(part, Mapping) and part:
        return _length_of(part.get(LABELS, next(iter(part.values()))))
    return len(part) if isinstance(part, Sized) else 1
