"""From features to scores, and from scores to probabilities."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastcl.analytic.features import Columns, Features
from fastcl.analytic.heads import Scorer
from fastcl.analytic.sums import Sums

# All were chosen with bench/validation.py.
_TRUST = (1.5, 20), (2.0, 30_000)  # in the heads' merits: each part, and the samples for half of it
_BY_SIGNAL, BY_NOISE = 0.45, -0.69  # the powers of these in the softmax's sharpness
LEAST_BEST, SHORTFALL_NOISE = 0.1, 0.03
BY_SHORTNESS = -2.0


class Readout(NamedTuple):
    """All heads as one. These are constants alone, so that any writer can export them."""

    centre: Tensor  # [F]
    plain_centre: Tensor  # [P], in float64
    reach: Tensor  # [F]
    weight: Tensor  # [C, F]
    bias: Tensor  # [C]
    expected: Tensor  # [C]: the score that unseen samples get for their own class
    priors: Tensor  # [C]: log-odds, which are 0 unless a class was weighed down
    sharpness: Tensor
    variance: Tensor  # of unseen samples' scores within a class
    usual: Tensor  # the mean of `expected`
    by_best: Tensor  # Few samples hardly show the scale of the scores, so the best one sets it.
    shortest: Tensor  # the least value of the last column, if that is the log of the length

    @classmethod
    def of(cls, features: Features, scorers: Sequence[Scorer], sums: Sums) -> Self:
        """`sums` are those of the last head."""
        sizes = sums.sizes()
        count, samples = len(sizes), float(sizes.sum())
        shares = _shares(features, scorers, samples)
        centre, reach = (torch.empty(features.width, dtype=torch.float32) for _ in range(2))
        weight = torch.empty(count, features.width, dtype=torch.float32)
        for head, scorer, share in zip(features.heads, scorers, shares, strict=True):
            head.of(centre).copy_(scorer.centre)
            head.of(reach).copy_(scorer.reach)
            head.of(weight).copy_(scorer.weight).mul_(share)
        last = scorers[-1].centre
        plain_centre = last if features.heads[-1].any_size else last[:0]

        def mean(name: str) -> Tensor:
            values = (torch.as_tensor(getattr(s, name), dtype=torch.float64) for s in scorers)
            return torch.tensor(shares, dtype=torch.float64) @ torch.stack([*values])

        fewness, rule = count / samples, features.sharpness
        by_classes = math.log(1 + count) ** (rule.by_classes + rule.by_classes_if_few * fewness)
        sharpness = rule.base * mean("signal") ** _BY_SIGNAL * by_classes * rule.if_few**fewness
        constants = (
            mean("bias"),
            mean("expected"),
            (sums.weights() / sizes).log(),
            sharpness,
            mean("noise").square().clamp(1e-12, 1e12),
            mean("expected").mean(),
            torch.tensor(rule.by_best_if_few * fewness),
            _least_log_length(sums) - last[-1] if features.has_length else torch.tensor(-1e38),
        )
        return cls(centre, plain_centre, reach, weight, *(value.float() for value in constants))

    @classmethod
    def linear(cls, *, bias: Tensor, **constants: Tensor) -> Self:
        """One whose logits are its scores plus its priors."""
        one, zero, never = map(torch.tensor, (1.0, 0.0, -1e38))
        fixed = {"sharpness": one, "variance": one, "by_best": zero}
        return cls(bias=bias, expected=bias, usual=never, shortest=never, **fixed, **constants)

    def state(self) -> dict[str, Tensor]:
        rounded = {name: value.float() for name, value in self._asdict().items()}
        return rounded | {"plain_centre": self.plain_centre}

    def centred(self, columns: Columns) -> Tensor:
        """[B, F]. Once the centre is gone, the weights' precision is enough for the plain ones."""
        centred = columns.values - self.centre
        centred[:, centred.shape[1] - columns.plain.shape[1] :] = columns.plain - self.plain_centre
        return centred

    def scores(self, centred: Tensor) -> Tensor:
        """[B, C]. A column in the user's units may be wild, so none has a say beyond its reach."""
        return linear(centred.clamp(-self.reach, self.reach), self.weight, self.bias)

    def logits(self, scores: Tensor, centred: Tensor) -> Tensor:
        """[B, C], whose softmax is the probabilities.

        They are flatter for a sample that scores less than usual, and for a mere fragment.
        """
        best = scores.amax(1, keepdim=True)
        shortfall = (self.usual - best).relu_()
        variance = self.variance.addcmul(shortfall, shortfall, value=SHORTFALL_NOISE)
        shortness = (self.shortest - centred[:, -1:]).relu_()
        powers = (best.relu() + LEAST_BEST).log_().mul_(self.by_best)
        powers.add_(variance.log_(), alpha=BY_NOISE / 2).add_(shortness, alpha=BY_SHORTNESS)
        return self.priors.addcmul(scores - best, powers.exp_().mul_(self.sharpness))


def _least_log_length(sums: Sums) -> Tensor:
    """That of half the length at which the shortest class ends, two deviations below its mean."""
    deviations = (sums.squares()[:, -1] / sums.weights()).sqrt()
    return (sums.means()[:, -1] - 2 * deviations).min() - math.log(2)


def _shares(features: Features, scorers: Sequence[Scorer], samples: float) -> list[float]:
    """A head's share grows with its ratio of signal to noise, which few samples hardly show."""
    trust = sum(part * samples / (samples + half) for part, half in _TRUST)
    merits = [
        head.prior * (scorer.signal / scorer.noise) ** (2 * trust)
        for head, scorer in zip(features.heads, scorers, strict=True)
    ]
    return [merit / sum(merits) for merit in merits]
