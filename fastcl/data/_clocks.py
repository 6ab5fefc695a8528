"""Clocks: which columns they are, how they order the rows, and where a recording ends.

A clock holds dates or times, is named as one, or counts up with the rows.
"""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from fastcl.data._cells import Block, Cells, decimal_mark
from fastcl.data._labels import Array
from fastcl.data.samples import DataError

PAUSE = 10  # usual steps
_DATE = re.compile(r"\b\d{1,4}([-/.])(?:\d\d?|[a-z]{3})\1\d{1,4}(?!\d)|\d:\d\d", re.IGNORECASE)
_DURATION = re.compile(r"(?:\d+ days?,? )?\d+:\d\d(?::\d\d)?(?:\.\d+)?")
_WHOLE = re.compile(r"(?:[1-8]?\d{1,18}\0)*+")
_SURE_NAME = re.compile(r"time.?stamp|date.?time|unix.?time|^(time|date|epoch)( ?[(\[].*)?$")
_LIKELY_NAME = re.compile(r"time|date|epoch|elapsed|clock|millis|micros|nanos|sec|tick|^ts?$")
_UNITS = {
    "s|secs?|seconds": 1,
    "ms|millis.*": 1e-3,
    "[u\u03bc]s|micros.*": 1e-6,
    "ns|nanos.*": 1e-9,
}


class Clock(NamedTuple):
    column: int
    times: Array  # since its first row
    unit: str  # "s", or "" if the file does not tell
    other: Array | None = None  # if its dates could also start with the day


def find_clock(cells: Cells, column: int, delimiter: str, follows: Array) -> Clock | None:
    """`follows` has the pairs of rows [2, n] of which the second is next in the first's sequence.

    A clock that cannot be read has no times.
    """
    name = cells.header[column].casefold()
    is_sure = holds_dates(cells, column) or bool(_SURE_NAME.search(name))
    if not (is_sure or cells.is_numeric(column)):
        return None
    try:
        clock = read_clock(cells, column, delimiter)
    except DataError:
        return Clock(column, np.empty(0), "") if is_sure else None
    steps = np.subtract(*clock.times[follows[::-1]])
    rises, falls = (steps > 0).sum(), (steps < 0).sum()
    if is_sure or 10 * falls > rises:
        return clock if is_sure else None
    if rises and _LIKELY_NAME.search(name):
        return clock
    if rises < 10:
        return None
    # Whatever its name, it counts: its rises are about as large, for the rows that they take.
    moves = np.flatnonzero(steps > 0)
    pace = _spans(steps[moves[1:]], 4) / _spans(np.diff(moves), 4)
    return clock if clock.unit or _is_steady(pace) else None


def holds_dates(cells: Cells, column: int) -> bool:
    sample = cells.sample(column)
    return 2 * sum(bool(_DATE.search(cell)) for cell in sample) > len(sample)


def read_clock(cells: Cells, column: int, delimiter: str) -> Clock:
    blocks = cells.columns[column]
    for block in blocks:
        if "" in (texts := block.cells()):
            raise DataError(f"line {block.lines[texts.index('')]}: has no time")
    if holds_dates(cells, column) or not cells.is_numeric(column):
        first, *others = dates_in(blocks)
        return Clock(column, first, "s", *others[:1])
    if all(_WHOLE.fullmatch(block.text + "\0") for block in blocks):  # Nanoseconds fit no float.
        times = np.fromiter(map(int, cells.texts(column)), np.int64, len(cells))
    else:  # A clock's 1,000 has no thousands, unless it is counted in them.
        has_comma = any("," in block.text for block in blocks)
        mark = decimal_mark(blocks, delimiter, None) if has_comma else "."
        times = cells.numbers([column], mark)[:, 0]
    if not np.abs(times).max() < 1e30:
        raise DataError(f"line {cells.lines[(~(np.abs(times) < 1e30)).argmax()]}: has no time")
    unit = _seconds_in(cells.header[column], float(times[0]))
    return Clock(column, (times - times[0]) * (unit or 1.0), "s" if unit else "")


def _seconds_in(name: str, first: float) -> float | None:
    """Its unit, from its name, or from its size if it counts from 1970."""
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    is_named = bool(_LIKELY_NAME.search(name.casefold()))
    for pattern, seconds in _UNITS.items():
        if is_named and any(re.fullmatch(pattern, word) for word in words):
            return seconds
    return next((unit for unit in _UNITS.values() if 1e9 < first * unit < 3e9), None)


