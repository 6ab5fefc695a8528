"""Work on many tensors in few launches, through torch's `foreach` operations."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastcl._precision import at_least_float32


def for_pairs(operation: Callable[..., Any], pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Calls `operation(targets, sources)` on lots so alike that each takes one launch."""
    lots = defaultdict(list)
    for target, source in pairs:
        is_aligned = target.stride() == source.stride()
        lots[target.device, source.device, target.dtype, source.dtype, is_aligned].append(
            (target, source)
        )
    for lot in lots.values():
        operation(*zip(*lot, strict=True))


@torch.no_grad()
def copies(tensors: Sequence[Tensor], dtypes: Iterable[torch.dtype] | None = None) -> list[Tensor]:
    """By default in at least float32."""
    dtypes = dtypes or (at_least_float32(tensor.dtype) for tensor in tensors)
    results = [torch.empty_like(own, dtype=to) for own, to in zip(tensors, dtypes, strict=True)]
    for_pairs(torch._foreach_copy_, zip(results, tensors, strict=True))
    return results
