"""The mean and deviation of rows that arrive in batches, perhaps on several ranks."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fastcl._outliers import usual_range
from fastcl._ranks import Ranks

_Sums = tuple[int, Tensor, Tensor]  # a count, a mean, and the sum of squares about that mean
_MOST_ROWS = 2**16


def moments(batches: Iterable[Tensor], width: int, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """Each column's, in float64 on the CPU. Sums are kept about the mean, so any offset is safe."""
    zeros = torch.zeros(width, dtype=torch.float64, device="cpu")

    def own_sums() -> _Sums:
        rows = (batch.cpu().double() for batch in batches if len(batch))
        return _merged(((len(r), r.mean(0), len(r) * r.var(0, correction=0)) for r in rows), zeros)

    count, mean, squares = _merged(ranks.gather(ranks.together(own_sums)), zeros)
    return mean, (squares / max(count, 1)).sqrt()


def usual_range_over(batches: Iterable[Tensor], width: int, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """`usual_range` of the rows, or of evenly spaced ones where they are many."""

    def own_rows() -> Tensor:
        kept, stride, seen = [torch.zeros(0, width, dtype=torch.float64, device="cpu")], 1, 0
        for rows in batches:
            kept.append(rows[-seen % stride :: stride].clone())
            seen += len(rows)
            while seen > stride * _MOST_ROWS:
                kept, stride = [torch.cat(kept)[::2]], 2 * stride
        return torch.cat(kept)

    rows = torch.cat(ranks.gather(ranks.together(own_rows)))
    return usual_range(rows if len(rows) else rows.new_zeros(1, width))


def _merged(parts: Iterable[_Sums], zeros: Tensor) -> _Sums:
    total, centre, all_squares = 0, zeros, zeros
    for count, mean, squares in parts:
        if count:
            shift, share = mean - centre, count / (total + count)
            all_squares = all_squares + squares + shift.square() * total * share
            total, centre = total + count, centre + shift * share
    return total, centre, all_squares
