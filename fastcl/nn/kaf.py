"""The kernel activation function (Scardapane et al., 2019)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastcl._checks import (
    check_choice,
    check_dense,
    checked_count,
    checked_integer,
    checked_positive,
)
from fastcl._precision import cast, widened, without_autocast
from fastcl.ops._kaf import Basis, kaf


class KAF(nn.Module):
    """A learned activation for each unit or channel: `f(s) = sum_i alpha_i k(s - d_i)`.

    From "Kafnets: Kernel-Based Non-Parametric Activation Functions for Neural Networks" (Scardapane
    et al., 2019).

    Args:
        units: The size of dimension `dim` of the input.
        points: How many d_i there are.
        boundary: They are evenly spaced on [-boundary, boundary].
        kernel: `"gaussian"` is `exp(-(s - d)^2 / (8 spacing^2))`; `"softplus"` is unbounded.
        init: An activation to start from, such as `F.elu`. By default alpha starts random.
        dim: 1 suits dense and convolutional layers; use -1 for [B, T, units].

    Example:
        >>> KAF(5)(torch.randn(2, 5)).shape
        torch.Size([2, 5])
    """

    def __init__(
        self,
        units: int,
        points: int = 20,
        boundary: float = 3.0,
        kernel: str = "gaussian",
        init: Callable[[Tensor], Tensor] | None = None,
        dim: int = 1,
    ) -> None:
        super().__init__()
        check_choice("kernel", kernel, ("gaussian", "softplus"))
        self.units, self.points = checked_count("units", units), checked_count("points", points)
        if self.points < 2:
            raise ValueError(f"points must be at least 2, got {points}")
        self.boundary = checked_positive("boundary", boundary)
        self.kernel, self.dim = kernel, checked_integer("dim", dim)
        self._fitted = None if init is None else self._fit(init)
        self.alpha = nn.Parameter(torch.empty(self.units, self.points))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self._fitted is None:
            self.alpha.normal_(std=0.8)
        else:
            self.alpha.copy_(self._fitted)

    def forward(self, x: Tensor) -> Tensor:
        """Applies each unit's activation, and keeps only its input for the backward pass.

        Args:
            x: Floats of any shape, with `units` entries in dimension `dim`.
        """
        check_dense("x", x)
        if not x.is_floating_point():
            raise TypeError(f"x must have a floating-point dtype, got {x.dtype}")
        if not -x.ndim <= self.dim < x.ndim or x.shape[self.dim] != self.units:
            raise ValueError(
                f"x must have {self.units} units in dimension {self.dim}, got {list(x.shape)}"
            )
        # A fitted alpha has large entries that cancel, which half precision cannot follow.
        with without_autocast(x.device):
            return cast(kaf(widened(x), widened(self.alpha), self._basis(), self.dim), x.dtype)

    def extra_repr(self) -> str:
        return f"{self.units}, points={self.points}, kernel={self.kernel}"

    def _basis(self) -> Basis:
        return Basis(self.kernel, self.points, self.boundary)

    @torch.no_grad()
    def _fit(self, activation: Callable[[Tensor], Tensor]) -> Tensor:
        """Kernel ridge regression on the grid, in float64."""
        grid = self._basis().grid(torch.float64, "cpu")
        matrix = self._basis().values(grid) + 1e-4 * torch.ones_like(grid).diag()
        return torch.linalg.solve(matrix, activation(grid))
