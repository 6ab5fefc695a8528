"""Brings features of any unit and offset to the range in which recurrent networks learn."""

import dataclasses

import torch
from torch import Tensor

from fastcl._devices import in_float64
from fastcl._outliers import usual_range, without_glitches


@dataclasses.dataclass(frozen=True, eq=False)
class Scaling:
    """Maps each feature to `asinh((value - centre) / spread)`, in float32.

    An autoencoder minimises squared error, so a few large values would take all its effort.
    asinh is linear near zero, and shortens such tails.

    Args:
        centre, spread: Of each feature, [D], in float64. `fit` finds them.
        compress: Whether to apply asinh.

    Example:
        >>> frames = torch.tensor([[990.0], [1000], [1020]])
        >>> Scaling.fit(frames)(frames)[1]
        tensor([0.])
    """

    centre: Tensor
    spread: Tensor
    compress: bool = True

    @staticmethod
    def fit(frames: Tensor, *, robust: bool = True) -> "Scaling":
        """Finds the median of each feature, and the mean distance from it.

        Args:
            frames: The frames of any sequences, end to end, `[F, D]`.
            robust: Whether to leave out a value that is 100 times as far out as nine in ten of the
                others.
        """
        frames = in_float64(frames)
        centre, reach = usual_range(frames)
        if robust:
            frames = without_glitches(frames, centre, reach)
        lowest, highest = frames.aminmax(dim=0)
        # A flag steps by 1: measured by its mean distance, a rare one would drown the rest.
        is_flag = ((frames == lowest) | (frames == highest)).all(0)
        spread = torch.where(is_flag, highest - lowest, (frames - centre).abs().mean(0))
        # A feature that is constant, to within rounding, must not be blown up.
        return Scaling(centre, torch.where(spread > 1e-12 * centre.abs(), spread, 1))

    def __call__(self, x: Tensor) -> Tensor:
        """Gives the scaled values.

        Args:
            x: Values in the units that it was fitted on, `[..., D]`.
        """
        exact = in_float64(x)
        exact = (exact - self.centre.to(exact.device)) / self.spread.to(exact.device)
        return (exact.asinh() if self.compress else exact).float().to(x.device)
