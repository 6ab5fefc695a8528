"""Batches of any format: nested tuples, lists and mappings.

Some tensors and lists hold one entry per sample. Every other part is a constant of the whole batch.
"""

import copy
import dataclasses
from collections import Counter
from collections.abc import (
    Callable,
    Collection,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastcl._devices import sent
from fastcl._precision import HALVES

Batch = Any
Forward = Callable[[nn.Module, Batch], Any]
Collate = Callable[[list[Any]], Batch]
Path = tuple[Any, ...]  # The keys and positions that lead to a part of a batch.
Dims = Mapping[Path, int]  # The parts that are per sample, and the dimension that counts them.

IGNORED_LABEL = -100  # as in torch's cross-entropy
LABELS = "labels"  # their name in a mapping
_LEAVES = Tensor, PackedSequence


def map_parts(
    function: Callable[..., Any],
    whole: Container[Path],
    batch: Batch,
    *others: Batch,
    at: Path = (),
) -> Batch:
    """Calls `function(path, *parts)` on the matching leaves of batches with one structure.

    The lists at the paths in `whole` count as leaves.
    """
    if isinstance(batch, _LEAVES) or at in whole:
        return function(at, batch, *others)
    if isinstance(batch, Mapping):
        return {
            key: map_parts(function, whole, batch[key], *(o[key] for o in others), at=(*at, key))
            for key in batch
        }
    if isinstance(batch, (tuple, list)) and not _is_strings(batch):
        groups = enumerate(zip(batch, *others, strict=True))
        parts = [map_parts(function, whole, *group, at=(*at, i)) for i, group in groups]
        if isinstance(batch, list):
            return parts
        return type(batch)(*parts) if hasattr(batch, "_fields") else tuple(parts)
    return function(at, batch, *others)


def map_leaves(function: Callable[[Any], Any], batch: Batch) -> Batch:
    return map_parts(lambda _, leaf: function(leaf), (), batch)


def leaves(batch: Batch, whole: Container[Path] = (), at: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf, after its path. The lists at the paths in `whole` count as leaves."""
    if isinstance(batch, _LEAVES) or at in whole:
        yield at, batch
    elif isinstance(batch, Mapping):
        for key in batch:
            yield from leaves(batch[key], whole, (*at, key))
    elif isinstance(batch, (tuple, list)) and not _is_strings(batch):
        for position, part in enumerate(batch):
            yield from leaves(part, whole, (*at, position))
    else:
        yield at, batch


def arrays_in(batch: Batch, at: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each tensor, and each list of strings or numbers, that could hold one entry per sample."""
    if isinstance(batch, Tensor):
        if batch.ndim:
            yield at, batch
    elif _is_strings(batch) or (at and _is_numbers(batch)):
        yield at, batch
    elif isinstance(batch, (Mapping, tuple, list)) and not isinstance(batch, PackedSequence):
        for key in batch if isinstance(batch, Mapping) else range(len(batch)):
            yield from arrays_in(batch[key], (*at, key))


def shapes_in(batch: Batch) -> dict[Path, Sequence[int]]:
    return {p: v.shape if isinstance(v, Tensor) else (len(v),) for p, v in arrays_in(batch)}


def structure_of(batch: Batch) -> Hashable:
    """Equal for batches that differ only in their values and sizes."""
    return tuple(
        (path, part.ndim, part.is_floating_point()) if isinstance(part, Tensor) else path
        for path, part in arrays_in(batch)
    )


@dataclasses.dataclass
class Samples:
    """A batch, and which of its parts are per sample.

    That is settled once, on arrival: a slice might by chance be as long as one of the constants.
    """

    batch: Batch
    dims: Dims
    size: int

    @staticmethod
    def of(batch: Batch, batch_dim: int = 0) -> "Samples":
        """A guess: the size is the commonest along `batch_dim`, and in a tie the first."""
        arrays = {
            path for path, leaf in leaves(batch) if isinstance(leaf, Tensor) or _is_strings(leaf)
        }
        shapes = shapes_in(batch)
        dims = {path: batch_dim if len(shape) > batch_dim else 0 for path, shape in shapes.items()}
        sizes = Counter(shapes[path][dims[path]] for path in shapes if path in arrays)
        if not sizes:
            raise TypeError(
                "a batch must be a tensor, or tuples, lists and mappings that hold one; "
                f"got {type(batch).__name__}"
            )
        size = sizes.most_common(1)[0][0]
        return Samples(batch, {p: dim for p, dim in dims.items() if shapes[p][dim] == size}, size)

    @staticmethod
    def along(batch: Batch, dims: Dims) -> "Samples | None":
        """The batch cut as another was, if those parts agree on a size."""
        sizes = []
        for path, part in leaves(batch, dims):
            if path in dims and isinstance(part, (tuple, list)):
                sizes.append(len(part))
            elif path in dims and isinstance(part, Tensor):
                sizes += part.shape[dims[path] :][:1]
        is_whole = len(sizes) == len(dims) and len(set(sizes)) == 1
        return Samples(batch, dims, sizes[0]) if is_whole else None

    @staticmethod
    def join(parts: Sequence["Samples"], cat: Callable[..., Tensor] = torch.cat) -> "Samples":
        """Concatenates parts that share one `layout`."""
        if len(parts) == 1:
            return parts[0]
        dims = parts[0].dims

        def concatenate(path: Path, *values: Any) -> Any:
            if path not in dims:
                return values[0]
            if isinstance(values[0], Tensor):
                return cat(values, dims[path])
            return [entry for value in values for entry in value]

        batch = map_parts(concatenate, dims, *(part.batch for part in parts))
        return Samples(batch, dims, sum(part.size for part in parts))

    def mapped(self, function: Callable[[Any, int], Any]) -> Batch:
        """The batch with `function(part, dim)` in place of each part that is per sample."""
        dims = self.dims
        return map_parts(lambda p, v: function(v, dims[p]) if p in dims else v, dims, self.batch)

    def take(self, indices: Tensor | slice) -> "Samples":
        """The samples at `indices`: a copy for a tensor of them, a view for a slice."""
        rows = range(self.size)[indices] if isinstance(indices, slice) else indices.tolist()

        def pick(part: Any, dim: int) -> Any:
            if not isinstance(part, Tensor):
                return [part[row] for row in rows]
            if isinstance(indices, slice):
                return part[(*dim * (slice(None),), indices)]
            return part.index_select(dim, sent(indices, part.device))

        return Samples(self.mapped(pick), self.dims, len(rows))

    def items(self) -> list[Any]:
        """Each sample alone, without the batch dimension, as a `Dataset` would give it."""

        def item(row: int) -> Any:
            return self.mapped(
                lambda v, dim: v.select(dim, row) if isinstance(v, Tensor) else v[row]
            )

        return [item(row) for row in range(self.size)]

    def layout(self) -> Hashable:
        """Equal for samples that can share a batch: same fields, shapes and constants."""
        parts = leaves(self.batch, self.dims)
        return frozenset((path, _describe(part, self.dims.get(path))) for path, part in parts)


def first_two(batch: Batch) -> Batch:
    """Enough to try a model on. A batch stays whole unless all its tensors are per sample."""
    samples = Samples.of(batch)
    return samples.take(slice(2)).batch if len(samples.dims) == len(shapes_in(batch)) else batch


def batches_of(loader: Iterable[Batch]) -> Iterator[Batch]:
    """The batches of `loader` that hold any sample."""
    if not isinstance(loader, Iterable) or isinstance(loader, Tensor):
        raise TypeError(f"loader must be an iterable of batches, got {type(loader).__name__}")
    return (batch for batch in loader if holds_objects(batch) or Samples.of(batch).size)


def require_samples(count: int) -> None:
    if not count:
        raise ValueError(
            "loader yielded no samples; pass the task's data, and a fresh iterator "
            "if an earlier pass used this one up"
        )


def is_plain(leaf: Any) -> bool:
    """Whether it is of a type that we can see into, and store."""
    is_value = leaf is None or type(leaf) in (bool, int, float, str, bytes)
    return is_value or isinstance(leaf, (Tensor, np.generic)) or _is_strings(leaf)


def holds_objects(batch: Batch) -> bool:
    """Such as a graph library's batch, or a `PackedSequence`."""
    return not all(is_plain(leaf) for _, leaf in leaves(batch))


def _is_strings(value: Any) -> bool:
    is_sequence = isinstance(value, (tuple, list)) and len(value) > 0
    return is_sequence and all(isinstance(item, str) for item in value)


def _is_numbers(value: Any) -> bool:
    is_sequence = isinstance(value, (tuple, list)) and len(value) > 0
    return is_sequence and all(isinstance(item, (int, float, np.number)) for item in value)


def _describe(part: Any, dim: int | None) -> Hashable:
    if not isinstance(part, Tensor):
        return repr(part) if dim is None else list
    if dim is None:
        return part.shape, part.dtype, tuple(part.flatten().tolist())
    return part.shape[:dim], part.shape[dim + 1 :], part.dtype, part.device


def storable(
    values: Any, rule: str = "for its samples to be kept, a batch must hold", copy: bool = False
) -> Any:
    """`values` in the tensors and plain values that `torch.load(weights_only=True)` accepts."""

    def convert(leaf: Any) -> Any:
        if not is_plain(leaf):
            found = type(leaf).__name__
            raise TypeError(f"{rule} tensors, strings, numbers and None alone, got {found}")
        if isinstance(leaf, Tensor):
            return leaf.detach().clone() if copy else leaf.detach()
        if isinstance(leaf, np.generic):
            return leaf.item()
        return type(leaf)(map(str, leaf)) if _is_strings(leaf) else leaf

    return map_leaves(convert, values)


def copied(batch: Batch) -> Batch:
    """For a pass of its own, since a model may change its input in place."""
    if type(batch) in (tuple, list) and all(type(part) is Tensor for part in batch):
        return type(batch)(map(Tensor.clone, batch))  # the usual batch, in a third of the time

    def copy_of(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone()
        return copy.deepcopy(leaf) if _carries_tensors(leaf) else leaf

    return map_leaves(copy_of, batch)


def moved(
    batch: Batch,
    device: torch.device,
    on_cpu: Container[Path],
    dtype: torch.dtype | None,
    stale: Collection[torch.dtype],
) -> Batch:
    """`batch` in tensors that autograd can use.

    Those of a `stale` dtype take `dtype`. So do halves, which only autocast lets a model read.
    """

    def move(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return copy.deepcopy(leaf).to(device) if _carries_tensors(leaf) else leaf
        is_stale = leaf.dtype in stale or leaf.dtype in HALVES
        leaf = leaf.to(dtype=dtype if is_stale else None, copy=leaf.is_inference())
        return sent(leaf, torch.device("cpu") if path in on_cpu else device)

    return map_parts(move, (), batch)


def _carries_tensors(leaf: Any) -> bool:
    """By torch's convention, such an object has `to`."""
    return callable(getattr(leaf, "to", None))
