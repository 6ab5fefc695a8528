"""Reads the lines of a table that is still being written. It skips those that are garbled."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice

import numpy as np

from fastcl.data.notes import Note
from fastcl.data.recordings import TableOptions
from fastcl.data.samples import DataError, NoTable
from fastcl.data.tables.cells import cells_of_rows, fitted
from fastcl.data.tables.columns import Columns
from fastcl.data.tables.headers import header_of, layout_of, numbered_header
from fastcl.data.tables.layout import NUMBER, BadLine, Row, without_monitor_stamps
from fastcl.data.tables.rows import LONGEST_GAP
from fastcl.data.tables.table import Table

_SAMPLED_ROWS = 100
_MOST_LINES_BEFORE_ROWS = 10_000
_MOST_AT_ONCE = 256  # rows
_NAMED_LINES = 10  # Further lines that are skipped are only counted.


class LiveTable:
    """Gives a stream's rows in parts, each as a file with those rows would be read."""

    def __init__(
        self, lines: Iterator[str], options: TableOptions, width: int, note: Callable[[Note], None]
    ) -> None:
        """`width` is the number of the model's channels."""
        self._wanted, self._width, self._note = options.channels, width, note
        lines = map(without_monitor_stamps, lines)
        head, sample = _head_of(lines, width, min(max(options.window or 0, 2), _SAMPLED_ROWS))
        self._layout = layout = layout_of(sample, options)
        header, notes = header_of(layout, options)
        self._header = header or numbered_header(layout)

        first = layout.first_line
        sampled = layout.rows(sample[first - 1 :], first)
        usual = [row for row in sampled if len(row.cells) == layout.width]
        self._columns = Columns(cells_of_rows(usual, self._header, layout.delimiter), options)
        for each in (*notes, *self._columns.notes):
            note(each)

        self.bad_lines = 0
        self._rows = self._rows_of(chain(head[first - 1 :], lines), first)
        self._context: list[Row] = []  # the last two rows, which tell how the next ones go on
        self._time = 0.0  # of the last row
        self._skipped = 0  # empty lines above a garbled one, which the next row inherits

    def read(self, count: int) -> Table | None:
        """From one row to so many, or None at the end. Times count from the stream's first row."""
        while rows := [*islice(self._rows, min(count, _MOST_AT_ONCE))]:
            if table := self._table_of(rows):
                table = table.with_channels([*self._wanted]) if self._wanted else table
                if (width := len(table.channels)) != self._width:
                    raise DataError(f"has {width} channels, and the model reads {self._width}")
                return table
        return None

    def notes_at_end(self) -> list[Note]:
        is_untold = self.bad_lines > _NAMED_LINES
        return [Note("{:,} lines were skipped in all.", (self.bad_lines,))] if is_untold else []

    def _rows_of(self, lines: Iterator[str], first_line: int) -> Iterator[Row]:
        """Line by line, so that a stray quote cannot swallow those after it."""
        skipped = 0
        for number, line in enumerate(lines, first_line):
            try:
                row = next(self._layout.rows([line], number), None)
                if row is None:
                    skipped += 1
                    continue
                cells = fitted(row, len(self._header))
            except BadLine as error:
                self._skip(error)
                continue
            yield Row(number, cells, skipped)
            skipped = 0

    def _table_of(self, rows: list[Row]) -> Table | None:
        rows[0] = rows[0]._replace(skipped=max(rows[0].skipped, self._skipped))
        self._skipped = 0
        while rows:
            cells = cells_of_rows([*self._context, *rows], self._header, self._layout.delimiter)
            try:
                return self._new_part(self._columns.table(cells), rows)
            except NoTable:
                return None
            except BadLine as error:
                self._skip(error)
                self._remove(rows, error.line)
        return None

    def _remove(self, rows: list[Row], line: int) -> None:
        place = next((place for place, row in enumerate(rows) if row.line == line), len(rows) - 1)
        skipped = rows.pop(place).skipped
        if place < len(rows):
            rows[place] = rows[place]._replace(skipped=max(rows[place].skipped, skipped))
        else:
            self._skipped = max(self._skipped, skipped)

    def _new_part(self, table: Table, rows: list[Row]) -> Table:
        """Without the context."""
        known = len(self._context)
        is_far = np.diff(table.lines, prepend=table.lines[0]) > LONGEST_GAP + 1
        table = dataclasses.replace(table, breaks=table.breaks | is_far)
        if table.clock:
            times = table.clock.times - table.clock.times[max(known - 1, 0)] + self._time
            table = dataclasses.replace(table, clock=table.clock._replace(times=times))
            self._time = float(times[-1])
        self._context = [row for row in (*self._context, *rows) if row.line in table.lines[-2:]]
        return table.take(np.arange(known, len(table)))

    def _skip(self, error: BadLine) -> None:
        self.bad_lines += 1
        if self.bad_lines <= _NAMED_LINES:
            self._note(Note(f"Skipped {error}."))


def _head_of(lines: Iterator[str], width: int, count: int) -> tuple[list[str], list[str]]:
    """The lines up to so many rows of numbers; and the same, with all that may mislead emptied.

    Text among the first rows is a garbled line, and must not be taken for the header.
    """
    head, rows = list[str](), list[int]()
    for line in lines:
        head.append(line)
        if _may_be_row(line, width):
            rows.append(len(head) - 1)
        if len(rows) == count:
            break
        if len(head) == _MOST_LINES_BEFORE_ROWS:
            raise DataError(f"has {len(rows):,} rows of numbers in its first {len(head):,} lines")
    if not rows:
        raise DataError(f"ended before any row of {width} numbers")
    start = rows[min(1, len(rows) - 1)]  # A title may look like a row.
    above = [place for place in range(start) if head[place].strip() and _is_whole(head[place])]
    kept = {*above, *rows}
    return head, [line if place in kept else "\n" for place, line in enumerate(head)]


def _may_be_row(line: str, width: int) -> bool:
    numbers = [word for word in re.split(r'[,;|\s"]+', line) if NUMBER.fullmatch(word)]
    return len(numbers) >= width and _is_whole(line)


def _is_whole(line: str) -> bool:
    return line.count('"') % 2 == 0
