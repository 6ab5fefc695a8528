"""A waveform's MFCCs as an ONNX graph."""

import torch

from fastcl._onnx.graph import INT64, Graph, Steps
from fastcl.analytic.features.cepstrum import (
    ABOVE_BACKGROUND,
    FLOOR,
    HALF_TIME,
    LEAST_TIME,
    MOST_BACKGROUND,
    QUIET,
    RIPPLE,
    SILENCE,
    Cepstrum,
)


def coefficients(g: Graph, samples: str, lengths: str, cepstrum: Cepstrum) -> tuple[str, Steps]:
    """[B, frames, coefficients], and the masks of its frames."""
    # The Fourier transform is a convolution, which every runtime has.
    waves = cepstrum.spectra(torch.eye(cepstrum.size)).T
    filters = torch.cat([waves.real, waves.imag])[:, None].float()
    spectra = g.Conv(g.Unsqueeze(samples, [1]), filters, strides=[cepstrum.step])
    squares = g.Transpose(g.Mul(spectra, spectra), perm=[0, 2, 1])
    powers = g.MatMul(squares, cepstrum.bands.repeat(2, 1).float())

    counts = g.Add(g.Div(g.Sub(lengths, cepstrum.size), cepstrum.step), 1)
    powers, steps = _trimmed(g, powers, Steps(g, powers, counts))
    relative = g.Div(powers, g.Add(g.ReduceMax(powers, axes=[1, 2]), SILENCE))
    cepstra = g.MatMul(g.Log(g.Add(relative, FLOOR)), cepstrum.cosines.float())
    cepstra, steps = _squeezed(g, cepstra, powers, steps)
    ripple = g.Mul(g.Sin(g.Mul(steps.indices, cepstrum.speeds.float())), RIPPLE)
    return g.Add(cepstra, ripple), steps


def _squeezed(g: Graph, frames: str, powers: str, steps: Steps) -> tuple[str, Steps]:
    totals = g.ReduceSum(powers, [2])
    half = g.Add(g.Mul(g.ReduceMax(totals, axes=[1]), HALF_TIME), SILENCE)
    times = steps.cleaned(g.Add(g.Div(totals, g.Add(totals, half)), LEAST_TIME))
    places = g.Sub(g.CumSum(times, 1), g.Slice(times, [0], [1], [1]))
    before = g.Cast(places, to=INT64)
    share = g.Sub(places, g.Floor(places))
    weighed = g.Mul(times, g.Pad(frames, [0, 0, 0, 0, 0, 1], 1.0))

    zeros = g.Mul(weighed, 0.0)
    sums = g.Concat(zeros, zeros, axis=1)  # A loud frame takes a little more than its own time.
    for rows, part in (before, g.Sub(1.0, share)), (g.Add(before, 1), share):
        rows = g.Expand(rows, g.Shape(weighed))
        sums = g.ScatterElements(sums, rows, g.Mul(part, weighed), axis=1, reduction="add")
    counts = g.Add(g.ReduceMax(before, axes=[1, 2], keepdims=0), 1)
    sums = g.Slice(sums, [0], g.ReduceMax(counts), [1])
    means = g.Div(g.Slice(sums, [0], [-1], [2]), g.Slice(sums, [-1], [2**62], [2]))
    return means, Steps(g, means, counts)


def _trimmed(g: Graph, powers: str, steps: Steps) -> tuple[str, Steps]:
    """From each sound's first loud frame to its last."""
    totals = g.ReduceSum(steps.cleaned(powers), [2])
    loudest = g.ReduceMax(totals, axes=[1])
    quietest = g.ReduceMin(g.Where(steps.real, totals, loudest), axes=[1])
    background = g.Min(g.Mul(quietest, ABOVE_BACKGROUND), g.Mul(loudest, MOST_BACKGROUND))
    least = g.Add(g.Mul(loudest, QUIET), background)
    is_loud = g.Where(g.And(g.GreaterOrEqual(totals, least), steps.real), 1.0, 0.0)
    first, last = g.ArgMax(is_loud, axis=1), g.ArgMax(is_loud, axis=1, select_last_index=1)
    places = g.Min(g.Add(g.Cast(steps.indices, to=INT64), first), last)
    moved = g.GatherElements(powers, g.Expand(places, g.Shape(powers)), axis=1)
    return moved, Steps(g, moved, g.Add(g.Reshape(g.Sub(last, first), [-1]), 1))
