"""How unlike its likeliest class a sample is, on a scale that more classes do not change.

There are two signs. A sample's *distance* from the class's mean, in that class's own deviations,
needs no other class. Its *shortfall*, from the score that the class's samples get, tells a class
that is unknown but near. Each is measured against what an unseen sample of the class would show.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastcl.analytic.features import Features, Head
from fastcl.analytic.readout import Readout
from fastcl.analytic.sums import Sums

# All were chosen with bench/novelty.py.
FARTHEST = 20.0  # in deviations, so that one wild column has a bounded say
# A shortfall is squared, so that the small ones of known samples hardly count. Its weight follows
# the scores' noise, which falls as classes come, since near classes then take some of each score.
_SHORTFALL_WEIGHT, _BY_NOISE, _USUAL_NOISE, _RANGE_OF_NOISE = 14.0, 1.5, 0.1, (0.03, 0.11)
_PLAIN_SHARE = 0.45  # of the distance, for the columns in the user's units
_ALLOWANCE = 3.0  # A class of n samples is allowed this shortfall over n.
_BORROWED_SAMPLES, _BORROWED_FOR_SIZE, _IMAGINED_SAMPLES = 10, 2, 0.3
_QUIET, _FLOAT32 = 0.3, 1e-6


class Novelty(NamedTuple):
    """These are constants alone, so that any writer can export them."""

    means: Tensor  # [C, F], less the readout's centre
    gains: Tensor  # [C, F]: one over each column's deviation within each class
    of_squares: Tensor  # [F]: the weights of the columns whose distances are squared
    of_fourths: Tensor  # [F]: those of the plain ones, where a single column may be the sign
    expected: Tensor  # [C]: the usual score
    allowed: Tensor  # [C]: the share of that score below which there is a shortfall
    of_shortfall: Tensor

    @classmethod
    def of(cls, features: Features, sums: Sequence[Sums], readout: Readout) -> Self:
        count = len(readout.bias)
        means, gains = torch.empty(2, count, features.width, dtype=torch.float32)
        of_squares, of_fourths = torch.zeros(2, features.width, dtype=torch.float32)
        for head, part in zip(features.heads, sums, strict=True):
            offsets = part.means() - (
                readout.plain_centre if head.any_size else head.of(readout.centre)
            )
            head.of(means).copy_(offsets)
            head.of(gains).copy_(_variances(features, head, part, offsets).rsqrt())
            head.of(of_fourths if head.any_size else of_squares).fill_(head.prior / part.width)

        # The fourth power of a normal variable has a mean of 3.
        plain = _PLAIN_SHARE if of_fourths.any() else 0
        of_fourths *= plain**2 / 3 / of_fourths.sum().clamp(min=1e-30)
        of_squares *= (1 - plain) / of_squares.sum()
        # Among very few classes, a low score means doubt between them more often than a new one.
        allowed = (1 - _ALLOWANCE / sums[0].sizes()) * (1 - 1 / count**2)
        expected = readout.expected.clamp(min=0.01)
        noise = (readout.variance.sqrt() / readout.usual.clamp(min=0.01)).clamp(*_RANGE_OF_NOISE)
        of_shortfall = _SHORTFALL_WEIGHT * (noise / _USUAL_NOISE) ** _BY_NOISE
        constants = means, gains, of_squares, of_fourths, expected, allowed, of_shortfall
        return cls(*(value.to(torch.float32, copy=True) for value in constants))

    @classmethod
    def by_distance(cls, means: Tensor, gains: Tensor) -> Self:
        """One that heeds no shortfall, and every column alike."""
        (count, width), none = means.shape, torch.tensor(0.0)
        shares = torch.full((width,), 1 / width), torch.zeros(width)
        return cls(means, gains, *shares, torch.ones(count), torch.zeros(count), none)

    def __call__(self, centred: Tensor, scores: Tensor, logits: Tensor) -> Tensor:
        """[B], from 0 to 1. A usual sample of a known class has about a half."""
        likeliest = logits.argmax(1)
        distances = (centred - self.means[likeliest]).mul_(self.gains[likeliest])
        squares = distances.clamp_(-FARTHEST, FARTHEST).square_()
        distance = squares @ self.of_squares + (squares.square() @ self.of_fourths).sqrt()

        share = scores.gather(1, likeliest[:, None])[:, 0] / self.expected[likeliest]
        shortfall = (self.allowed[likeliest] - share).clamp(0, 1)
        return torch.sigmoid((distance.log() + self.of_shortfall * shortfall.square()) / 2)


def _variances(features: Features, head: Head, sums: Sums, offsets: Tensor) -> Tensor:
    """[C, F]: the squared distances that unseen samples are expected to have from their means."""
    # A class that was weighed down has lost no samples.
    means, counts = sums.means(), sums.sizes()[:, None]
    squares, freedom = sums.squares() * (counts / sums.weights()[:, None]), counts - 1
    least = features.resolution(head, means).square()
    least += _FLOAT32**2 * (means.square() + offsets.square())

    if head.any_size:  # A glitch that came and went may have left nothing but rounding.
        least = least.maximum(sums.rounding / counts)

    def with_floor(variances: Tensor) -> Tensor:
        """Of columns of one size, the quiet ones are not blown up to that of the others."""
        return variances + (0 if head.any_size else _QUIET * variances.mean(-1, keepdim=True))

    # A small class borrows the shape of all classes' scatter, at a size that is mostly its own.
    imagined = _IMAGINED_SAMPLES**2 * sums.overall()[1]
    common = (squares.sum(0) + imagined) / (freedom.sum() + _IMAGINED_SAMPLES) + least.mean(0)
    sizes = (squares / with_floor(common)).sum(1, keepdim=True) / (
        common / with_floor(common)
    ).sum()
    sizes = (sizes + _BORROWED_FOR_SIZE) / (freedom + _BORROWED_FOR_SIZE)
    variances = (squares + _BORROWED_SAMPLES * sizes * common) / (freedom + _BORROWED_SAMPLES)
    # Only half of that size is granted, or the loosest class would take in all that is unknown.
    variances = variances / sizes.sqrt().clamp(min=0.5) + least

    # To divide by a variance that is itself a guess gives more, on average, than by the true one.
    lent = _BORROWED_SAMPLES / (freedom.sum() + _IMAGINED_SAMPLES)
    error = (
        2
        * (freedom * (1 + 2 * lent) + freedom.sum() * lent**2)
        / (freedom + _BORROWED_SAMPLES) ** 2
    )
    shares = variances / with_floor(variances)
    usual = (shares * (1 + error * shares.square())).mean(1, keepdim=True)
    return with_floor(variances) * usual * (1 + 1 / counts)
