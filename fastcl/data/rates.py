"""Compares sampling rates."""

import math

Period = tuple[float, str]  # the time from one frame to the next, and its unit if that is known
SAME_RATE = 1.15


def rate_ratio(period: Period | None, wanted: Period | None) -> float:
    """The first rate over the second, or 1 if their clocks cannot be compared."""
    if not (period and wanted and period[1] == wanted[1]):
        return 1
    ratio = wanted[0] / period[0]
    # Two clocks with no unit may tell the same rate, in seconds and in milliseconds.
    in_other_units = ratio / 1000 ** round(math.log(ratio, 1000))
    return in_other_units if not period[1] and _is_one(in_other_units) else ratio


def are_one_rate(*periods: Period | None) -> bool:
    return _is_one(rate_ratio(*periods))


def _is_one(ratio: float) -> bool:
    return 1 / SAME_RATE < ratio < SAME_RATE
