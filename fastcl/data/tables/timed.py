"""Puts a whole table's rows in order, and finds its recordings and its rate."""

import numpy as np

from fastcl.data._labels import Array
from fastcl.data.rates import Period, are_one_rate
from fastcl.data.recordings import TableOptions
from fastcl.data.samples import DataError
from fastcl.data.tables import pace
from fastcl.data.tables.rows import BREAKS, Events, Rows, in_order, parted_by_clock, sorted_by_time
from fastcl.data.tables.table import Table


class Timed:
    """A table's rows in order, parted where its ids, its empty lines or its clock say so."""

    def __init__(self, table: Table, options: TableOptions) -> None:
        self.table, self.events = table, Events()
        self.period: Period | None = None  # None if the clock is too short to tell
        self.is_steady = False
        self._steps = np.empty(0)
        self.is_row_by_row = options.rows_are_samples and not options.window and table.ids is None
        self.rows = rows = _by_id(table)
        if self.is_row_by_row:
            return
        is_held_by_id = table.ids is not None and not options.window
        if table.clock and _is_shuffled(rows):
            rows = _unshuffled(rows, table)
        elif not is_held_by_id:
            breaks = table.breaks[rows.source] & ~rows.is_first
            self.events.add(BREAKS, rows, breaks)
            rows = rows.parted(breaks)
        if table.groups:
            rows = rows.parted(np.diff(table.groups.codes[rows.source], prepend=-1) != 0)
        self.rows = self._by_clock(rows, options, is_held_by_id) if table.clock else rows

    def period_beside(self, wanted: Period | None, window: int | None) -> Period | None:
        """That of its opening, as a stream would measure it, unless the whole contradicts that."""
        if not (self.period and wanted and window) or are_one_rate(self.period, wanted):
            return self.period
        first = pace.opening(self._steps, window, wanted[0])
        found = None if first is None else pace.pace_of(first, window)
        period = found and (found.step, self.period[1])
        return period if period and are_one_rate(period, self.period) else self.period

    def _by_clock(self, rows: Rows, options: TableOptions, is_held_by_id: bool) -> Rows:
        assert self.table.clock
        unit, steps = self.table.clock.unit, rows.steps()
        expected = expected_step(options.period, unit)
        if (steps < 0).any():
            shortest = min(expected or np.inf, pace.usual_step(np.abs(steps), options.window))
            if not options.window and _sorting_fills_holes(rows, shortest):
                rows = sorted_by_time(rows)
            rows = in_order(rows, shortest, self.events)
            steps = rows.steps()
        _check_day_and_month(rows, self.table)

        self._steps = steps
        found = pace.pace_of(steps, options.window, expected)
        if found:
            self.period, self.is_steady = (found.step, unit), found.is_steady
        if is_held_by_id:
            return rows
        usual = found.step if found else expected or pace.usual_step(steps, options.window)
        checks_rate = bool(options.window and (self.is_steady or expected))
        return parted_by_clock(rows, usual, checks_rate, self.events)


def expected_step(period: Period | None, unit: str) -> float | None:
    return period[0] if period and period[1] == unit else None


def _by_id(table: Table) -> Rows:
    """With no values yet, since the channels may still change."""
    ids = table.ids.codes if table.ids else np.zeros(len(table), np.int32)
    index = ids.argsort(kind="stable")
    is_first = np.diff(ids[index], prepend=-1) != 0
    comes_back = ~is_first & (np.diff(index, prepend=0) > 1)
    if table.ids and table.clock is None and comes_back.any():
        row = index[comes_back][:1]
        raise DataError(
            f"line {table.lines[row[0]]}: the id {table.ids.at(row)[0]!r} comes back, and no "
            "column gives the order of its rows; name one with --time"
        )
    times = table.clock.times[index] if table.clock else np.full(len(index), np.nan)
    return Rows(np.empty((len(index), 0)), times, index, pace.run_lengths(~is_first), is_first)


def _is_shuffled(rows: Rows) -> bool:
    steps = rows.steps()
    return bool(4 * (steps < 0).sum() > (steps > 0).sum())


def _unshuffled(rows: Rows, table: Table) -> Rows:
    rows = sorted_by_time(rows)
    if (ties := np.flatnonzero(rows.steps() == 0)).size:
        first, second = table.lines[rows.source[[ties[0] - 1, ties[0]]]]
        raise DataError(
            f"line {second}: repeats the time of line {first}, and the rows are not in order; "
            "name the column that tells its recordings apart with --id"
        )
    return rows


def _sorting_fills_holes(rows: Rows, usual: float) -> bool:
    """A whole sample may have rows far from their places. Two recordings would crowd each other."""

    def odd_steps(steps: Array) -> int:
        is_crowded = (steps >= 0) & (steps < usual / pace.OTHER_RATE)
        return int((is_crowded | (steps > pace.PAUSE * usual)).sum())

    return odd_steps(sorted_by_time(rows).steps()) <= odd_steps(rows.steps())


def _check_day_and_month(rows: Rows, table: Table) -> None:
    """It does not matter which comes first, unless that changes the order of the rows."""
    if table.clock and table.clock.other is not None:
        swapped = rows._replace(times=table.clock.other[rows.source])
        was_moved = (np.diff(rows.source, prepend=-1) < 0) & ~rows.is_first
        is_undecided = was_moved.any() or len(table) <= 2
        if is_undecided and (swapped.steps() < 0).any():
            raise DataError(
                "its dates could start with the day or the month; write them as 2024-12-31"
            )
