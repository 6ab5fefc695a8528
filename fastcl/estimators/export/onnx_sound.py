"""A waveform's MFCCs as an ONNX graph."""

import torch

from fastcl._onnx.graph import INT64, Graph, Steps
from fastcl.analytic.features.cepstrum import (
    ABOVE_BACKGROUND,
    FLOOR,
    MOST_BACKGROUND,
    QUIET,
    SILENCE,
    Cepstrum,
)


def coefficients(g: Graph, samples: str, lengths: str, cepstrum: Cepstrum) -> tuple[str, Steps]:
    """[B, frames, coefficients], and the masks of its frames."""
    # The Fourier transform is a convolution, which every runtime has.
    waves = torch.fft.rfft(cepstrum.window.diag()).T
    filters = torch.cat([waves.real, waves.imag])[:, None].float()
    spectra = g.Conv(g.Unsqueeze(samples, [1]), filters, strides=[cepstrum.step])
    squares = g.Transpose(g.Mul(spectra, spectra), perm=[0, 2, 1])
    powers = g.MatMul(squares, cepstrum.bands.repeat(2, 1).float())

    counts = g.Add(g.Div(g.Sub(lengths, cepstrum.size), cepstrum.step), 1)
    powers, steps = _trimmed(g, powers, Steps(g, powers, counts))
    relative = g.Div(powers, g.Add(g.ReduceMax(powers, axes=[1, 2]), SILENCE))
    above_floor = g.Log(g.Add(g.Div(relative, FLOOR), 1.0))
    return g.affine(above_floor, cepstrum.cosines.float(), cepstrum.of_floor.float()), steps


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
