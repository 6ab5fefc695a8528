"""Numbered slots for samples. Replacing or reading a few has one cost, however many there are."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcl._devices import sent
from fastcl._model.batches import Samples, leaves


class Group(NamedTuple):
    slots: list[int]
    samples: Samples
    notes: Tensor | None


class Slots:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._shelves: dict[Hashable, _Shelf] = {}
        self._places: dict[int, tuple[_Shelf, int]] = {}  # the shelf and the row of each slot

    def put(self, group: Group) -> None:
        """Into slots that are free."""
        samples, notes = group.samples, group.notes
        parts = {p: part for p, part in leaves(samples.batch, samples.dims) if p in samples.dims}
        key = samples.layout(), *parts, notes is not None and (notes.shape[1:], notes.dtype)
        columns = [
            v.movedim(samples.dims[p], 0) if samples.dims[p] else v for p, v in parts.items()
        ]
        columns += [] if notes is None else [notes]
        if key not in self._shelves:
            self._shelves[key] = _Shelf(key, samples, columns)
        shelf = self._shelves[key]
        rows = shelf.put(group.slots, columns, self._capacity)
        self._places |= {slot: (shelf, row) for slot, row in zip(group.slots, rows, strict=True)}

    def free(self, slots: Iterable[int]) -> None:
        places = [self._places.pop(slot) for slot in slots if slot in self._places]
        for shelf, row in places:
            del shelf.slot_in[row]
            shelf.spare.append(row)
        # A layout that has gone out of use must not keep its room.
        for shelf in dict.fromkeys(shelf for shelf, _ in places):
            if len(shelf.spare) > max(3 * len(shelf.slot_in), len(places)) or not shelf.slot_in:
                del self._shelves[shelf.key]
                for group in self.take(shelf.slot_in.values()):
                    self.put(group)

    def take(self, slots: Iterable[int]) -> list[Group]:
        """Copies of the samples in those slots that hold one, by layout."""
        by_shelf: dict[_Shelf, list[int]] = defaultdict(list)
        for slot in slots:
            if place := self._places.get(slot):
                by_shelf[place[0]].append(place[1])
        return [shelf.take(rows) for shelf, rows in by_shelf.items()]


class _Shelf:
    """The samples of one layout, with a column for each part that is per sample, and the notes."""

    def __init__(self, key: Hashable, like: Samples, columns: list[Any]) -> None:
        self.key = key
        self.slot_in: dict[int, int] = {}
        self.spare: list[int] = []
        self._frame = Samples(like.mapped(lambda *_: None), like.dims, 0)  # with the constants
        self._columns: list[Any] = [
            column[:0].clone() if isinstance(column, Tensor) else [] for column in columns
        ]

    def put(self, slots: list[int], columns: list[Any], capacity: int) -> list[int]:
        if (missing := len(slots) - len(self.spare)) > 0:
            size = len(self._columns[0])
            self._grow(size, max(missing, min(size, capacity - size)))
        rows = [self.spare.pop() for _ in slots]
        index = torch.tensor(rows, device="cpu")
        for column, values in zip(self._columns, columns, strict=True):
            if isinstance(column, Tensor):
                column.index_copy_(0, sent(index, column.device), sent(values, column.device))
            else:
                for row, value in zip(rows, values, strict=True):
                    column[row] = value
        self.slot_in |= zip(rows, slots, strict=True)
        return rows

    def take(self, rows: list[int]) -> Group:
        index = torch.tensor(rows, device="cpu")
        columns: Any = (
            column.index_select(0, sent(index, column.device))
            if isinstance(column, Tensor)
            else [column[r] for r in rows]
            for column in self._columns
        )
        batch = self._frame.mapped(
            lambda _, dim: next(columns).movedim(0, dim).contiguous() if dim else next(columns)
        )
        samples = Samples(batch, self._frame.dims, len(rows))
        return Group([self.slot_in[row] for row in rows], samples, next(columns, None))

    def _grow(self, size: int, extra: int) -> None:
        self._columns = [
            torch.cat([column, column.new_zeros(extra, *column.shape[1:])])
            if isinstance(column, Tensor)
            else column + extra * [None]
            for column in self._columns
        ]
        self.spare += range(size, size + extra)