def dates_in(blocks: list[Block]) -> list[Array]:
    """Each way to read them as seconds, the one that spans the least time first."""

    parts = [blocks[start : start + 100] for start in range(0, len(blocks), 100)]

    def texts(part: list[Block]) -> "pd.Series[str]":
        text = "\0".join(block.text for block in part)
        text = re.sub(r"(?<=:\d\d)(?:,|(?<=:\d\d:\d\d):)(?=\d)", ".", text)
        return pd.Series(text.split("\0"), dtype=object)

    def parsed(part: list[Block], form: str | None, is_day_first: bool) -> Array:
        if form == "duration":
            whole = texts(part).str.replace(r"^(?=\d+:\d+\.)", "0:", regex=True)
            whole = whole.str.replace(r"^(\d+:\d+)$", r"\1:00", regex=True)
            return pd.to_timedelta(whole, errors="coerce").to_numpy("m8[us]")
        dates = pd.to_datetime(texts(part), "coerce", is_day_first, utc=True, format=form)
        return dates.dt.tz_localize(None).to_numpy("M8[us]") - np.datetime64(0, "us")

    first = texts(blocks[:1])[0]
    with warnings.catch_warnings(action="ignore"):  # Pandas advises on the order of the days.
        try:
            guessed = [(guess_datetime_format(first, day), day) for day in (False, True)]
            attempts = [[("ISO8601", False)], guessed, [("mixed", False), ("mixed", True)]]
            for forms in [[("duration", False)]] if _DURATION.fullmatch(first) else attempts:
                readings = [
                    np.concatenate([parsed(part, *form) for part in parts])
                    for form in forms
                    if form[0]
                ]
                if whole := [
                    (t - t[0]) / np.timedelta64(1, "s") for t in readings if not np.isnat(t).any()
                ]:
                    return sorted(whole, key=np.ptp)
            index = int(np.isnat(readings[0]).argmax())
        except (ValueError, OverflowError, re.error):
            index = 0
    block, index = blocks[index // len(blocks[0].lines)], index % len(blocks[0].lines)
    raise block.fault(index, "is not a time")


def usual_step(steps: Array, rows: int) -> float:
    """A logger may stamp several rows at once, so this also looks across so many `rows`."""
    if not len(rises := steps[steps > 0]):
        return np.inf
    return float(max(np.median(rises), np.median(_spans(steps.clip(0), rows))))


def ends(steps: Array, usual: float) -> Array:
    """Whether the clock restarts or pauses at each step."""
    return (steps < 0) | (steps > PAUSE * usual)


def period_of(steps: Array, usual: float) -> float | None:
    """The time from row to row, if the clock is steady enough to have one."""
    steps = steps[~ends(steps, usual)]
    rises = int(np.count_nonzero(steps))
    if rises < 10 or not _is_steady(_spans(steps, 8 * len(steps) // rises)):
        return None
    return float(steps.mean())


def in_order(clock: Clock, rows: Array, usual: float, is_shuffled: bool, lines: Array) -> Array:
    """The file's order stays, unless sorting gives a steadier clock.

    So a late row goes to its place, while a clock that wraps or restarts is left as it is.
    """
    times = clock.times[rows]
    order = times.argsort(kind="stable")
    if clock.other is not None and (clock.other[rows].argsort(kind="stable") != order).any():
        raise DataError("its dates could start with the day or the month; write them as 2024-12-31")
    before, after = np.diff(times), np.diff(times[order])
    if not (before < 0).any():
        return rows
    if not is_shuffled:
        steady = [(np.abs(steps / usual - 1) < 0.25).sum() for steps in (before, after)]
        return rows[order] if steady[1] > steady[0] else rows
    if (ties := np.flatnonzero(after == 0)).size:
        first, second = lines[rows[order[ties[0] : ties[0] + 2]]]
        raise DataError(
            f"line {second}: repeats the time of line {first}, and the rows are not in order; "
            "give each recording its own id"
        )
    return rows[order]


def _spans(steps: Array, count: int) -> Array:
    """The mean of each `count` steps in a row."""
    count, totals = min(max(count, 1), len(steps)), np.r_[0, steps.cumsum()]
    return (totals[count:] - totals[: len(totals) - count]) / max(count, 1)


def _is_steady(values: Array) -> bool:
    middle = np.median(values)
    return bool(np.mean(np.abs(values - middle) < 0.2 * middle) > 0.75)
