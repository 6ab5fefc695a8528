"""A compact classifier's answers. Its penalty is fixed, so a device can update one factor."""

import dataclasses
from functools import cached_property

import torch
from torch import Tensor

from fastcl.analytic import gram
from fastcl.analytic.compact.features import CompactFeatures
from fastcl.analytic.model import Model
from fastcl.analytic.novelty import Novelty
from fastcl.analytic.readout import Readout

# Chosen on held-out training data, as bench/compact.py --validation scores it.
LIFT = 0.2  # as in `Head`
SHARPNESS, BY_SEPARATION, BY_FULLNESS = 0.72, 0.6, -0.85  # a factor, and two powers
REACH = 4.0  # in deviations, beyond the furthest class
IMAGINED = 1.0  # samples with a column's whole deviation, so that even one has a scatter
LEAST_SQUARE = 1e-12


@dataclasses.dataclass(frozen=True, eq=False)
class CompactModel(Model):
    """Its formulas are those of a single head, in the simplest form that serves."""

    features: CompactFeatures

    def means(self) -> Tensor:
        """[C, F], from the origin and in the scale of the features."""
        means = torch.cat([sums.means() for sums in self.sums], 1)
        return (means - self.features.origin) * self.features.scale

    @cached_property
    def factor(self) -> Tensor:
        """[F, F]: Cholesky's, of the scatter within classes plus the identity, in that scale."""
        scale = self.features.scale.double()
        scatter = torch.block_diag(*(gram.matrix(sums.scatter()) for sums in self.sums))
        return torch.linalg.cholesky(scatter * scale * scale[:, None] + torch.eye(len(scale)))

    @property
    def freedom(self) -> float:
        return float(self.sums[0].freedom()[1])

    def variances(self) -> Tensor:
        """[F]: within the classes, in that scale."""
        scatter = (self.factor.square().sum(1) - 1).clamp(min=0)
        return (scatter + IMAGINED * float(self.features.unit) ** 2) / (self.freedom + IMAGINED)

    def _readout(self) -> Readout:
        features, means = self.features, self.means()
        offsets, scale = means - means.mean(0), features.scale.double()
        weight = torch.cholesky_solve(offsets.T, self.factor).T
        squares = torch.linalg.vecdot(offsets, weight)

        # A score is the cosine with a class's mean after whitening, lifted as in `scorer_of`.
        usual = max(float(squares.mean()), LEAST_SQUARE)
        lengths = (squares + LIFT * usual).sqrt()
        gains = lengths.mean() / lengths / usual
        separation = usual * (self.freedom + float(features.unit) ** -2)
        fullness = 1 + features.width / (self.freedom + 1)  # Few samples overstate the separation.
        sharpness = SHARPNESS * separation**BY_SEPARATION * fullness**BY_FULLNESS

        centre, sums = features.origin + means.mean(0) / scale, self.sums[0]
        return Readout.linear(
            centre=centre,
            plain_centre=centre[len(centre) - features.blocks[-1] :],
            reach=(offsets.abs().amax(0) + REACH * features.unit) / scale,
            weight=sharpness * gains[:, None] * weight * scale,
            bias=sharpness * LIFT * (usual * gains - 1),
            priors=(sums.weights() / sums.sizes()).log(),
        )

    def _novelty(self, readout: Readout) -> Novelty:
        """The distance from the likeliest class's mean, in the deviations within all classes."""
        features, means = self.features, self.means()
        allowance = 1 + 1 / self.sums[0].sizes()[:, None]  # A small class's mean is itself a guess.
        gains = (self.variances() * allowance).rsqrt() * features.scale
        return Novelty.by_distance((means - means.mean(0)) / features.scale, gains)
