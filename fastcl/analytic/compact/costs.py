"""What each column of a whole classifier would cost to compute on a device."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastcl.analytic.compact.filters import cap_of
from fastcl.analytic.features import SequenceFeatures, VectorFeatures
from fastcl.analytic.features.shapes import Patterns

# As shares of the dearest kind, a filter. A wave takes fewer operations, but more flash.
_FILTER, _WAVE, _SMALL_WAVE = 1.0, 0.5, 0.1


class Costs(NamedTuple):
    """Columns share their sources, which are filters and waves. Each is paid for once."""

    first: int  # Earlier columns are no candidates. One contest costs as much as sixteen filters.
    sources: Tensor  # [candidates, 2]: the two that each needs, which may be the same
    prices: Tensor  # [sources]

    def of_columns(self, is_paid: Tensor) -> Tensor:
        first, second = self.sources.T
        prices = self.prices * ~is_paid
        return prices[first] + prices[second] * (first != second)

    def in_order(self, columns: Tensor) -> Tensor:
        """So that those of one source are adjacent, and a filter follows the one that caps it."""
        columns = columns.sort().values
        own, cap = self.sources[columns].T
        return columns[(2 * cap + (own != cap)).argsort(stable=True)]


def costs_of(features: SequenceFeatures | VectorFeatures) -> Costs:
    plain = len(features.heads[-1].columns)
    if isinstance(features, VectorFeatures):
        direction, logs, _ = (len(head.columns) for head in features.heads)
        first, parts = 0, [_waves(direction, _WAVE), _waves(logs, _SMALL_WAVE)]
    else:
        first = features.contests.width
        parts = [_filters(features.slopes), _filters(features.patterns)]
        parts += [_waves(part.width, _WAVE) for part in (features.outline, features.levels)]
    parts.append((torch.zeros(plain, 2, dtype=torch.int64), torch.zeros(1)))

    sources, earlier = [], 0
    for needed, prices in parts:
        sources.append(needed + earlier)
        earlier += len(prices)
    return Costs(first, torch.cat(sources), torch.cat([prices for _, prices in parts]))


def _filters(patterns: Patterns) -> tuple[Tensor, Tensor]:
    count = patterns.filters.shape[1]
    filters = torch.arange(patterns.width) % count
    return torch.stack([filters, cap_of(filters)], 1), torch.full((count,), _FILTER)


def _waves(width: int, price: float) -> tuple[Tensor, Tensor]:
    waves = torch.arange(width) % (width // 2)
    return torch.stack([waves, waves], 1), torch.full((width // 2,), price)
