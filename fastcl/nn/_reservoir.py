"""The features of analytic gates and classifiers that were stored in format 1.

Two leaky reservoirs read the sequence, one from each end. Each gives its last state, its root mean
square, and its means around the start, the middle and the end. Random cosines of all that
approximate a Gaussian kernel between sequences.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fastcl._ranks import Ranks
from fastcl.nn._by_length import by_length
from fastcl.nn._moments import moments
from fastcl.ops import lmn
from fastcl.ops._lengths import real_steps

Weights = Mapping[str, Tensor]

_SLOWEST_LEAK = 0.03  # Leaks run from this to 1, so units remember from 1 to some 30 steps.
_SEGMENTS = 3
_FREQUENCY = 0.55
_SUMMARIES = 2 * (2 + _SEGMENTS)


def blank(input_size: int, units: int, features: int) -> dict[str, Tensor]:
    """Placeholders for a stored state."""
    pooled = _SUMMARIES * units
    shapes = {
        "w_input": (2, units, input_size),
        "w_recurrent": (2, units, units),
        "bias": (2, units),
        "pooled_centre": (pooled,),
        "pooled_spread": (pooled,),
        "phases": (features,),
    }
    return {
        "input_centre": torch.zeros(input_size, dtype=torch.float64),
        "input_spread": torch.ones(input_size, dtype=torch.float64),
        "signs": torch.zeros(pooled, features, dtype=torch.int8),
        **{name: torch.ones(shape, dtype=torch.float32) for name, shape in shapes.items()},
    }


class RandomFeatures:
    """`weights`, made ready for use on one device. Everything runs in float32."""

    ridge = 0.005

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self.device = device
        self._centre, self._spread = weights["input_centre"], weights["input_spread"]
        on_device = {
            name: weights[name].to(device, torch.float32)
            for name in (
                "w_input",
                "w_recurrent",
                "bias",
                "pooled_centre",
                "pooled_spread",
                "signs",
                "phases",
            )
        }
        # A leaky reservoir is an LMN whose memory matrices are diagonal.
        units = on_device["bias"].shape[1]
        leak = _SLOWEST_LEAK ** torch.linspace(1, 0, units, dtype=torch.float32, device=device)
        parts = zip(on_device["w_input"], on_device["w_recurrent"], on_device["bias"], strict=True)
        self._lmns = [(w, u, leak.diag(), (1 - leak).diag(), bias) for w, u, bias in parts]

        self._pooled_centre, self._phases = on_device["pooled_centre"], on_device["phases"]
        scale = _FREQUENCY / on_device["pooled_spread"] / len(self._pooled_centre) ** 0.5
        self._projection = on_device["signs"] * scale[:, None]

    @property
    def width(self) -> int:
        return len(self._phases)

    def __call__(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Features [B, F] of about unit length."""
        pooled = by_length(self.pool, x, lengths)
        angles = torch.addmm(self._phases, pooled - self._pooled_centre, self._projection)
        return angles.cos_().mul_((2 / self.width) ** 0.5)

    def pool(self, x: Tensor, lengths: Tensor) -> Tensor:
        """The reservoirs' summaries, [B, 10 * units]."""
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        x = ((x - self._centre.to(x)) / self._spread.to(x)).asinh().float()
        steps = torch.arange(x.shape[1], device=x.device)
        mirrored = (lengths[:, None] - 1 - steps).clamp(0, x.shape[1] - 1)
        backwards = x.gather(1, mirrored[..., None].expand_as(x))

        # Overlapping triangles, so that a feature moves smoothly from one segment to the next.
        position = (_SEGMENTS - 1) * (steps + 0.5).float() / lengths[:, None]
        centres = torch.arange(_SEGMENTS, device=x.device)[:, None]
        shares = (1 - (position[:, None] - centres).abs()).clamp(min=1e-3)
        shares = shares * real_steps(lengths, x.shape[1]).mT
        shares = shares / shares.sum(2, keepdim=True)

        summaries = []
        for inputs, weights in zip((x, backwards), self._lmns, strict=True):
            _, hidden, last = lmn(inputs, *weights, lengths=lengths)
            means = (shares @ hidden).flatten(1)
            summaries += [last, means, (hidden.square_().sum(1) / lengths[:, None]).sqrt()]
        return torch.cat(summaries, 1)


def calibrated(
    weights: Weights, batches: Iterable[tuple[Tensor, Tensor]], ranks: Ranks
) -> dict[str, Tensor]:
    """Scales the summaries, for a gate that was stored before its first task had ended."""
    pool = RandomFeatures(weights, torch.device("cpu")).pool
    pooled = (by_length(pool, x.cpu(), lengths.cpu()) for x, lengths in batches)
    centre, deviation = moments(pooled, len(weights["pooled_centre"]), ranks)
    # Quiet units are not blown up to the size of the others, nor is a task with no variety.
    spread = deviation + 0.3 * deviation.mean()
    spread = spread * (deviation / spread).nan_to_num().square().mean().sqrt()
    return {
        **weights,
        "pooled_centre": centre.float(),
        "pooled_spread": spread.clamp(min=0.05).float(),
    }
