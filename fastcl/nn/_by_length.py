"""Runs a padded batch in parts of like length, so that one long sequence does not set the cost."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fastcl._devices import sent
from fastcl.ops._lengths import checked_lengths
from fastcl.ops._library import is_eager

_FRAMES_AT_ONCE = 2**16

_Result = TypeVar("_Result", bound=Tensor | tuple[Tensor, Tensor])


def by_length(
    function: Callable[..., _Result], x: Tensor, lengths: Tensor | None, *others: Tensor
) -> _Result:
    """`function(x, lengths, *others)`, all of which have a row per sample, as has each result."""
    if not is_eager() or x.shape[0] * x.shape[1] <= _FRAMES_AT_ONCE:
        return function(x, lengths, *others)
    # In training the parts save only padding, which is not worth a wait for the device.
    if torch.is_grad_enabled() and (lengths is None or not lengths.is_cpu):
        return function(x, lengths, *others)
    given = torch.full((len(x),), x.shape[1], device="cpu") if lengths is None else lengths
    lengths = checked_lengths(given, x)
    assert lengths is not None
    sizes, order = given.cpu().long().clamp(1, x.shape[1]).sort(descending=True, stable=True)
    results, start = [], 0
    while start < len(x):
        longest = int(sizes[start])
        # Backward keeps every part alive, so then only padding is worth another call.
        alike = int((sizes[start:] > longest // 2).sum()) if torch.is_grad_enabled() else 1
        rows = sent(order[start : start + max(alike, _FRAMES_AT_ONCE // longest)], x.device)
        results.append(function(x[rows, :longest], lengths[rows], *(own[rows] for own in others)))
        start += len(rows)
    places = sent(order.argsort(), x.device)
    return tree_map(lambda *parts: torch.cat(parts)[places], *results)
