"""The features of stored classifiers and gates, in the form of today's."""

import dataclasses
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from fastcl._devices import CPU
from fastcl._stored.convolutions import Convolutions
from fastcl._stored.reservoir import Reservoir
from fastcl.analytic.features import Columns, Features, Head, SequenceFeatures, VectorFeatures
from fastcl.analytic.features.base import ranges_of
from fastcl.analytic.features.contests import Contests
from fastcl.analytic.state import State

LARGEST_INPUT = 1e12  # in spreads
_CONTEST_HEADS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class FittedFeatures(Features):
    """`weights` have their stored names, and a classifier's also have its `scaling.`."""

    weights: State
    device: torch.device = CPU

    def state(self) -> dict[str, Tensor]:
        return dict(self.weights)

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(len(state.get("scaling.centre", state.get("input_centre", ()))), state)

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        return dataclasses.replace(self, device=device)

    def scaled(self, x: Tensor) -> Tensor:
        if "scaling.centre" not in self.weights:  # A gate's input was scaled for the experts.
            return x
        x = (x - self.weights["scaling.centre"]) / self.weights["scaling.spread"]
        x = x.asinh() if self.weights["scaling.compress"] else x
        return x.float().clamp(-LARGEST_INPUT, LARGEST_INPUT)


class FittedVectors(FittedFeatures):
    """Random cosines."""

    kind = "fitted vectors"
    sharpness = VectorFeatures.sharpness
    precision = torch.float64

    @cached_property
    def heads(self) -> tuple[Head, ...]:
        return (Head(range(len(self.weights["phases"])), prior=1.0, ridge=0.05),)

    def __call__(self, x: Tensor, lengths: Tensor) -> Columns:
        phases = self.weights["phases"].double()
        angles = torch.addmm(phases, self.scaled(x)[:, 0].double(), self._projection)
        return _none_plain(angles.cos_() * (2 / len(phases)) ** 0.5)

    @cached_property
    def _projection(self) -> Tensor:
        return self.weights["projection"].double()


class FittedSequences(FittedFeatures):
    """Convolutions or reservoirs. A classifier of format 3 has contests beside them."""

    kind = "fitted sequences"
    sharpness = SequenceFeatures.sharpness

    @cached_property
    def levels(self) -> Convolutions | Reservoir:
        kind = Reservoir if "w_recurrent" in self.weights else Convolutions
        return kind(self.weights, self.device)

    @cached_property
    def contests(self) -> Contests | None:
        if "contests" not in self.weights:
            return None
        dilations, kinds = map(tuple, self.weights["contest_spans"].tolist())
        return Contests(self.weights["contests"], dilations, kinds)

    @cached_property
    def heads(self) -> tuple[Head, ...]:
        if self.contests is None:
            return (Head(range(self.levels.width), prior=1.0, ridge=0.01),)
        levels, contests = ranges_of(self.levels.width, self.contests.width)
        share = float(self.weights["contest_share"])
        parts = (contests[first::_CONTEST_HEADS] for first in range(_CONTEST_HEADS))
        return (
            Head(levels, prior=1 - share, ridge=0.01),
            *(Head(part, share / _CONTEST_HEADS, 0.02, crowding=0.6, quiet=0.3) for part in parts),
        )

    def __call__(self, x: Tensor, lengths: Tensor) -> Columns:
        scaled = self.scaled(x)
        if self.contests is None:
            return _none_plain(self.levels(scaled, lengths))
        columns = self.levels(scaled.asinh(), lengths), self.contests(scaled, lengths)
        return _none_plain(torch.cat(columns, 1))


def _none_plain(values: Tensor) -> Columns:
    return Columns(values, values[:, :0])
