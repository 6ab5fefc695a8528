"""A uniform sample of a task's data, of which each rank holds its own part."""

import itertools
import math
import random
import zlib
from collections import defaultdict, namedtuple
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastcl._batches import Batch, Samples, leaves, require_samples, samples_of, storable
from fastcl._precision import FLOATS
from fastcl._ranks import Ranks

Collate = Callable[[list[Any]], Batch]
_Keyed = list[tuple[Tensor, Samples]]
FLOATS_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}
_FIELDS = "__namedtuple_fields__"


class TaskMemory:
    """Samples in groups of one layout. It cannot know a pad value, so it never pads.

    All ranks agree on a position for every sample. `slots` maps it to an index through this rank's
    groups, or to -1.
    """

    def __init__(self, groups: list[Samples], slots: Tensor) -> None:
        self.groups, self.slots, self.size = groups, slots, len(slots)

    @staticmethod
    def of(parts: Iterable[Samples], ranks: Ranks) -> "TaskMemory":
        """Positions follow the contents, so a draw is the same however samples are sharded."""
        groups = _regroup(parts)
        checksums = ranks.gather([value for group in groups for value in _checksums(group)])
        order = sorted(
            (checksum, rank, index)
            for rank, own in enumerate(checksums)
            for index, checksum in enumerate(own)
        )
        slots = [index if rank == ranks.rank else -1 for _, rank, index in order]
        return TaskMemory(groups, torch.tensor(slots, device="cpu"))

    @staticmethod
    def sample(
        loader: Iterable[Batch], capacity: int, generator: torch.Generator, ranks: Ranks
    ) -> "TaskMemory":
        """Reads `loader` once, and keeps `capacity` samples over all ranks."""
        held = ranks.together(lambda: _reservoir(loader, capacity, generator))
        keys = [key for own in ranks.gather(_keys(held)) for key in own]
        require_samples(len(keys))
        return TaskMemory.of((part for _, part in _below(_cutoff(keys, capacity), held)), ranks)

    def locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Which entries of `positions` this rank holds, and their ascending indices here."""
        indices, which = self.slots.index_select(0, positions).sort()
        if sum(group.size for group in self.groups) == self.size:
            return which, indices
        return which[indices >= 0], indices[indices >= 0]

    def take(self, indices: Tensor) -> list[Samples]:
        """This rank's samples at ascending `indices`."""
        if len(self.groups) == 1 and len(indices):
            return [self.groups[0].take(indices)]
        parts, start = [], 0
        for group in self.groups:
            own = indices[(indices >= start) & (indices < start + group.size)]
            if len(own):
                parts.append(group.take(own - start))
            start += group.size
        return parts

    def state(self) -> dict[str, Any]:
        return {"groups": [packed(group) for group in self.groups], "slots": self.slots}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "TaskMemory":
        return TaskMemory([unpacked(group) for group in state["groups"]], state["slots"].cpu())


def distinct_positions(size: int, count: int, generator: torch.Generator) -> Tensor:
    """Up to `count` different random numbers below `size`, at a cost that follows `count`."""
    if size <= max(1024, 32 * count):  # Then one native shuffle is the faster.
        return torch.randperm(size, generator=generator, device="cpu")[:count]
    seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
    return torch.tensor(random.Random(seed).sample(range(size), count), device="cpu")


def packed(samples: Samples) -> dict[str, Any]:
    """In tensors and plain values."""
    batch, per_sample = _pack(samples.batch), _pack(samples.per_sample)
    return {"batch": batch, "per_sample": per_sample, "size": samples.size}


def unpacked(state: dict[str, Any]) -> Samples:
    return Samples(_unpack(state["batch"]), _unpack(state["per_sample"]), state["size"])


def dtype_names(dtypes: Collection[torch.dtype | None]) -> list[str]:
    return [name for name, dtype in FLOATS_BY_NAME.items() if dtype in dtypes]


def in_chunks(groups: Sequence[Samples], limit: int, collate: Collate | None) -> list[Samples]:
    """The samples in order, in batches of at most `limit`. `collate` may join unlike groups."""
    if collate is None:
        return [
            group if group.size <= limit else group.take(slice(i, i + limit))
            for group in groups
            for i in range(0, group.size, limit)
        ]
    items = [item for group in groups for item in group.items()]
    return [Samples.of(collate(items[i : i + limit])) for i in range(0, len(items), limit)]


def join_neighbours(parts: Iterable[Samples]) -> list[Samples]:
    """The samples in the same order, with each run of one layout joined."""
    return [Samples.join(list(run)) for _, run in itertools.groupby(parts, Samples.layout)]


def _regroup(parts: Iterable[Samples]) -> list[Samples]:
    """Joins the parts that share a layout."""
    by_layout: dict[Hashable, list[Samples]] = defaultdict(list)
    for part in parts:
        by_layout[part.layout()].append(part)
    return [Samples.join(group) for group in by_layout.values()]


def _checksums(group: Samples) -> list[int]:
    sums, per_sample = [0] * group.size, dict(leaves(group.per_sample))
    for path, leaf in leaves(group.batch):
        if per_sample[path] and isinstance(leaf, Tensor):
            values = leaf.float() if leaf.is_floating_point() else leaf  # alike in any precision
            rows = values.cpu().reshape(-1).view(torch.uint8).view(group.size, -1).numpy()
            sums = [zlib.crc32(row, total) for row, total in zip(rows, sums, strict=True)]
    return sums


def _reservoir(loader: Iterable[Batch], capacity: int, generator: torch.Generator) -> _Keyed:
    """Gives each sample a random key, and holds at least the `capacity` lowest."""
    held: _Keyed = []
    cutoff = math.inf
    for samples in samples_of(loader):
        keys = torch.rand(samples.size, generator=generator, dtype=torch.float64, device="cpu")
        held += _below(cutoff, [(keys, Samples.of(storable(samples.batch)))])
        if sum(part.size for _, part in held) > 2 * capacity:
            cutoff = _cutoff(_keys(held), capacity)
            held = _below(cutoff, held)
    return held


def _keys(held: _Keyed) -> list[float]:
    return [key for keys, _ in held for key in keys.tolist()]


def _cutoff(keys: list[float], capacity: int) -> float:
    return sorted(keys)[:capacity][-1]


def _below(cutoff: float, held: _Keyed) -> _Keyed:
    """Copies of the samples whose key is at most `cutoff`."""
    kept = [((keys <= cutoff).nonzero()[:, 0], keys, part) for keys, part in held]
    return [(keys[rows], part.take(rows)) for rows, keys, part in kept if len(rows)]


def _pack(value: Any) -> Any:
    """Turns named tuples into dicts: loading one would need the user's class."""
    if hasattr(value, "_fields"):
        return {_FIELDS: _pack(value._asdict())}
    if isinstance(value, dict):
        return {key: _pack(part) for key, part in value.items()}
    return type(value)(map(_pack, value)) if isinstance(value, (tuple, list)) else value


def _unpack(value: Any) -> Any:
    if not isinstance(value, dict):
        return type(value)(map(_unpack, value)) if isinstance(value, (tuple, list)) else value
    if _FIELDS in value:
        fields = _unpack(value[_FIELDS])
        return namedtuple("Batch", fields)(**fields)
    return {key: _unpack(part) for key, part in value.items()}
