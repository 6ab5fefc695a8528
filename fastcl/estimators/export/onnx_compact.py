"""The filters of a compact classifier as an ONNX graph."""

import torch

from fastcl._onnx.graph import INT64, Graph, Steps
from fastcl.analytic.compact.filters import Filters
from fastcl.ops._convolution import TAPS


def filtered(g: Graph, steps: Steps, x: str, filters: Filters) -> str:
    """[B, n], from an `x` with zeros for padding."""
    mixed, indices = g.MatMul(x, filters.mixes), g.Cast(steps.indices, to=INT64)
    shape, end = g.Shape(mixed), g.Gather(g.Shape(mixed), 1)

    def at(values: str, gaps: torch.Tensor, last: str) -> str:
        """Each filter's own number of steps further on, or at the nearest end."""
        places = g.Min(g.Max(g.Add(indices, gaps), 0), last)
        return g.GatherElements(values, g.Expand(places, shape), axis=1)

    # Totals that do not drift with the signal's level keep their digits.
    level = g.Div(g.ReduceSum(mixed, [1]), g.Unsqueeze(steps.counts, [2]))
    before = filters.windows // 2

    def window_sums(values: str) -> str:
        totals = g.CumSum(g.Pad(steps.cleaned(values), [0, 1, 0, 0, 0, 0]), 1)
        return g.Sub(at(totals, filters.windows - before, end), at(totals, -before, end))

    counts = window_sums(g.Expand(1.0, shape))
    sums = g.Add(window_sums(g.Sub(mixed, level)), g.Mul(counts, level))
    averages = steps.cleaned(g.Div(sums, filters.windows.float()))

    padded, last = g.Pad(averages, [0, 1, 0, 0, 1, 0]), g.Add(end, 1)  # A zero lies at each end.
    shifted = (at(padded, 1 + (tap - TAPS // 2) * filters.dilations, last) for tap in range(TAPS))
    y = g.Sum(*map(g.Mul, shifted, filters.taps))
    y = g.Gather(g.Min(y, g.Gather(y, filters.caps, axis=2)), filters.sources, axis=2)

    above = g.Clip(g.Add(g.Mul(y, filters.slopes), filters.offsets), 0.0, 1.0)
    doubled = g.Div(g.Add(g.Mul(steps.indices, 2.0), 1.0), g.Unsqueeze(steps.counts, [2]))
    weighed = g.Mul(above, g.Where(filters.by_position, g.Sub(doubled, 1.0), 1.0))
    return g.Div(g.ReduceSum(steps.cleaned(weighed), [1], keepdims=0), steps.counts)
