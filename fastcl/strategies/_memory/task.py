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

from fastcl._model.batches import Batch, Samples, leaves, require_samples
from fastcl._model.chunks import join_neighbours
from fastcl._model.whole import holds_batches, opened, samples_per_item, stored
from fastcl._ranks import Ranks
from fastcl.strategies._memory.packing import packed, unpacked

_Keyed = list[tuple[Tensor, Samples]]
_NO_INDICES = torch.zeros(0, dtype=torch.int64, device="cpu")


class TaskMemory:
    """Items in groups of one layout. It cannot know a pad value, so it never pads.

    An item is a sample, or a whole batch. All ranks agree on a position for every item. `slots`
    maps it to an index through this rank's groups, or to -1.
    """

    def __init__(
        self,
        groups: list[Samples],
        slots: Tensor,
        sample_count: int,
        checksums: list[Tensor] | None = None,
    ) -> None:
        self.groups, self.slots, self.size = groups, slots, len(slots)
        self.sample_count = sample_count  # in the items of all ranks
        self.has_whole_batches = any(map(holds_batches, groups))  # on this rank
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
        held = sum(sum(samples_per_item(group)) for group in groups)
        return TaskMemory(groups, slots, sum(ranks.gather(held)), checksums)

    @staticmethod
    def sample(
        loader: Iterable[Samples], capacity: int, generator: torch.Generator, ranks: Ranks
    ) -> "TaskMemory":
        """Reads `loader` once, and keeps up to `capacity` samples over all ranks, or one batch."""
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
        return TaskMemory(join_neighbours(groups), slots, parts[0].sample_count), sources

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
        groups = [packed(group) for group in self.groups]
        return {"groups": groups, "slots": self.slots, "samples": self.sample_count}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "TaskMemory":
        groups, slots = [unpacked(group) for group in state["groups"]], state["slots"].cpu()
        return TaskMemory(groups, slots, state.get("samples", len(slots)))  # since format 4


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
    if holds_batches(group):
        return torch.tensor([_checksum(part.batch) for part in opened(group)], device="cpu")
    sums = [0] * group.size
    for path, part in leaves(group.batch, group.dims):
        if path in group.dims and isinstance(part, Tensor):
            rows = _bytes_of(part.movedim(group.dims[path], 0)).reshape(group.size, -1)
            sums = [zlib.crc32(row, total) for row, total in zip(rows, sums, strict=True)]
    return torch.tensor(sums, device="cpu")


def _checksum(batch: Batch) -> int:
    total = 0
    for _, part in leaves(batch):
        if isinstance(part, Tensor) and part.layout == torch.strided:
            total = zlib.crc32(_bytes_of(part), total)
    return total


def _bytes_of(values: Tensor) -> Any:
    values = values.float() if values.is_floating_point() else values  # alike in any precision
    return values.cpu().reshape(-1).contiguous().view(torch.uint8).numpy()


def _reservoir(loader: Iterable[Samples], capacity: int, generator: torch.Generator) -> _Keyed:
    """Gives each item a random key, and holds at least the lowest that fill `capacity`."""
    held: _Keyed = []
    cutoff, count = math.inf, 0
    for items in loader:
        keys = torch.rand(items.size, generator=generator, dtype=torch.float64, device="cpu")
        entering = _below(cutoff, [(keys, stored(items))])
        held += entering
        count += sum(size for _, size in _keys(entering))
        if count > 2 * capacity:
            cutoff = _cutoff(_keys(held), capacity)
            held, count = _below(cutoff, held), capacity
    return held


def _keys(held: _Keyed) -> list[tuple[float, int]]:
    """Each item's, with its number of samples."""
    return [
        pair
        for keys, items in held
        for pair in zip(keys.tolist(), samples_per_item(items), strict=True)
    ]


def _cutoff(keys: list[tuple[float, int]], capacity: int) -> float:
    """The highest key up to which the items fit, or else the lowest of all."""
    in_order = sorted(keys)
    totals = list(itertools.accumulate(size for _, size in in_order))
    return in_order[max(bisect.bisect(totals, capacity) - 1, 0)][0]


def _below(cutoff: float, held: _Keyed) -> _Keyed:
    """Copies of the items whose key is at most `cutoff`."""
    kept = [((keys <= cutoff).nonzero()[:, 0], keys, part) for keys, part in held]
    return [(keys[rows], part.take(rows)) for rows, keys, part in kept if len(rows)]
