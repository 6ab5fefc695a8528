"""Regroups samples into batches, and finds them again in a model's output."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from fastcl._model.batches import Batch, Collate, Samples


def in_chunks(groups: Sequence[Samples], limit: int, collate: Collate | None) -> list[Samples]:
    """The samples in order, in batches of at most `limit`. `collate` may join unlike groups."""
    if collate is None:
        return [
            group if group.size <= limit else group.take(part)
            for group in groups
            for part in even_slices(group.size, limit)
        ]
    items = [item for group in groups for item in group.items()]
    chunks = []
    for chunk in (items[part] for part in even_slices(len(items), limit)):
        batch = collate(chunk)
        samples = Samples.along(batch, groups[0].dims) or Samples.of(batch)
        chunks.append(Samples(batch, samples.dims, len(chunk)))
    return chunks


def even_slices(size: int, limit: int) -> list[slice]:
    """As few as `limit` allows, and alike in length, since BatchNorm needs several samples."""
    count = -(-size // limit)
    return [slice(i * size // count, (i + 1) * size // count) for i in range(count)]


def join_neighbours(parts: Iterable[Samples]) -> list[Samples]:
    """The samples in the same order, with each run of one layout joined."""
    return [Samples.join(list(run)) for _, run in itertools.groupby(parts, Samples.layout)]


def padded_cat(tensors: Sequence[Tensor], dim: int, value: float = 0) -> Tensor:
    largest = list(map(max, *(tensor.shape for tensor in tensors)))
    padded = []
    for tensor in tensors:
        padded.append(
            tensor.new_full([*largest[:dim], tensor.shape[dim], *largest[dim + 1 :]], value)
        )
        padded[-1][tuple(map(slice, tensor.shape))] = tensor
    return torch.cat(padded, dim)


def samples_first(compute: Callable[[Batch], Tensor], samples: Samples, value: Tensor) -> Tensor:
    """`value`, which is `compute(samples.batch)`, with its samples moved to the front."""
    dims = [dim for dim in range(min(2, value.ndim - 1)) if value.shape[dim] == samples.size]
    # With as many steps as samples, only another count can tell them apart.
    if len(dims) > 1 and samples.size > 1:
        count = 3 if samples.size == 2 else 2
        with torch.no_grad():
            other = compute(samples.take(torch.zeros(count, dtype=torch.int64, device="cpu")).batch)
        dims = [dim for dim in dims if other.shape[dim] == count]
    return value.movedim(dims[0], 0) if dims else value
