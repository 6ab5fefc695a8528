"""Which columns of a table are its ids, its labels, its clocks and its channels."""

import contextlib
import re
from collections import Counter

import numpy as np

from fastcl._progress import progress
from fastcl.data.notes import Note
from fastcl.data.recordings import TableOptions
from fastcl.data.samples import DataError, NoTable
from fastcl.data.tables.cells import Cells, Column
from fastcl.data.tables.clocks import Clock, fineness, is_clock, read_clock
from fastcl.data.tables.dates import holds_dates
from fastcl.data.tables.layout import BadLine
from fastcl.data.tables.numbers import decimal_mark, numbers_in
from fastcl.data.tables.table import Codes, Table, breaks_of

_ROLES = "id", "time", "label"
# Pandas writes its index with no name, and reads it back with one.
_INDEX_NAME = re.compile(r"|unnamed: 0(\.\d+)?", re.IGNORECASE)
_MOST_TAKING_TURNS, _FEWEST_TURNS = 6, 20


def role_names(options: TableOptions) -> dict[str, str]:
    names = {role: getattr(options, role) or role for role in _ROLES}
    names |= {"by": options.by} if options.by else {}
    return {role: name.casefold() for role, name in names.items()}


class Columns:
    """It is decided once, and then reads any cells with that header.

    Of the `options.channels`, it reads those that are there. `Table.with_channels` checks the rest.
    """

    def __init__(self, cells: Cells, options: TableOptions) -> None:
        self._header, self._mark = cells.header, options.decimal
        self._places = _places_of(cells.header, options)
        ignored = {self._places.get(name.casefold()) for name in options.ignore or ()}
        self.roles = {
            role: self._places[name]
            for role, name in role_names(options).items()
            if name in self._places and (self._places[name] not in ignored or role == "by")
        }
        wanted = [name.casefold() for name in options.channels or ()]
        self.channels = [self._places[name] for name in wanted if name in self._places]

        taken = {*self.roles.values(), *ignored, *self.channels}
        filled = _without_empty_rows(cells)
        others = {place: c for place, c in enumerate(filled.columns) if place not in taken}
        clocks = [place for place, c in others.items() if _is_clock(c, cells.delimiter)]
        named = [place for place, c in others.items() if not _is_index(c)]
        numeric = [place for place in named if place not in clocks and others[place].is_numeric]
        if not wanted:
            self.channels = numeric
        if not (self.channels or numeric):
            hint = ", but for clocks; name the channels with --channels" if clocks else ""
            hint = hint or ". If it has texts, name their column with --text"
            raise NoTable(f"has no column of numbers to read as a channel{hint}")

        if "time" not in self.roles:
            self._choose_clock({place: others[place] for place in clocks}, cells.delimiter)
        unread = [c for place, c in others.items() if place not in (*self.channels, *clocks)]
        self.notes = _notes_on([others[place] for place in clocks], unread)
        if clocks and "time" not in self.roles:
            self.notes += (Note("No clock could be read, so rate and pauses were not checked."),)
        if "time" in self.roles and "id" not in self.roles and not options.rows_are_samples:
            for column in unread:
                _check_no_turns(column)

    def table(self, cells: Cells) -> Table:
        # An empty row has no place among ids or times. With neither, it is a gap.
        if self.roles.keys() & {"id", "time"}:
            cells = _without_empty_rows(cells)
        for place, column in enumerate(cells.columns):
            if place and not column.name and column.sample:
                line = int(column.lines[column.is_missing.argmin()])
                raise BadLine(line, f"has a value in column {place + 1}, which has no name")
        ids = self._codes("id", cells)
        if ids and "" in ids.names:
            raise BadLine(
                int(cells.lines[(ids.codes == ids.names.index("")).argmax()]), "has no id"
            )

        channels = [cells.columns[place] for place in self.channels]
        mark = decimal_mark(channels, cells.delimiter, self._mark)
        values = np.empty((len(cells.lines), len(channels)))
        for place, column in enumerate(progress("Reading numbers", channels)):
            values[:, place] = numbers_in(column, mark)
        clock = self._clock(cells, mark)
        self._mark = mark  # A stream's later rows may not show it.
        return Table(
            [column.name for column in channels],
            values,
            cells.lines,
            breaks_of(cells.skipped),
            clock,
            ids,
            self._codes("label", cells),
            self._codes("by", cells),
            self._header,
            self.notes,
        )

    def _choose_clock(self, columns: dict[int, Column], delimiter: str) -> None:
        readable = {}
        for place, column in columns.items():
            with contextlib.suppress(DataError):
                readable[place] = fineness(read_clock(column, delimiter, self._mark))
        if readable:
            self.roles["time"] = max(readable, key=readable.__getitem__)

    def _clock(self, cells: Cells, mark: str | None) -> Clock | None:
        if "time" not in self.roles:
            return None
        return read_clock(cells.columns[self.roles["time"]], cells.delimiter, mark)

    def _codes(self, role: str, cells: Cells) -> Codes | None:
        return Codes.of(cells.columns[self.roles[role]]) if role in self.roles else None


def _places_of(header: list[str], options: TableOptions) -> dict[str, int]:
    names = [name.casefold() for name in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DataError(f"has two columns called {repeated[0]!r}")
    for name in (getattr(options, role) for role in _ROLES if role in options.required):
        if name.casefold() not in names:
            raise DataError(f"has no column {name!r}; it has {', '.join(header)}")
    return {name: place for place, name in enumerate(names)}


def _without_empty_rows(cells: Cells) -> Cells:
    is_empty = np.logical_and.reduce([column.is_missing for column in cells.columns])
    if is_empty.all():
        raise NoTable("has no rows of data")
    return cells.take(np.flatnonzero(~is_empty)) if is_empty.any() else cells


def _is_clock(column: Column, delimiter: str) -> bool:
    return holds_dates(column) if _is_index(column) else is_clock(column, delimiter)


def _is_index(column: Column) -> bool:
    """A glove's index finger repeats its values, and a shuffled table's index does not."""
    if column.name.casefold() == "index":
        return all(map(str.isdecimal, column.sample)) and len({*column.sample}) == len(
            column.sample
        )
    return bool(_INDEX_NAME.fullmatch(column.name))


def _check_no_turns(column: Column) -> None:
    """The rows of several sensors or devices must not pass for one recording."""
    kinds = {cell.casefold() for cell in column.sample} - {"true", "false"}
    if column.is_numeric or not 0 < len(kinds) <= _MOST_TAKING_TURNS:
        return
    codes, names = Codes.of(column)
    changes = np.count_nonzero(np.diff(codes))
    if "" not in names and changes >= max(0.9 * len(codes), _FEWEST_TURNS):
        raise DataError(
            f"its rows take turns by the column {column.name!r}; if that tells recordings apart, "
            "name it with --id, and else with --ignore. Sensors need a column or a file each"
        )


def _notes_on(clocks: list[Column], unread: list[Column]) -> tuple[Note, ...]:
    kinds = {
        "These columns are clocks, and no channels": clocks,
        "These columns were not read": [
            column for column in unread if column.name or column.sample
        ],
    }
    return tuple(
        Note(f"{text}: {', '.join(column.name or 'the first' for column in columns)}.")
        for text, columns in kinds.items()
        if columns
    )
