"""Single samples, each in its own storage, so that replacing one has a fixed cost."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcl._batches import Samples, leaves


class Row(NamedTuple):
    layout: Hashable  # Equal for rows that can share a batch.
    frame: Samples  # Their batch's constants, and for each other part whether it is a tensor.
    values: tuple[Any, ...]
    note: Tensor | None


def split(samples: Samples, notes: Tensor | None = None) -> list[Row]:
    dims = samples.dims
    parts = {path: part for path, part in leaves(samples.batch, dims) if path in dims}
    columns = [part.movedim(dims[path], 0) if dims[path] else part for path, part in parts.items()]
    frame = Samples(samples.mapped(lambda part, _: isinstance(part, Tensor)), dims, 0)
    layout = samples.layout(), *parts
    values = zip(*(_apart(column) for column in columns), strict=True)
    own_notes = [None] * samples.size if notes is None else _apart(notes)
    return [Row(layout, frame, *pair) for pair in zip(values, own_notes, strict=True)]


def by_layout(rows: Sequence[Row], with_notes: bool = False) -> list[list[int]]:
    """The positions of the rows that can be stacked together, and if asked, with no padded note."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for position, row in enumerate(rows):
        note = (row.note.shape, row.note.dtype) if with_notes and row.note is not None else None
        groups[row.layout, note].append(position)
    return list(groups.values())


def stack(rows: Sequence[Row]) -> Samples:
    """Of one layout."""
    frame, columns = rows[0].frame, zip(*(row.values for row in rows), strict=True)

    def next_column(is_tensor: bool, dim: int) -> Any:
        return torch.stack(next(columns), dim) if is_tensor else list(next(columns))

    return Samples(frame.mapped(next_column), frame.dims, len(rows))


def stack_notes(rows: Sequence[Row]) -> Tensor | None:
    """Notes of unlike shape, as from before and after a head grew, are padded with NaN."""
    notes = [row.note for row in rows if row.note is not None]
    if not notes or len({(note.shape, note.dtype) for note in notes}) == 1:
        return torch.stack(notes) if notes else None
    shape = map(max, zip(*(note.shape for note in notes), strict=True))
    padded = notes[0].new_full((len(notes), *shape), math.nan)
    for target, note in zip(padded, notes, strict=True):
        target[tuple(map(slice, note.shape))] = note
    return padded


def _apart(column: Any) -> Sequence[Any]:
    # Views would keep the whole batch alive.
    return torch.ops.aten.unbind_copy(column) if isinstance(column, Tensor) else column
