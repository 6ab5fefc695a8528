"""The analytic classifier's features. Convolutions, unless a stored state has a reservoir."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from fastcl._outliers import without_glitches
from fastcl._ranks import Ranks
from fastcl.nn import _convolutions, _random_filters, _reservoir
from fastcl.nn._moments import moments, usual_range_over
from fastcl.ops._lengths import real_steps

Features = _convolutions.ConvolutionFeatures | _reservoir.RandomFeatures


def has_reservoir(weights: Mapping[str, Tensor]) -> bool:
    return "w_recurrent" in weights


def features_of(weights: Mapping[str, Tensor], device: torch.device | str = "cpu") -> Features:
    kind = (
        _reservoir.RandomFeatures if has_reservoir(weights) else _convolutions.ConvolutionFeatures
    )
    return kind(weights, torch.device(device))


def calibrated(
    weights: Mapping[str, Tensor],
    read: Callable[[], Iterable[tuple[Tensor, Tensor]]],
    ranks: Ranks,
) -> dict[str, Tensor]:
    """`weights`, set to suit the first task. Each call of `read` gives its `(x, lengths)` anew."""

    def frames() -> Iterator[Tensor]:
        for x, lengths in read():
            yield x[real_steps(lengths, x.shape[1])[..., 0]].cpu().double()

    width = len(weights["input_centre"])
    # About the median, float32 keeps the digits of quiet signals among loud ones.
    centre, reach = usual_range_over(frames(), width, ranks)
    _, spread = moments((without_glitches(own, centre, reach) for own in frames()), width, ranks)
    # A channel that is constant, to within rounding, may come alive in a later task.
    spread = torch.where(spread > 1e-12 * centre.abs(), spread, 1)
    calibrate = _reservoir.calibrated if has_reservoir(weights) else _random_filters.calibrated
    return calibrate({**weights, "input_centre": centre, "input_spread": spread}, read(), ranks)
