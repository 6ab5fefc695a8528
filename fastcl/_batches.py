"""Batches of any format: nested tuples, lists and mappings.

Tensors and lists of strings whose leading size is the batch size hold one entry per sample.
Every other leaf is a constant of the whole batch.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import PackedSequence

Batch = Any
Forward = Callable[[nn.Module, Batch], Any]


def map_leaves(function: Callable[..., Any], batch: Batch, *others: Batch) -> Batch:
    """Applies `function` to the matching leaves of batches with one structure."""
    if isinstance(batch, Tensor):
        return function(batch, *others)
    if isinstance(batch, Mapping):
        return {key: map_leaves(function, batch[key], *(o[key] for o in others)) for key in batch}
    if isinstance(batch, (tuple, list)) and not _is_strings(batch):
        parts = [map_leaves(function, *group) for group in zip(batch, *others, strict=True)]
        if isinstance(batch, list):
            return parts
        return type(batch)(*parts) if hasattr(batch, "_fields") else tuple(parts)
    return function(batch, *others)


def leaves(batch: Batch, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf, after the keys and positions that lead to it."""
    if isinstance(batch, PackedSequence):
        raise TypeError("a PackedSequence cannot be split into samples; pass padding and lengths")
    if isinstance(batch, Mapping):
        for key in batch:
            yield from leaves(batch[key], (*path, key))
    elif isinstance(batch, (tuple, list)) and not _is_strings(batch):
        for position, part in enumerate(batch):
            yield from leaves(part, (*path, position))
    else:
        yield path, batch


def batch_size(batch: Batch) -> int:
    """The commonest leading size in the batch; in a tie, the first."""
    sizes = Counter(len(leaf) for _, leaf in leaves(batch) if _has_rows(leaf))
    if not sizes:
        raise TypeError(
            "a batch must be a tensor, or tuples, lists and mappings that hold one; "
            f"got {type(batch).__name__}"
        )
    return sizes.most_common(1)[0][0]


@dataclasses.dataclass
class Samples:
    """A batch, and which of its leaves are per sample.

    That is settled once, on arrival: a slice might by chance be as long as one of the constants.
    """

    batch: Batch
    per_sample: Batch  # The same structure, with a bool for each leaf.
    size: int

    @staticmethod
    def of(batch: Batch) -> "Samples":
        size = batch_size(batch)
        return Samples(batch, map_leaves(lambda v: _has_rows(v) and len(v) == size, batch), size)

    @staticmethod
    def join(parts: Sequence["Samples"]) -> "Samples":
        """Concatenates parts that share one `layout`."""

        def concatenate(per_sample: bool, *values: Any) -> Any:
            if not per_sample:
                return values[0]
            if isinstance(values[0], Tensor):
                return torch.cat(values)
            return [text for value in values for text in value]

        flags = parts[0].per_sample
        batch = map_leaves(concatenate, flags, *(part.batch for part in parts))
        return Samples(batch, flags, sum(part.size for part in parts))

    def take(self, indices: Tensor | slice) -> "Samples":
        """The samples at `indices`: a copy for a tensor of them, a view for a slice."""
        rows = range(self.size)[indices] if isinstance(indices, slice) else indices.tolist()

        def pick(leaf: Any, per_sample: bool) -> Any:
            if not per_sample:
                return leaf
            if not isinstance(leaf, Tensor):
                return [leaf[row] for row in rows]
            if isinstance(indices, slice):
                return leaf[indices]
            return leaf.index_select(0, indices.to(leaf.device))

        return Samples(map_leaves(pick, self.batch, self.per_sample), self.per_sample, len(rows))

    def items(self) -> list[Any]:
        """Each sample alone, without the batch dimension, as a `Dataset` would give it."""

        def item(row: int) -> Any:
            return map_leaves(lambda v, own: v[row] if own else v, self.batch, self.per_sample)

        return [item(row) for row in range(self.size)]

    def layout(self) -> Hashable:
        """Equal for samples that can share a batch: same fields, shapes and constants."""
        flags = dict(leaves(self.per_sample))
        return frozenset((path, _describe(leaf, flags[path])) for path, leaf in leaves(self.batch))


def samples_of(loader: Iterable[Batch]) -> Iterator[Samples]:
    """The batches of `loader` that hold any sample."""
    if not isinstance(loader, Iterable) or isinstance(loader, Tensor):
        raise TypeError(f"loader must be an iterable of batches, got {type(loader).__name__}")
    return (samples for samples in map(Samples.of, loader) if samples.size)


def require_samples(count: int) -> None:
    if not count:
        raise ValueError(
            "loader yielded no samples; pass the task's data, and a fresh iterator "
            "if an earlier pass used this one up"
        )


def _is_strings(value: Any) -> bool:
    is_sequence = isinstance(value, (tuple, list)) and len(value) > 0
    return is_sequence and all(isinstance(item, str) for item in value)


def _has_rows(leaf: Any) -> bool:
    return leaf.ndim > 0 if isinstance(leaf, Tensor) else _is_strings(leaf)


def _describe(leaf: Any, per_sample: bool) -> Hashable:
    if not isinstance(leaf, Tensor):
        return str if per_sample else repr(leaf)
    if per_sample:
        return leaf.shape[1:], leaf.dtype, leaf.device
    return leaf.shape, leaf.dtype, tuple(leaf.flatten().tolist())


def storable(batch: Batch) -> Batch:
    """`batch` in the tensors and plain values that `torch.load(weights_only=True)` accepts."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach()
        if isinstance(leaf, np.generic):
            return leaf.item()
        if _is_strings(leaf):
            return [str(text) for text in leaf]
        if leaf is None or type(leaf) in (bool, int, float, str, bytes):
            return leaf
        raise TypeError(
            "a batch kept in memory must hold only tensors, strings, numbers and None, "
            f"got {type(leaf).__name__}; convert it in the loader's collate_fn"
        )

    return map_leaves(convert, batch)


def default_forward(model: nn.Module, batch: Batch) -> Any:
    check_default_format(batch, "forward=lambda model, batch: logits")
    return model(*batch[:-1])


def default_loss(output: Any, batch: Batch) -> Tensor:
    check_default_format(batch, "loss=lambda output, batch: mean_loss")
    if not isinstance(output, Tensor):
        raise TypeError(
            f"the model must return logits, got {type(output).__name__}; "
            "pass forward=lambda model, batch: logits"
        )
    return cross_entropy(output, batch[-1])


def check_default_format(batch: Batch, remedy: str) -> None:
    if not isinstance(batch, (tuple, list)) or len(batch) < 2:
        raise TypeError(
            f"a batch must be (*inputs, target), got {type(batch).__name__}; "
            f"for another format, pass {remedy}"
        )
