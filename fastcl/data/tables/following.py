"""Follows a live table, and gives each frame as soon as no later row can change it."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from fractions import Fraction
from itertools import pairwise

import numpy as np

from fastcl.data.notes import Note
from fastcl.data.rates import Period, are_one_rate
from fastcl.data.recordings import TableOptions
from fastcl.data.tables import pace
from fastcl.data.tables.live import LiveTable
from fastcl.data.tables.resampling import Resampler, notes_on_rate, rows_per_frame
from fastcl.data.tables.rows import (
    BREAKS,
    Events,
    Rows,
    in_order,
    parted_by_clock,
    settled,
    without_gaps,
)
from fastcl.data.tables.table import Table
from fastcl.data.tables.timed import expected_step

_CONTEXT = 2048  # rows that were given already, and still bear on the next ones
_MOST_HELD = 100_000  # rows, while the rate is unknown
_MOST_IDS = 100  # that are followed at once


class Follower:
    """Takes the rows of one id. Its rules run anew on the latest ones, as they would on a file."""

    def __init__(self, options: TableOptions, unit: str, note: Callable[[Note], None]) -> None:
        self._options, self._unit, self._note = options, unit, note
        self._window = options.window or 1
        self._expected = expected_step(options.period, unit)
        self._rows: Rows | None = None
        self._seen = self._given = 0  # rows
        self._pace: pace.Pace | None = None  # once it has been checked against the model's
        self._ratio = Fraction(1)
        self._resampler = Resampler(self._ratio)
        self.events = Counter[str]()

    def rows_for(self, frames: int) -> int:
        """The fewest further rows that could give so many frames."""
        return max(int(frames * self._ratio) - (self._seen - self._given), 1)

    def push(self, table: Table) -> Iterator[Rows]:
        """Each part lies within one recording."""
        count = len(table)
        times = table.clock.times if table.clock else np.full(count, np.nan)
        texts = table.clock.texts_at(np.arange(count)) if table.clock else count * [None]
        places = self._seen + np.arange(count)
        is_first = table.breaks | (places == 0)
        rows = Rows(table.values, times, np.array(texts, object), places, is_first)
        self.events[BREAKS] += int((is_first & (places > 0)).sum())
        self._rows = self._rows + rows if self._rows else rows
        self._seen += count
        return self._advance(is_last=False)

    def finish(self) -> Iterator[Rows]:
        return self._advance(is_last=True)

    def _advance(self, is_last: bool) -> Iterator[Rows]:
        rows = self._rows
        if rows is None or (found := self._pace_of(rows, is_last)) is None:
            return
        events = Events()
        ordered = in_order(rows, min(self._expected or np.inf, found.step), events)
        count = len(rows.places) if is_last else settled(ordered, rows.steps(), found.step)
        end = max(int(rows.places[0]) + count, self._given)
        checks_rate = found.is_steady or self._expected is not None
        frames = without_gaps(parted_by_clock(ordered, found.step, checks_rate, events), events)
        new = frames.take((frames.places >= self._given) & (frames.places < end))
        self.events += events.counts(self._given, end)

        self._given = end
        kept = rows.take(rows.places >= end - _CONTEXT)
        self._rows = kept.parted(kept.places == kept.places[0])
        yield from self._resampled(new, is_last)

    def _pace_of(self, rows: Rows, is_last: bool) -> pace.Pace | None:
        """None while the rows cannot yet tell whether they are at the model's rate."""
        if self._pace:
            return self._pace
        steps = in_order(rows, self._expected or np.inf, Events()).steps()
        opening = pace.opening(steps, self._window, self._expected) if self._expected else None
        found = pace.pace_of(steps if opening is None else opening, self._window, self._expected)
        period, wanted = found and (found.step, self._unit), self._options.period
        if not self._expected or np.isnan(rows.times[0]):  # There is nothing to check against.
            self._note_rate(period)
            return found or pace.Pace(pace.usual_step(steps, self._window), False)

        is_borne_out = found is not None and are_one_rate(period, wanted)
        if not (is_borne_out or opening is not None or is_last or self._seen >= _MOST_HELD):
            return None
        self._pace = found or pace.Pace(self._expected, True)
        self._ratio = rows_per_frame(period, wanted)
        self._resampler = Resampler(self._ratio)
        self._note_rate(period)
        return self._pace

    def _note_rate(self, period: Period | None) -> None:
        for note in notes_on_rate(period, self._options.period, self._ratio):
            self._note(note)

    def _resampled(self, rows: Rows, is_last: bool) -> Iterator[Rows]:
        firsts = np.flatnonzero(rows.is_first).tolist()
        parts = [*pairwise([0, *firsts, len(rows.places)])]
        for number, (first, end) in enumerate(parts, 1):
            ends_recording = is_last or number < len(parts)
            frames = self._resampler.push(rows.take(slice(first, end)), ends_recording)
            if len(frames.places):
                yield frames


def follow(
    table: LiveTable,
    options: TableOptions,
    missing: Callable[[str | None], int],
    note: Callable[[Note], None],
) -> Iterator[tuple[str | None, Rows | None]]:
    """Frames with their id, and None once that id is no longer followed.

    `missing` says how many frames an id's next answer needs, so that no row is awaited in vain.
    Each kind of event gets a note when it first happens, and its total at the end.
    """
    followers: dict[str | None, Follower] = {}
    totals, told = Counter[str](), Counter[str]()

    once = functools.cache(note)

    def tell(follower: Follower) -> None:
        totals.update(follower.events)
        follower.events.clear()
        for text in (+totals).keys() - told.keys():
            told[text] = totals[text]
            note(Note(text, (totals[text],)))

    def finish(name: str | None) -> Iterator[tuple[str | None, Rows | None]]:
        follower = followers.pop(name)
        yield from ((name, frames) for frames in follower.finish())
        yield name, None
        tell(follower)

    wanted = options.window or 1
    while part := table.read(wanted):
        by_id = _by_id(part)
        for name, rows in by_id.items():
            unit = part.clock.unit if part.clock else ""
            follower = followers.pop(name) if name in followers else Follower(options, unit, once)
            followers[name] = follower  # The last one is the latest.
            yield from ((name, frames) for frames in follower.push(rows))
            tell(follower)
        wanted = min(followers[name].rows_for(missing(name)) for name in by_id)
        while len(followers) > _MOST_IDS:
            yield from finish(next(iter(followers)))
    for name in [*followers]:
        yield from finish(name)
    for text, count in totals.items():
        if count > told[text]:
            note(Note(f"In all: {text}", (count,)))
    for each in table.notes_at_end():
        note(each)


def _by_id(table: Table) -> dict[str | None, Table]:
    if table.ids is None:
        return {None: table}
    codes, names = table.ids
    return {
        names[code]: table.take(np.flatnonzero(codes == code))
        for code in dict.fromkeys(codes.tolist())
    }
