"""Tells a glitch, such as a logger's -999999, from the tails of a feature."""

import torch
from torch import Tensor

_REACH = 100  # in units of the distance within which nine values in ten lie


def usual_range(frames: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's median, and how far from it a real value can be. `frames` is [F, D].

    Values at the median do not count, so the rare events of a quiet feature are no glitches. A
    column that never moves has no limit.
    """
    centre = frames.median(0).values
    distances = (frames - centre).abs().sort(0).values
    moving = (distances > 0).sum(0)
    typical = distances.gather(0, (len(frames) - 1 - torch.ceil((moving - 1) / 10).long())[None])[0]
    return centre, torch.where(typical > 0, _REACH * typical, torch.inf)


def without_glitches(frames: Tensor, centre: Tensor, reach: Tensor) -> Tensor:
    return frames.where((frames - centre).abs() <= reach, centre)
