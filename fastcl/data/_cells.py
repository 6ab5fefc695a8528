"""Reads a delimited text file as people save them: its cells, then their numbers and times."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Collection
from itertools import islice

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from fastcl._checks import one_line
from fastcl.data._labels import Array
from fastcl.data.samples import DataError

_DELIMITERS = "\t", ";", "|", ","
_SAMPLED_LINES = 200
_MISSING = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none"}
_NUMBER = re.compile(
    r"[+\-\u2212]?(?:[.,]?\d[\d.,'\u2019\s]*(?:e[+-]?\d+)?|inf(?:inity)?)", re.IGNORECASE
)


class Cells:
    """`body` has the text of each cell, and the file's line numbers as its index.

    `header` has a name for each column, or is None if the file starts with its data.
    """

    def __init__(self, text: str, roles: Collection[str], decimal: str | None) -> None:
        text = re.sub(r"\r\n?", "\n", text).replace("\x1a", "")
        self._delimiter, self._decimal = _delimiter_of(text), decimal
        rows = _rows_of(text, self._delimiter)
        if not rows:
            raise DataError("is empty")
        self.header, start = _header_in([*rows.values()][:_SAMPLED_LINES], roles)
        self.skipped = start - (self.header is not None)

        rows = dict([*rows.items()][start:])
        named = max((place + 1 for place, name in enumerate(self.header or ()) if name), default=0)
        if short := [number for number, row in rows.items() if len(row) < named]:
            raise DataError(
                f"line {short[0]}: has {len(rows[short[0]])} cells, and the header {named}"
            )
        width = max(map(len, [*rows.values(), self.header or ()]))
        padded = [row + (width - len(row)) * [""] for row in rows.values()]
        self.body = pd.DataFrame(padded, [*rows], range(width), dtype=object)
        self.header = self.header and self.header + (width - len(self.header)) * [""]
        if self.header is not None:  # Joined files repeat it.
            self.body = self.body[(self.body != self.header).any(axis=1)]
        if self.body.empty:
            raise DataError("has no rows of data")

    def is_numeric(self, column: int) -> bool:
        """By most of its cells, so that one typing error does not turn a channel into text."""
        cells = self.body[column]
        cells = cells[~cells.str.lower().isin(_MISSING)]
        cells = cells.iloc[:: 1 + len(cells) // 1000]
        # An accountant's (1.5) or 1.5- is refused later, and must not pass as text.
        return 2 * sum(bool(_NUMBER.fullmatch(cell.strip("()-"))) for cell in cells) > len(cells)

    def is_blank(self, column: int) -> bool:
        return bool(self.body[column].str.lower().isin(_MISSING).all())

    def numbers(self, columns: list[int]) -> Array:
        """[rows, columns], with NaN for what is missing."""
        cells = pd.Series(
            self.body[columns].to_numpy().ravel(),
            self.body.index.repeat(len(columns)),
            dtype=object,
        )
        cells = cells.mask(cells.str.lower().isin(_MISSING), "nan")
        marks = {",": ".", ".": None} if self._decimal_mark(cells) == "," else {",": None}
        table = str.maketrans(
            marks | dict.fromkeys(" \xa0\u202f'\u2019") | {"\u2212": "-", "_": "?"}
        )
        values = pd.to_numeric(cells.str.translate(table), errors="coerce").to_numpy(float)
        if (bad := np.flatnonzero(~np.isfinite(values) & (cells != "nan").to_numpy())).size:
            column = columns[bad[0] % len(columns)]
            name = self.header[column] if self.header else f"column {column + 1}"
            fault = "is infinite" if np.isinf(values[bad[0]]) else "is not a number"
            raise DataError(
                f"line {cells.index[bad[0]]}: {cells.iloc[bad[0]]!r:.40} in {name} {fault}"
            )
        return values.reshape(-1, len(columns))

    def times(self, column: int) -> list[Array]:
        """Each way to read the column as numbers in the order of time; a date may have two."""
        cells = self.body[column]
        if (blank := cells == "").any():
            raise DataError(f"line {blank.idxmax()}: has no time")
        if self.is_numeric(column) and not cells.str.fullmatch(r"\d+\.\d+\.\d+").any():
            if cells.str.fullmatch(r"\d{1,19}").all():  # Nanoseconds do not fit a float.
                return [cells.to_numpy(np.uint64)]
            return [self.numbers([column])[:, 0]]
        cells = cells.str.replace(r"(?<=:\d\d),(?=\d)", ".", regex=True)
        with warnings.catch_warnings(action="ignore"):  # Pandas advises on the order of the days.
            guessed = [
                (guess_datetime_format(cells.iloc[0], first), first) for first in (False, True)
            ]
            for attempts in [("ISO8601", False)], guessed, [("mixed", False), ("mixed", True)]:
                dates = [
                    pd.to_datetime(cells, format=form, dayfirst=first, utc=True, errors="coerce")
                    for form, first in attempts
                    if form
                ]
                if whole := [own.astype("int64").to_numpy() for own in dates if own.notna().all()]:
                    return whole
        line = dates[0].isna().idxmax()
        raise DataError(f"line {line}: {cells[line]!r:.40} is not a time")

    def _decimal_mark(self, cells: "pd.Series[str]") -> str:
        """A mark that cannot be a separator of thousands settles it."""
        marked = {mark: cells[cells.str.contains(mark, regex=False)] for mark in ".,"}
        if self._decimal or (marked[","].empty and self._delimiter != ";"):
            mark = self._decimal or "."
            clear = {
                other: _not_thousands(own, other) for other, own in marked.items() if other != mark
            }
        else:
            clear = {mark: _not_thousands(own, mark) for mark, own in marked.items()}
            mark = max(clear, key=lambda own: len(clear[own]))
            if clear.pop(mark).empty and not (doubtful := pd.concat(marked.values())).empty:
                raise DataError(
                    f"line {doubtful.index[0]}: {doubtful.iloc[0]!r} could have a decimal mark or "
                    "a separator of thousands; name the decimal mark with --decimal"
                )
        if not (strays := clear.popitem()[1]).empty:
            raise DataError(
                f"line {strays.index[0]}: {strays.iloc[0]!r:.40} is not a number with the "
                f"decimal mark {mark!r}"
            )
        return mark


def _not_thousands(cells: "pd.Series[str]", mark: str) -> "pd.Series[str]":
    return cells[
        ~cells.str.fullmatch(rf"[+\-\u2212]?[1-9]\d{{0,2}}(?:\{mark}\d{{3}})+(?:[^\d\{mark}]\d*)?")
    ]


def _delimiter_of(text: str) -> str | None:
    """The one under which most lines are equally wide, or None for white space."""
    lines = [*islice((line for line in io.StringIO(text) if line.strip()), _SAMPLED_LINES)]

    def agreement(delimiter: str) -> int:
        rows = _rows_of("".join(lines), delimiter).values()
        return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)

    best = max(_DELIMITERS, key=agreement)
    return best if 2 * sum(best in line for line in lines) >= len(lines) else None


def _rows_of(text: str, delimiter: str | None) -> dict[int, list[str]]:
    """By line number, without the empty ones."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter or ",", skipinitialspace=True)
    try:
        numbered = (
            [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
            if delimiter
            else [(number, line.split()) for number, line in enumerate(text.split("\n"), 1)]
        )
    except csv.Error as error:
        raise DataError(
            f"line {reader.line_num}: is not a row of a table ({one_line(error)})"
        ) from None
    return {number: row for number, row in numbered if any(row)}


def _header_in(rows: list[list[str]], roles: Collection[str]) -> tuple[list[str] | None, int]:
    """The header, which may follow titles, and the index of the first row of data."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = sorted(filled)[len(filled) // 2]
    for index, row in enumerate(rows):
        if 2 * filled[index] <= usual:
            continue
        if {cell.casefold() for cell in row} & {*roles}:
            return row, index + 1
        if any(_NUMBER.fullmatch(cell) for cell in row) and not _is_title(rows, index, roles):
            wide = [own for own in range(index) if 2 * filled[own] > usual]
            return (rows[wide[-1]] if wide else None), index
    raise DataError("has no rows of numbers")


def _is_title(rows: list[list[str]], index: int, roles: Collection[str]) -> bool:
    """A title may hold a number too, but then the header follows it."""
    return any(
        {cell.casefold() for cell in row} & {*roles} and not any(map(_NUMBER.fullmatch, row))
        for row in rows[index + 1 : index + 20]
    )
