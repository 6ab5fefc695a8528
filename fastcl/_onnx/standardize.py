"""The standardizing of sequences as an ONNX graph, in the precision of its input."""

from fastcl._onnx.graph import FLOAT, INT64, Graph, Steps
from fastcl.analytic.features.standardize import (
    LAGS,
    LARGEST,
    LEAST_SWING,
    ROUNDING,
    SMALLEST,
    SMOOTHEST,
)


def standardize(g: Graph, steps: Steps, x: str, channels: int) -> tuple[str, str, str, str, str]:
    """The three signals and the summary in float32, and then the means with all of their digits."""
    x = g.Min(g.Max(x, g.like(-LARGEST, x)), g.like(LARGEST, x))
    shares = steps.cleaned(g.Div(1.0, g.Unsqueeze(steps.counts, [2])))
    first = g.Slice(x, [0], [1], [1])
    shifted = steps.cleaned(g.Cast(g.Sub(x, first), to=FLOAT))
    shift = g.ReduceSum(g.Mul(shifted, shares), [1])
    exact_mean = g.Add(first, g.like(shift, x))
    mean, centred = g.Cast(exact_mean, to=FLOAT), steps.cleaned(g.Sub(shifted, shift))

    deviation = g.root_mean_square(centred, shares, 1)
    floor = g.Add(g.Mul(g.Abs(mean), ROUNDING), SMALLEST)
    is_moving = g.Greater(deviation, floor)
    deviation = g.Max(deviation, floor)
    apart = g.Mul(centred, g.Where(is_moving, g.Reciprocal(deviation), 0.0))

    differences = steps.differences(apart)
    differences = g.Div(differences, g.Max(g.root_mean_square(differences, shares, 1), SMALLEST))

    swing = g.root_mean_square(deviation, 1 / channels, 2)
    size = _hypot(g, g.root_mean_square(mean, 1 / channels, 2), swing)
    level, relative = g.Div(mean, size), g.Div(deviation, size)
    gain = _hypot(g, relative, g.Mul(g.Div(deviation, swing), LEAST_SWING))
    together = steps.cleaned(g.Add(level, g.Mul(apart, gain)))

    extremes = g.Concat(g.ReduceMin(apart, axes=[1]), g.ReduceMax(apart, axes=[1]), axis=1)
    marks = g.Add(mean, g.Mul(g.Pad(extremes, [0, 0, 0, 0, 1, 0]), deviation))
    rows = [
        mean,
        g.Log(deviation),
        *(_roughness(g, steps, apart, lag) for lag in LAGS),
        extremes,
        g.Log(_hypot(g, marks, g.Mul(deviation, 0.5))),
        level,
        g.Add(g.Mul(level, level), g.Mul(relative, relative)),
    ]
    return apart, differences, together, g.Concat(*rows, axis=1), g.Flatten(exact_mean)


def _hypot(g: Graph, first: str, second: str) -> str:
    peak = g.Max(g.Abs(first), g.Abs(second), 1e-35)
    first, second = g.Div(first, peak), g.Div(second, peak)
    return g.Mul(g.Sqrt(g.Add(g.Mul(first, first), g.Mul(second, second))), peak)


def _roughness(g: Graph, steps: Steps, apart: str, lag: int) -> str:
    counts = g.Unsqueeze(steps.counts, [2])
    lags = g.Min(g.Floor(g.Mul(counts, 0.5)), float(lag))
    earlier = g.Sub(steps.indices, lags)
    places = g.Expand(g.Cast(g.Relu(earlier), to=INT64), g.Shape(apart))
    moves = g.Abs(g.Sub(apart, g.GatherElements(apart, places, axis=1)))
    total = g.ReduceSum(steps.cleaned(g.Where(g.Less(earlier, 0.0), 0.0, moves)), [1])
    return g.Log(g.Add(g.Div(total, g.Sub(counts, lags)), SMOOTHEST))
