"""Splits a table of texts into cells. Unlike one of numbers, its rows look like its header."""

import contextlib
import csv
import re
import statistics
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from fastcl._errors import one_line
from fastcl.data._files import LARGEST_TEXT
from fastcl.data._text import lines_of, read_text
from fastcl.data.kinds import PARQUET, WORKBOOKS
from fastcl.data.notes import Note
from fastcl.data.recordings import TableOptions
from fastcl.data.samples import DataError, NoTable
from fastcl.data.tables.cells import Cells, cells_of_rows
from fastcl.data.tables.layout import SAMPLED_LINES, BadLine, Row, delimiter_of

_DELIMITERS = "\t", ";", ",", "|"
_EXCELS_HINT = re.compile(r"sep=(.)\n")


def has_header(text: str, options: TableOptions) -> bool:
    """Whether a `.txt` file is a table, since its first line names the texts or the labels."""
    first = text.partition("\n")[0][:1000].casefold()
    names = [name.strip('" ') for name in first.split(max(_DELIMITERS, key=first.count))]
    wanted = {(options.text or "text").casefold(), (options.label or "label").casefold()}
    return len(names) > 1 and not wanted.isdisjoint(names)


def cells_of(
    path: Path, options: TableOptions, *, sampled: bool = False
) -> tuple[Cells, list[Note]]:
    """If they are `sampled`, they may be only the first rows."""
    if path.suffix.lower() in PARQUET:
        from fastcl.data.tables.parquet import cells_of_parquet

        return cells_of_parquet(path), []
    is_workbook = path.suffix.lower() in WORKBOOKS
    text = _only_sheet(path, options) if is_workbook else read_text(path, options.encoding)
    if hint := _EXCELS_HINT.match(text):
        text = text[hint.end() - 1 :]
    delimiter = "," if is_workbook else hint[1] if hint else _delimiter_of(text.lstrip("\n"))
    with _long_cells():
        rows = _rows_of(text, delimiter, SAMPLED_LINES if sampled else None)
    if not rows:
        raise NoTable("is empty")
    names = [*(options.names or ())]
    if names and {*map(str.casefold, names)}.isdisjoint(map(str.casefold, rows[0].cells)):
        return cells_of_rows(rows, names, delimiter), []
    titles = _titles_in(rows)
    header = rows[titles].cells
    body = [row for row in rows[titles:] if row.cells != header]
    notes = [Note("The lines above the table were taken for titles.")] if titles else []
    return cells_of_rows(body, header, delimiter), notes


def _only_sheet(path: Path, options: TableOptions) -> str:
    from fastcl.data.tables.workbooks import sheets_in

    sheets = {name: text for name, text in sheets_in(path, options.sheet).items() if text.strip()}
    if len(sheets) > 1:
        raise DataError(f"has the sheets {', '.join(sheets)}; choose one with --sheet")
    return "".join(sheets.values())


def _delimiter_of(text: str) -> str:
    """The commonest in the header. The texts themselves may hold any."""
    header = text.partition("\n")[0]
    if any(delimiter in header for delimiter in _DELIMITERS):
        return max(_DELIMITERS, key=header.count)
    below_title = delimiter_of([*islice(lines_of(text), SAMPLED_LINES)])
    return "," if below_title == " " else below_title


def _titles_in(rows: list[Row]) -> int:
    """The header is the first row that is as full as most. Pandas has no name above its index."""
    filled = [1 + sum(map(bool, row.cells[1:])) for row in rows[:SAMPLED_LINES]]
    usual = statistics.median_low(filled)
    return next(place for place, count in enumerate(filled) if count >= usual)


def _rows_of(text: str, delimiter: str, most: int | None) -> list[Row]:
    """Most programs write tabs with no quoting, so there a quote may be a part of a text."""
    try:
        return [*_parsed(text, delimiter, csv.QUOTE_MINIMAL, most)]
    except BadLine:
        if delimiter != "\t":
            raise
        return [*_parsed(text, delimiter, csv.QUOTE_NONE, most)]


def _parsed(text: str, delimiter: str, quoting: Any, most: int | None) -> Iterator[Row]:
    reader = csv.reader(
        lines_of(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in islice(reader, most):
            if any(map(str.strip, cells)):
                yield Row(line, [*map(str.strip, cells)], 0)
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadLine(
            line, f"has a quote that is not closed or doubled ({one_line(error)})"
        ) from None


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(LARGEST_TEXT)
    try:
        yield
    finally:
        csv.field_size_limit(before)
