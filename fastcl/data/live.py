"""Reads a table while it is still being written, with no wait for more rows than are needed."""

from collections.abc import Callable, Iterator
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from fastcl.data import _clocks
from fastcl.data._cells import Cells
from fastcl.data._columns import Columns, role_names
from fastcl.data._cutting import rate_problem, usual_step
from fastcl.data._labels import Array
from fastcl.data._layout import SAMPLED_LINES, Layout
from fastcl.data.recordings import TableOptions, are_one_rate
from fastcl.data.samples import DataError
from fastcl.data.tables import header_of


class Piece(NamedTuple):
    frames: Array
    times: list[str] | None
    is_new: bool  # whether a recording starts with it


def read_live(
    lines: Iterator[str],
    options: TableOptions,
    wanted: Callable[[], int],
    note: Callable[[str], None],
) -> Iterator[Piece]:
    """Takes `wanted()` rows at a time. A missing value repeats the one before it."""
    head = [*islice(lines, min(max(wanted(), 2), SAMPLED_LINES))]
    layout = Layout(head, role_names(options).values())
    header, rows = header_of(layout, options), layout.rows(chain(head, lines))
    part = [*islice(rows, wanted())]
    table = Columns(layout, header, iter(part), options)
    usual = _checked_step(table, options)
    last = np.empty((0, len(table.channels)))
    while len(part) > len(last):  # After the first, each part starts with the last row before it.
        while layout.notes:
            note(layout.notes.pop(0))
        cells = Cells(header, iter(part))
        values = pd.DataFrame(np.r_[last, cells.numbers(table.channels, table.mark)[len(last) :]])
        frames = values.ffill().bfill().to_numpy()
        if (is_empty := np.isnan(frames[0])).any():
            raise DataError(
                f"has no value for the channel {header[table.channels[is_empty.argmax()]]!r}"
            )

        is_new, times = np.zeros(len(frames), bool), None
        if table.clock:
            clock = _clocks.read_clock(cells, table.clock.column, layout.delimiter)
            is_new[1:], times = (
                _clocks.ends(np.diff(clock.times), usual),
                [*cells.texts(clock.column)],
            )
        if "id" in table.roles:
            ids = np.array([*cells.texts(table.roles["id"])])
            is_new[1:] |= ids[1:] != ids[:-1]
        bounds = sorted({len(last), *is_new.nonzero()[0].tolist(), len(frames)})
        for first, end in pairwise(bounds):
            yield Piece(frames[first:end], times and times[first:end], bool(is_new[first]))
        part, last = [part[-1], *islice(rows, wanted())], frames[-1:]


def _checked_step(table: Columns, options: TableOptions) -> float:
    if table.clock is None:
        return np.inf
    steps = np.diff(table.clock.times)
    usual = usual_step(table, steps, options.window)
    if options.period and (step := _clocks.period_of(steps, usual)):
        period = step, table.clock.unit
        if not are_one_rate(period, options.period):
            raise DataError(rate_problem(period, options.period))
    return usual
