"""A uniform sample of a task's data, of which each rank holds its own part."""

import bisect
import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastcl._model.batches import Samples, leaves, require_samples, storable
from fastcl._model.chunks import join_neighbours
from fastcl._ranks import Ranks
from fastcl.strategies._memory.packing import packed, unpacked

_Keyed = list[tuple[Tensor, Samples]]
_NO_INDICES = torch.zeros(0, dtype=torch.int64, device="cpu")


class TaskMemory:
    """Samples in groups of one layout. It cannot know a pad value, so it never pads.

    All ranks agree on a position for every sample. `slots` maps it to an index through this rank's
    groups, or to -1.
    """

    def __init__(
        self, groups: list[Samples], slots: Tensor, checksums: list[Tensor] | None = None
    ) -> None:
        self.groups, self.slots, self.size = groups, slots, len(slots)
        self._checksums = checksums  # of each group's samples
        self._ends = list(itertools.accumulate(group.size for group in groups))

    @staticmethod
    def of(
        parts: Iterable[Samples], ranks: Ranks, earlier: "TaskMemory | None" = None
    ) -> "TaskMemory":
        """Positions follow the contents, so a draw is the same however samples are sharded."""
        pairs = [
            *(earlier.with_checksums() if earlier else ()),
            *((p, _checksums(p)) for p in _regroup(parts)),
        ]
        by_layout: dict[Hashable, list[tuple[Samples, Tensor]]] = defaultdict(list)
        for pair in pairs:
            by_layout[pair[0].layout()].append(pair)
        groups = [Samples.join([part for part, _ in alike]) for alike in by_layout.values()]
        checksums = [torch.cat([sums for _, sums in alike]) for alike in by_layout.values()]

        by_rank = ranks.gather(torch.cat([_NO_INDICES, *checksums]))
        indices = [
            torch.arange(len(sums), device="cpu")
            if rank == ranks.rank
            else torch.full_like(sums, -1)
            for rank, sums in enumerate(by_rank)
        ]
        slots = torch.cat(indices)[torch.cat(by_rank).argsort(stable=True)]
        return TaskMemory(groups, slots, checksums)

    @staticmethod
    def sample(
        loader: Iterable[Samples], capacity: int, generator: torch.Generator, ranks: Ranks
    ) -> "TaskMemory":
        """Reads `loader` once, and keeps `capacity` samples over all ranks."""
        held = ranks.together(lambda: _reservoir(loader, capacity, generator))
        keys = [key for drawn in ranks.gather(_keys(held)) for key in drawn]
        require_samples(len(keys))
        return TaskMemory.of((part for _, part in _below(_cutoff(keys, capacity), held)), ranks)

    @staticmethod
    def dealt(
        parts: list["TaskMemory"], ranks: Ranks
    ) -> tuple["TaskMemory", list[tuple[int, int]]]:
        """This rank's share of what other ranks held, with each sample's part and index there."""
        slots = torch.full_like(parts[0].slots, -1)
        missing = torch.arange(len(slots), device="cpu")[ranks.rank :: ranks.size]
        groups: list[Samples] = []
        sources: list[tuple[int, int]] = []
        for number, part in enumerate(parts):  # Ranks that worked alone each hold all.
            found, indices = part.locate(missing)
            slots[missing[found]] = torch.arange(len(found), device="cpu") + len(sources)
            groups += part.take(indices)
            sources += [(number, index) for index in indices.tolist()]
            missing = missing[slots[missing] < 0]
        return TaskMemory(join_neighbours(groups), slots), sources

    def locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Which entries of `positions` this rank holds, and their ascending indices here."""
        indices, which = self.slots.index_select(0, positions).sort()
        if self._ends[-1:] == [self.size]:
            return which, indices
        return which[indices >= 0], indices[indices >= 0]

    def take(self, indices: Tensor) -> list[Samples]:
        """This rank's samples at ascending `indices`."""
        if len(self.groups) == 1 and len(indices):
            return [self.groups[0].take(indices)]
        parts = []
        for number, rows in itertools.groupby(indices.tolist(), partial(bisect.bisect, self._ends)):
            group = self.groups[number]
            parts.append(
                group.take(torch.tensor([*rows], device="cpu") - self._ends[number] + group.size)
            )
        return parts

    def with_checksums(self) -> Iterable[tuple[Samples, Tensor]]:
        return zip(self.groups, self._checksums or map(_checksums, self.groups), strict=True)

    def state(self) -> dict[str, Any]:
        return {"groups": [packed(group) for group in self.groups], "slots": self.slots}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "TaskMemory":
        return TaskMemory([unpacked(group) for group in state["groups"]], state["slots"].cpu())


def distinct_positions(size: int, count: int, generator: torch.Generator) -> Tensor:
    """Up to `count` different random numbers below `size`, at a cost that follows `count`."""
    if size <= max(1024, 32 * count):  # Then one native shuffle is the faster.
        return torch.randperm(size, generator=generator, device="cpu")[:count]
    drawn: dict[int, None] = {}
    while missing := count - len(drawn):
        drawn |= dict.fromkeys(
            torch.randint(size, (missing,), generator=generator, device="cpu").tolist()
        )
    return torch.tensor([*drawn], device="cpu")


def _regroup(parts: Iterable[Samples]) -> list[Samples]:
    """Joins the parts that share a layout."""
    by_layout: dict[Hashable, list[Samples]] = defaultdict(list)
    for part in parts:
        by_layout[part.layout()].append(part)
    return [Samples.join(group) for group in by_layout.values()]


def _checksums(group: Samples) -> Tensor:
    sums = [0] * group.size
    for path, part in leaves(group.batch, group.dims):
        if path in group.dims and isinstance(part, Tensor):
            values = part.float() if part.is_floating_point() else part  # alike in any precision
            values = values.movedim(group.dims[path], 0).cpu().reshape(-1)
            rows = values.contiguous().view(torch.uint8).view(group.size, -1).numpy()
            sums = [zlib.crc32(row, total) for row, total in zip(rows, sums, strict=True)]
    return torch.tensor(sums, device="cpu")


def _reservoir(loader: Iterable[Samples], capacity: int, generator: torch.Generator) -> _Keyed:
    """Gives each sample a random key, and holds at least the `capacity` lowest."""
    held: _Keyed = []
    cutoff, count = math.inf, 0
    for samples in loader:
        keys = torch.rand(samples.size, generator=generator, dtype=torch.float64, device="cpu")
        entering = _below(
            cutoff, [(keys, Samples(storable(samples.batch), samples.dims, samples.size))]
        )
        held += entering
        if (count := count + sum(part.size for _, part in entering)) > 2 * capacity:
            cutoff = _cutoff(_keys(held), capacity)
            held, count = _below(cutoff, held), capacity
    return held


def _keys(held: _Keyed) -> list[float]:
    return [key for keys, _ in held for key in keys.tolist()]


def _cutoff(keys: list[float], capacity: int) -> float:
    return sorted(keys)[:capacity][-1]


def _below(cutoff: float, held: _Keyed) -> _Keyed:
    """Copies of the samples whose key is at most `cutoff`."""
    kept = [((keys <= cutoff).nonzero()[:, 0], keys, part) for keys, part in held]
    return [(keys[rows], part.take(rows)) for rows, keys, part in kept if len(rows)]
