"""Which columns are clocks, and their times. Only a clock gives order, rate and pauses.

A clock holds dates or times, has a clock's name as a whole word, or counts from 1970.
"""

import re
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from fastcl.data._labels import Array
from fastcl.data.samples import DataError
from fastcl.data.tables.cells import Column
from fastcl.data.tables.dates import holds_dates, seconds_of
from fastcl.data.tables.numbers import decimal_mark, numbers_in

_PLAIN_NAME = re.compile(r"(unix ?)?(time ?stamp|date ?time|time|date)( utc| [mu\u03bcn]?s)?")
_WORDS = re.compile(
    r"\b(time|timestamps?|datetime|unixtime|uptime|date|epoch|elapsed|clock|ticks?"
    r"|millis|micros|nanos|(milli|micro|nano)?seconds)\b|^(t|ts|secs?|ms)$|^t [mu\u03bcn]?s$"
)
_UNIT_IN_BRACKETS = re.compile(r"[(\[]([mu\u03bcn]?s|sec)[)\]]")
_SECONDS = {
    r"\b(s|secs?|seconds)\b": 1,
    r"\b(ms|msec|millis\w*)\b": 1e-3,
    r"\b([u\u03bc]s|micros\w*)\b": 1e-6,
    r"\b(ns|nanos\w*)\b": 1e-9,
}
_DAY = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")  # as in 20241231
_SINCE_1970 = 1e9, 3e9  # seconds, from 2001 to 2065


class Clock(NamedTuple):
    name: str
    times: Array  # since its first row
    unit: str  # "s", or "" if the file does not tell
    texts_at: Callable[[Array], list[str]]  # as the file has them
    origin: float  # the time of its first row
    is_absolute: bool = False  # whether that counts from 1970
    other: Array | None = None  # the times, if the day and the month were swapped

    def take(self, rows: Array) -> Self:
        return self._replace(
            times=self.times[rows],
            texts_at=lambda chosen: self.texts_at(rows[chosen]),
            other=None if self.other is None else self.other[rows],
        )


def is_clock(column: Column, delimiter: str) -> bool:
    """Numbers must also run forward, as a `reaction time` does not, unless the name is plain."""
    if holds_dates(column) or _PLAIN_NAME.fullmatch(_words_of(column.name)):
        return True
    if not column.is_numeric:
        return False
    if not (has_clock_name(column.name) or _counts_from_1970(column)):
        return False
    try:
        steps = np.diff(read_clock(column, delimiter, None).times)
    except DataError:
        return False
    return bool((steps > 0).sum() > 3 * (steps < 0).sum())


def has_clock_name(name: str) -> bool:
    return bool(_WORDS.search(_words_of(name)) or _UNIT_IN_BRACKETS.search(name.casefold()))


def read_clock(column: Column, delimiter: str, mark: str | None) -> Clock:
    if column.is_missing.any():
        raise column.fault(column.is_missing, "is not a time; fill it in, or --ignore the clock")
    if holds_dates(column) or not column.is_numeric or all(map(_DAY.fullmatch, column.sample)):
        (times, *others), origin = seconds_of(column)
        other = others[0] if others else None
        return Clock(column.name, times, "s", column.at, origin or 0, origin is not None, other)

    values = _numbers_in(column, delimiter, mark)
    if not (is_time := np.abs(values) < 1e30).all():
        raise column.fault(~is_time, "is not a time")
    usual = float(values[len(values) // 2])
    seconds = _unit_in(column.name) or _unit_since_1970(usual)
    scale = seconds or 1.0
    is_absolute = seconds is not None and seconds == _unit_since_1970(usual)
    times = (values - values[0]) * scale
    unit = "s" if seconds else ""
    return Clock(column.name, times, unit, column.at, float(values[0]) * scale, is_absolute)


def fineness(clock: Clock) -> tuple[bool, int]:
    """A clock that tells seconds beats one that does not, and a fine one beats a coarse one."""
    ticks = int(np.count_nonzero(np.diff(clock.times)))
    return bool(clock.unit) and ticks >= 10, ticks


def _numbers_in(column: Column, delimiter: str, mark: str | None) -> Array:
    if column.sample[0].isdecimal():
        try:
            return np.asarray(column.texts.cast(pa.int64()))  # Nanoseconds fit no float.
        except pa.ArrowInvalid:
            pass
    # Within a few rows, every time may look like thousands: 1,020 and then 1,040.
    if not column.ever_has(","):
        return numbers_in(column, ".")
    if delimiter != "," and not column.ever_has(".") and all("," in cell for cell in column.sample):
        return numbers_in(column, mark or ",")
    return numbers_in(column, decimal_mark([column], delimiter, mark))


def _words_of(name: str) -> str:
    """`loggingTime(txt)` has the words `logging time txt`."""
    apart = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W\d_]+", apart.casefold()))


def _unit_in(name: str) -> float | None:
    words = _words_of(name)
    return next((unit for pattern, unit in _SECONDS.items() if re.search(pattern, words)), None)


def _unit_since_1970(value: float) -> float | None:
    earliest, latest = _SINCE_1970
    return next((unit for unit in _SECONDS.values() if earliest < value * unit < latest), None)


def _counts_from_1970(column: Column) -> bool:
    cell = column.sample[len(column.sample) // 2]
    try:
        return _unit_since_1970(float(cell.replace(",", "."))) is not None
    except ValueError:
        return False
