"""Brings faster data down to the model's rate. SciPy filters out what that rate cannot hold."""

import itertools
import math
from fractions import Fraction

import numpy as np
from scipy.signal import resample_poly

from fastcl.data.notes import Note
from fastcl.data.rates import Period, are_one_rate, rate_ratio
from fastcl.data.samples import DataError
from fastcl.data.tables.rows import Rows

_TOLERANCE = 0.005
_REACH = 10  # of SciPy's filter, in frames to either side
_MOST_ROWS = 10_000  # for one frame


def rows_per_frame(period: Period | None, wanted: Period | None) -> Fraction:
    """The simplest fraction that is near enough. Slower data lacks detail, and is refused."""
    if not (period and wanted) or are_one_rate(period, wanted):
        return Fraction(1)
    ratio = rate_ratio(period, wanted)
    if not 1 < ratio < _MOST_ROWS:
        ours, theirs = (f"{step:.4g} {unit}".strip() for step, unit in (period, wanted))
        raise DataError(
            f"has another sampling rate, with a row every {ours} where the model has one every "
            f"{theirs}; record at that rate, or pass its clock to --ignore"
        )
    near = (Fraction(round(frames * ratio), frames) for frames in itertools.count(1))
    return next(fraction for fraction in near if abs(fraction / ratio - 1) < _TOLERANCE)


def notes_on_rate(period: Period | None, wanted: Period | None, ratio: Fraction) -> list[Note]:
    if ratio != 1:
        return [Note(f"It was resampled, since its rate is {float(ratio):.2g} times the model's.")]
    if period and wanted and period[1] != wanted[1]:
        return [Note("Its rate was not checked, since its clock or the model's has no unit.")]
    return []


def resampled(recording: Rows, ratio: Fraction) -> Rows:
    """Each frame has the time and the place of the row that is nearest to it."""
    if ratio == 1:
        return recording
    count = len(recording.source)
    with_ones = np.column_stack([recording.values, np.ones(count)])
    filtered = resample_poly(with_ones, ratio.denominator, ratio.numerator)
    # The ones show the weight of each frame's rows. So a level stays exact, even at the ends.
    values = filtered[:, :-1] / filtered[:, -1:]
    halves = 2 * ratio.numerator * np.arange(len(values)) + ratio.denominator
    nearest = (halves // (2 * ratio.denominator)).clip(max=count - 1)
    return recording.take(nearest)._replace(values=values)


class Resampler:
    """Gives the frames of `resampled` for one recording that comes in parts."""

    def __init__(self, ratio: Fraction) -> None:
        self._ratio = ratio
        self._rows: Rows | None = None
        self._done = 0  # frames of those rows

    def push(self, rows: Rows, is_last: bool) -> Rows:
        if self._ratio == 1:
            return rows
        rows = self._rows + rows if self._rows else rows
        if not len(rows.source):
            return rows
        frames = resampled(rows, self._ratio)
        end = len(frames.source) if is_last else max(len(frames.source) - _REACH - 1, self._done)
        new = frames.take(slice(self._done, end))
        # Whole cycles of the ratio can go, once the filter no longer reaches them.
        cycles = max(math.floor((end - _REACH - 1) / self._ratio.denominator), 0)
        self._rows = None if is_last else rows.take(slice(cycles * self._ratio.numerator, None))
        self._done = 0 if is_last else end - cycles * self._ratio.denominator
        return new
