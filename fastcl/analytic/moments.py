"""The weight, the mean and the scatter of one class's samples, in float64 on the CPU."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastcl.analytic import gram

NEVER_LEARNED = "these samples were never learned, or not with these labels and weights"


class Moments(NamedTuple):
    """Since the scatter is about the class's own mean, an offset costs it no digits."""

    weight: float
    samples: int
    mean: Tensor  # [F]
    squares: Tensor  # [F]: the scatter's diagonal
    factors: tuple[Tensor, ...] = ()  # of the scatter. They are joined only when that is needed.
    is_pooled: bool = False  # whether the rest of the scatter is in the pool of `Sums`

    @classmethod
    def empty(cls, width: int) -> Self:
        zeros = torch.zeros(width, dtype=torch.float64, device="cpu")
        return cls(0.0, 0, zeros, zeros)

    @classmethod
    def of(cls, x: Tensor, weights: Tensor) -> Self:
        """Of the samples `x` [N, F]."""
        total, first = float(weights.sum()), x[0].to(torch.float64, copy=True)
        if len(x) == 1:
            return cls(total, 1, first, torch.zeros_like(first))
        deviations = x.to(torch.float64, copy=True).sub_(first)  # A constant column stays exact.
        shift = (weights @ deviations).div_(total)
        rows = deviations.sub_(shift).mul_(weights.sqrt()[:, None])
        return cls(total, len(x), first.add_(shift), gram.diagonal(rows), (rows,))

    @property
    def size(self) -> float:
        """How many samples the mean rests on. A weight above 1 counts as repeats."""
        return max(self.weight, self.samples)

    @property
    def freedom(self) -> tuple[float, float]:
        """The scatter's degrees of freedom, as a number of samples and as their weight."""
        size = max(self.size, 1)
        return size - 1, self.weight * (1 - 1 / size)

    @property
    def rows(self) -> Tensor:
        """One factor of all the scatter that is not in the pool."""
        return torch.cat([gram.empty(len(self.mean)), *self.factors])

    def shift_to(self, other: "Moments") -> Tensor:
        """[1, F]: what joining adds to the two scatters (Chan, Golub and LeVeque, 1979)."""
        if not (self.weight and other.weight):
            return gram.empty(len(self.mean))
        return (other.mean - self.mean).div_(math.sqrt(1 / self.weight + 1 / other.weight))[None]

    def joined(self, other: "Moments") -> "Moments":
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight, shift = self.weight + other.weight, self.shift_to(other)
        return Moments(
            weight,
            self.samples + other.samples,
            self.mean.lerp(other.mean, other.weight / weight),
            (self.squares + other.squares).addcmul_(shift[0], shift[0]),
            (*self.factors, *other.factors, shift),
            self.is_pooled or other.is_pooled,
        )

    def without(self, other: "Moments") -> "Moments":
        """All but the factors, which `Sums` must subtract, since they may lie in its pool."""
        weight, samples = self.weight - other.weight, self.samples - other.samples
        if weight < -1e-9 * self.weight:
            raise ValueError(NEVER_LEARNED)
        if weight <= (1e-14 if samples > 0 else 1e-9) * self.weight:
            return self.empty(len(self.mean))
        mean = self.mean + (self.mean - other.mean) * (other.weight / weight)
        rest = Moments(weight, max(samples, 1), mean, self.squares, (), self.is_pooled)
        squares = self.squares - other.squares - rest.shift_to(other)[0].square()
        return rest._replace(squares=squares.clamp_(min=0))

    def weighted(self, factor: float) -> "Moments":
        """However long a class decays, it keeps its mean."""
        return self._replace(
            weight=max(self.weight * factor, 1e-300 * self.samples),
            squares=self.squares * factor,
            factors=tuple(gram.scaled(rows, factor) for rows in self.factors),
        )
