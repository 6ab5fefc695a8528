"""Parts a table's rows into recordings, and fills in their short gaps.

Each rule looks only a few rows ahead, so that a stream can follow it as a file does. `settled`
says how far that is.
"""

from collections import Counter
from typing import NamedTuple, Self

import numpy as np

from fastcl.data._labels import Array
from fastcl.data._text import FILLED
from fastcl.data.notes import Note
from fastcl.data.tables import pace

LONGEST_GAP = 10  # rows

# What may happen to rows, in the words of its note.
BREAKS = "Empty lines, comments or headers end a recording {:,} times."
RESTARTS = "The clock restarts {:,} times, and each ends a recording."
PAUSES = "The clock pauses {:,} times, and each ends a recording."
OTHER_RATE = "{:,} rows were left out, since the sampling rate changes there."
GAPS = f"{{:,}} rows were left out, since a channel has no value for over {LONGEST_GAP} rows there."
EMPTY = "{:,} rows were left out, since they have no value at all."


class Rows(NamedTuple):
    values: Array  # [n, channels]
    times: Array  # NaN if there is no clock
    source: Array  # the index of each in its table, or in a stream the text of its time
    places: Array  # of each among the rows of its id, once those are in order
    is_first: Array  # whether a recording starts with it

    def take(self, which: Array | slice) -> Self:
        return type(self)(*(part[which] for part in self))

    def without(self, is_gone: Array) -> Self:
        """The row after those that go starts a recording."""
        if not is_gone.any():
            return self
        return self.parted(np.r_[False, is_gone[:-1]]).take(~is_gone)

    def parted(self, is_first: Array) -> Self:
        return self._replace(is_first=self.is_first | is_first)

    def steps(self) -> Array:
        return np.where(self.is_first, np.nan, np.diff(self.times, prepend=np.nan))

    def __add__(self, other: "Rows") -> Self:  # type: ignore[override]
        return type(self)(*map(np.concatenate, zip(self, other, strict=True)))


class Events:
    """The places of the rows to which something happened, for each kind of note."""

    def __init__(self) -> None:
        self._places: list[tuple[str, Array]] = []

    def add(self, text: str, rows: Rows, counts: Array) -> None:
        if counts.any():
            self._places.append((text, np.repeat(rows.places, counts)))

    def counts(self, first: float = 0, end: float = np.inf) -> Counter[str]:
        counts = Counter[str]()
        for text, places in self._places:
            counts[text] += int(((places >= first) & (places < end)).sum())
        return +counts

    def notes(self) -> list[Note]:
        return [Note(text, (count,)) for text, count in self.counts().items()]


def in_order(rows: Rows, usual: float, events: Events) -> Rows:
    """A late row goes to its place. Where the clock goes back further, a recording starts."""
    steps = rows.steps()
    if not (steps < 0).any():
        return rows
    restarts = steps < -pace.RESTART * usual
    events.add(RESTARTS, rows, restarts)
    return sorted_by_time(rows.parted(restarts))


def sorted_by_time(rows: Rows) -> Rows:
    """Within each recording."""
    order = np.lexsort((rows.times, rows.is_first.cumsum()))
    return rows.take(order)._replace(places=rows.places, is_first=rows.is_first)


def parted_by_clock(rows: Rows, usual: float, checks_rate: bool, events: Events) -> Rows:
    steps = rows.steps()
    is_pause = pace.pauses(steps, usual)
    events.add(PAUSES, rows, is_pause)
    rows = rows.parted(is_pause)
    if not checks_rate:
        return rows
    is_other = pace.at_another_rate(steps, usual, is_pause)
    events.add(OTHER_RATE, rows, is_other)
    return rows.without(is_other)


def without_gaps(rows: Rows, events: Events) -> Rows:
    """A short gap is interpolated, or takes the nearest value. A long one ends the recording."""
    if not np.isnan(rows.values).any():
        return rows
    is_padding = _is_padding(rows)
    events.add(EMPTY, rows, is_padding)
    rows = rows.without(is_padding)
    is_long = np.zeros(len(rows.source), bool)
    for is_known in ~np.isnan(rows.values.T):
        before, after = _neighbours(is_known, rows.is_first)
        is_long |= after - before - 1 > LONGEST_GAP
    events.add(GAPS, rows, is_long)
    rows = rows.without(is_long)

    values = np.column_stack([_filled(channel, rows.is_first) for channel in rows.values.T])
    is_unfilled = np.isnan(values).any(1)
    events.add(GAPS, rows, is_unfilled)
    events.add(FILLED, rows, np.isnan(rows.values).sum(1) * ~is_unfilled)
    return rows._replace(values=values).without(is_unfilled)


def settled(rows: Rows, raw_steps: Array, usual: float) -> int:
    """How many of these rows, which are in order, no later row can change."""
    count, steps = len(rows.source), rows.steps()
    recent = raw_steps[-64:]
    is_disordered = ((recent < 0) & (recent >= -pace.RESTART * usual)).any()
    has_hole = (steps[-3:] > pace.OTHER_RATE * usual).any()
    if is_disordered or has_hole:  # A late row may still come.
        is_recent = rows.times >= rows.times[-1] - pace.RESTART * usual
        count -= _trailing(is_recent & ~rows.is_first)

    leader = count - 1 - _trailing(steps[:count] < usual / pace.OTHER_RATE)
    if leader >= 0 and pace.pauses(steps[:count], usual)[leader]:  # Its bunch may still grow.
        count = leader
    # A gap's end may lie in another channel's gap.
    return count - min(_trailing(np.isnan(rows.values[:count]).sum(1) > 0), 2 * LONGEST_GAP + 2)


def _trailing(flags: Array) -> int:
    return int(pace.run_lengths(flags)[-1]) if len(flags) else 0


def _is_padding(rows: Rows) -> Array:
    """The rows with no value at either end of a recording."""
    before, after = _neighbours(np.isfinite(rows.values).sum(1) > 0, rows.is_first)
    first, last = _ends(rows.is_first)
    return (before < first) | (after > last)


def _filled(channel: Array, is_first: Array) -> Array:
    """NaN stays only in a recording that has no value at all."""
    before, after = _neighbours(~np.isnan(channel), is_first)
    first, last = _ends(is_first)
    before = np.where(before < first, after, before).clip(max=last)
    after = np.where(after > last, before, after)
    share = (np.arange(len(channel)) - before) / np.maximum(after - before, 1) * (after > before)
    return channel[before] * (1 - share) + channel[after] * share


def _ends(is_first: Array) -> tuple[Array, Array]:
    """The first and the last row of each row's recording."""
    firsts = np.flatnonzero(is_first)
    recording = is_first.cumsum() - 1
    return firsts[recording], np.r_[firsts[1:], len(is_first)][recording] - 1


def _neighbours(is_known: Array, is_first: Array) -> tuple[Array, Array]:
    """The nearest known row at or before each, and at or after it; or else one past the end."""
    index = np.arange(len(is_known))
    first, last = _ends(is_first)
    before = np.maximum.accumulate(np.where(is_known, index, first - 1))
    after = np.minimum.accumulate(np.where(is_known, index, last + 1)[::-1])[::-1]
    return before, after
