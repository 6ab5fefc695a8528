"""Chooses the columns that serve best for their cost, from the sums alone.

It is forward selection for ridge regression on the classes. Each step takes the column that most
lowers the error, and removes from all others what that one explains, as a pivoted Cholesky does.
"""

from typing import Any

import torch
from torch import Tensor

from fastcl.analytic import gram
from fastcl.analytic.compact.costs import Costs, costs_of
from fastcl.analytic.compact.features import CompactSequences, CompactVectors
from fastcl.analytic.compact.model import CompactModel
from fastcl.analytic.features import Features, Head, SequenceFeatures, VectorFeatures
from fastcl.analytic.features.base import ranges_of
from fastcl.analytic.sums import Sums

MOST_COLUMNS = 1024
# Chosen on held-out training data, as bench/compact.py --validation scores it.
_PENALTY, _PENALTY_PER_SAMPLE = 24.0, 0.005  # in units of a column's variance
_THRIFT = 0.5  # A column that needs a new filter must gain this much more.
_QUIET = 0.3


def compacted(model: Any, count: int) -> CompactModel:
    whole: Any = getattr(model, "features", None)
    if type(whole) not in (SequenceFeatures, VectorFeatures):
        raise ValueError(
            "only an analytic classifier of sequences or vectors can be made compact, and only "
            "once. One that an earlier release began must be learned anew"
        )
    if len(model.labels) < 2:
        raise ValueError("columns are chosen by how they tell classes apart, so teach it two first")
    costs = costs_of(whole)
    if count > (most := min(len(costs.sources), MOST_COLUMNS)):
        raise ValueError(f"columns must be at most {most:,}, got {count:,}")
    pairs = zip(whole.heads, model.sums, strict=True)
    heads = [(head, sums) for head, sums in pairs if head.columns.start >= costs.first]
    penalty = _PENALTY + _PENALTY_PER_SAMPLE * sum(model.weights)
    scales = [1 / (_deviations(whole, head, sums) * penalty**0.5) for head, sums in heads]

    every = [sums for _, sums in heads]
    chosen = costs.in_order(_forward_selection(every, scales, costs, count))
    spans = ranges_of(*(sums.width for sums in every))
    blocks = [chosen[(chosen >= span.start) & (chosen < span.stop)] - span.start for span in spans]
    kept = [sums.of_columns(block) for sums, block in zip(every, blocks, strict=True) if len(block)]
    kind: Any = CompactVectors if isinstance(whole, VectorFeatures) else CompactSequences
    features = kind.of(
        whole,
        chosen + costs.first,
        blocks=tuple(map(len, blocks)),
        origin=torch.cat([sums.overall()[0] for sums in kept]).float(),
        scale=torch.cat(scales)[chosen].float(),
        unit=torch.tensor(penalty**-0.5, dtype=torch.float32),
    )
    return CompactModel(features, model.labels, tuple(kept))


def _deviations(features: Features, head: Head, sums: Sums) -> Tensor:
    """Of columns of one size, the quiet ones are not blown up to that of the others."""
    mean, variance = sums.overall()
    deviations = variance.sqrt() + features.resolution(head, mean)
    if head.any_size:
        return deviations + 1e-7 * mean.abs()  # A device has no more digits.
    return (deviations + _QUIET * deviations.mean()) / (1 + _QUIET)


def _forward_selection(sums: list[Sums], scales: list[Tensor], costs: Costs, count: int) -> Tensor:
    """Every class counts alike. Two heads' columns vary together only through the classes."""
    within = [gram.matrix(s.scatter()) * k * k[:, None] for s, k in zip(sums, scales, strict=True)]
    spans = ranges_of(*map(len, within))
    means = torch.cat([part.means() for part in sums], 1) * torch.cat(scales)
    between = (means - means.mean(0)).T * sums[0].weights().mean().sqrt()  # [F, C]

    unexplained = between.clone()
    variances = torch.cat([*map(torch.diagonal, within)]) + between.square().sum(1) + 1
    factor = between.new_zeros(count, len(between))
    is_paid, chosen = torch.zeros(len(costs.prices), dtype=torch.bool), list[int]()
    for step in range(count):
        gains = unexplained.square().sum(1) / variances
        merits = gains / (1 + _THRIFT * costs.of_columns(is_paid))
        merits[chosen] = -1
        best = int(merits.argmax())

        shared = between @ between[best] - factor[:step, best] @ factor[:step]
        span, block = next(pair for pair in zip(spans, within, strict=True) if best in pair[0])
        shared[span.start : span.stop] += block[best - span.start]
        root = variances[best].sqrt()
        factor[step] = shared / root
        unexplained -= factor[step, :, None] * (unexplained[best] / root)
        variances = (variances - factor[step].square()).clamp(min=1)
        is_paid[costs.sources[best]] = True
        chosen.append(best)
    return torch.tensor(chosen)
