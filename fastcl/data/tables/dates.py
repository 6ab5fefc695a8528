"""Reads dates, times of day and durations as seconds."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from fastcl.data._labels import Array
from fastcl.data.tables.cells import Column

_DAY = re.compile(r"\b\d{1,4}([-/. ])(?:\d\d?|[a-z]{3,9})\1\d{1,4}(?![\d:])", re.IGNORECASE)
_TIME = re.compile(r"\d:\d\d")
_DURATION = re.compile(r"(?:\d+ days?,? )?\d+:\d\d(?::\d\d)?(?:\.\d+)?")
_ODD_FRACTION = r"(:\d\d),(\d)|(:\d\d:\d\d):(\d)"  # as in 10:00:01,5 and 10:00:01:500
_SECONDS_A_DAY = 86_400


def holds_dates(column: Column) -> bool:
    """Or times of day, or durations."""
    dates = [cell for cell in column.sample if _DAY.search(cell) or _TIME.search(cell)]
    return 2 * len(dates) > len(column.sample)


def seconds_of(column: Column) -> tuple[list[Array], float | None]:
    """Each way to read it as seconds from its first row, and that row's seconds since 1970.

    Dates may start with the day or the month. The reading with the smaller leaps comes first.
    """
    example = column.sample[len(column.sample) // 2] if column.sample else ""
    texts = column.texts.to_pandas()
    if re.search(_ODD_FRACTION, example):
        texts = texts.str.replace(_ODD_FRACTION, r"\1\3.\2\4", regex=True)
        example = re.sub(_ODD_FRACTION, r"\1\3.\2\4", example)

    is_unread = np.ones(len(texts), bool)
    with warnings.catch_warnings(action="ignore"):  # Pandas advises on the order of the days.
        for readings in _attempts(texts, example):
            whole = [times for times in readings if not np.isnan(times).any()]
            if whole:
                break
            is_unread = min([is_unread, *map(np.isnan, readings)], key=np.count_nonzero)
        else:
            raise column.fault(is_unread, "is not a time")

    second = np.timedelta64(1, "s")
    whole.sort(key=lambda times: np.abs(np.diff(times) / second).max(initial=0))
    seconds = [(times - times[0]) / second for times in whole]
    if _DAY.search(example):
        return seconds, whole[0][0] / second
    return [_across_midnight(seconds[0])], None


def _attempts(texts: Any, example: str) -> Iterator[list[Array]]:
    """The quick and strict ones first. Each gives times since 1970, or NaT."""
    try:
        if _DURATION.fullmatch(example):
            yield [_durations(texts)]
            return
        if not pd.isna(pd.to_datetime(example, "coerce", format="ISO8601")):
            yield [_dates(texts, "ISO8601", False)]
        forms = {guess_datetime_format(example, dayfirst) for dayfirst in (False, True)}
        yield [_dates(texts, form, False) for form in sorted(filter(None, forms))]
        yield [_dates(texts, "mixed", is_day_first) for is_day_first in (False, True)]
    except (ValueError, OverflowError, re.error):
        return


def _durations(texts: Any) -> Array:
    texts = texts.str.replace(r"^(\d+:\d+\.)", r"0:\1", regex=True)  # minutes and seconds
    texts = texts.str.replace(r"^(\d+:\d+)$", r"\1:00", regex=True)  # hours and minutes
    return pd.to_timedelta(texts, errors="coerce").to_numpy("m8[us]")


def _dates(texts: Any, form: str, is_day_first: bool) -> Array:
    dates = pd.to_datetime(texts, "coerce", is_day_first, utc=True, format=form)
    return dates.dt.tz_localize(None).to_numpy("M8[us]") - np.datetime64(0, "us")


def _across_midnight(seconds: Array) -> Array:
    """A time of day that falls by over twelve hours is on the next day."""
    steps = np.diff(seconds, prepend=0)
    is_next_day = (steps > -_SECONDS_A_DAY) & (steps < -_SECONDS_A_DAY / 2)
    return seconds + _SECONDS_A_DAY * is_next_day.cumsum()
