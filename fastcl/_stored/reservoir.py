"""The features of analytic gates and classifiers that were stored in format 1.

Two leaky reservoirs read the sequence, one from each end. Each gives its last state, its root mean
square, and its means around the start, the middle and the end. Random cosines of all that
approximate a Gaussian kernel between sequences.
"""

import torch
from torch import Tensor

from fastcl.analytic.state import State
from fastcl.ops import lmn
from fastcl.ops._lengths import real_steps

_SLOWEST_LEAK = 0.03  # Leaks run from this to 1, so units remember from 1 to some 30 steps.
SEGMENTS = 3
_FREQUENCY = 0.55


class Reservoir:
    """The weights, made ready for use on one device. Everything runs in float32."""

    ridge = 0.005

    def __init__(self, weights: State, device: torch.device) -> None:
        self.centre, self.spread = weights["input_centre"], weights["input_spread"]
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
        self.lmns = [(w, u, leak.diag(), (1 - leak).diag(), bias) for w, u, bias in parts]

        self.pooled_centre, self.phases = on_device["pooled_centre"], on_device["phases"]
        scale = _FREQUENCY / on_device["pooled_spread"] / len(self.pooled_centre) ** 0.5
        self.projection = on_device["signs"] * scale[:, None]
        self.width = len(self.phases)

    def __call__(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Features [B, F] of about unit length."""
        pooled = self._pool(x, lengths)
        angles = torch.addmm(self.phases, pooled - self.pooled_centre, self.projection)
        return angles.cos_().mul_((2 / self.width) ** 0.5)

    def _pool(self, x: Tensor, lengths: Tensor) -> Tensor:
        """The reservoirs' summaries, [B, 10 * units]."""
        x = ((x - self.centre.to(x)) / self.spread.to(x)).asinh().float()
        steps = torch.arange(x.shape[1], device=x.device)
        mirrored = (lengths[:, None] - 1 - steps).clamp(0, x.shape[1] - 1)
        backwards = x.gather(1, mirrored[..., None].expand_as(x))

        # Overlapping triangles, so that a feature moves smoothly from one segment to the next.
        position = (SEGMENTS - 1) * (steps + 0.5).float() / lengths[:, None]
        centres = torch.arange(SEGMENTS, device=x.device)[:, None]
        shares = (1 - (position[:, None] - centres).abs()).clamp(min=1e-3)
        shares = shares * real_steps(lengths, x.shape[1]).mT
        shares = shares / shares.sum(2, keepdim=True)

        summaries = []
        for inputs, weights in zip((x, backwards), self.lmns, strict=True):
            _, hidden, last = lmn(inputs, *weights, lengths=lengths)
            means = (shares @ hidden).flatten(1)
            summaries += [last, means, (hidden.square_().sum(1) / lengths[:, None]).sqrt()]
        return torch.cat(summaries, 1)
