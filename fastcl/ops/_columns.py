"""All features of the analytic classifier for sequences, in one call of a CPU kernel.

Its reference is `SequenceFeatures.composed`, which serves every other device and any tracer.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcl.ops._backend import use_cpu_kernel
from fastcl.ops._extension import addresses, contiguous, launch
from fastcl.ops._library import are_plain, is_eager

MOST_TERMS = 16  # of an outline, as in csrc/arguments.h


class Filters(NamedTuple):
    weight: Tensor
    dilations: tuple[int, ...]
    settings: tuple[int, ...]  # the windows, or the kinds


class Waves(NamedTuple):
    weight: Tensor  # [inputs, waves]
    heights: Tensor


class ColumnWeights(NamedTuple):
    """All are contiguous and in float32. The caller answers for their shapes."""

    width: int
    terms: int
    plain_width: int
    contests: Filters
    slopes: Filters
    patterns: Filters
    outline: Waves
    levels: Waves
    directions: Tensor
    runs: Tensor


def has_column_kernel(x: Tensor) -> bool:
    return is_eager() and use_cpu_kernel("columns", x) and are_plain((x,))


def sequence_columns(x: Tensor, lengths: Tensor, weights: ColumnWeights) -> tuple[Tensor, Tensor]:
    """[B, width] in float32, and the plain columns among them in the precision of `x`."""
    kept, batch = contiguous(lengths, x), x.shape[0]
    columns = x.new_empty(batch, weights.width, dtype=torch.float32)
    plain = x.new_empty(batch, weights.plain_width)
    filters = weights.contests, weights.slopes, weights.patterns
    parts: list[Any] = [
        *((part.weight.data_ptr(), part.dilations, part.settings) for part in filters),
        *((part.heights.shape[0], *addresses(*part)) for part in (weights.outline, weights.levels)),
        *addresses(weights.directions, weights.runs, *kept, columns, plain),
    ]
    sizes = *x.shape, weights.width
    launch("sequence_columns", x, sizes, weights.terms, weights.plain_width, *parts)
    return columns, plain
