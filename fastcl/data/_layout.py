"""Finds how a table is laid out from its first lines, and splits it into rows of cells."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from fastcl._checks import one_line
from fastcl.data.samples import DataError

Row = tuple[int, list[str]]  # with the number of its first line

SAMPLED_LINES = 200
MISSING = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none"}
NUMBER = re.compile(
    r"[+\-\u2212]?(?:[.,]?\d[\d.,'\u2019\s]*(?:e[+-]?\d+)?|inf(?:inity)?)", re.IGNORECASE
)
_DELIMITERS = "\t", ";", "|", ","
_UNIT = re.compile(r"[\[(].*[\])]|[^ /]{1,3}/.{1,4}|[mu\u00b5n]?s|sec|m?V|\u00b0.?|%")
_SUMMARY = re.compile(r"(grand )?totals?:?|sum|mean|average", re.IGNORECASE)


class Layout:
    """`header` has a name for each column, or is None if the file starts with its data."""

    def __init__(self, head: list[str], roles: Collection[str]) -> None:
        self.delimiter, self.notes = _delimiter_of(head), list[str]()
        rows = [*_rows_of(head, self.delimiter, is_strict=False)]
        if not rows:
            raise DataError("is empty")
        cells = [row for _, row in rows]
        above, start = _header_in(cells, roles)
        self.first_line, self.sample = rows[start][0], cells[start:]
        self._headings = [] if above is None else cells[above:start]
        self.header = None if above is None else _names_in(cells[above], self.sample)
        if titles := start if above is None else above:
            self.notes.append(f"{titles} lines above the data were taken for titles.")
        if len(self._headings) > 1:
            self.notes.append("The text below the header was taken for its units.")

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        """Those with data, from all lines of the file. Joined files repeat their headers."""
        for line, row in _rows_of(lines, self.delimiter, is_strict=True):
            if line < self.first_line or row in self._headings:
                continue
            if row[0].startswith("#") and not any(map(NUMBER.fullmatch, row)):
                self.notes.append(f"Line {line} was taken for a comment.")
            else:
                yield line, row

    def without_summary(self, rows: Iterator[Row]) -> Iterator[Row]:
        """A spreadsheet may end in a row of totals."""
        last = before = next(rows, None)
        for row in rows:
            yield (before := last)  # type: ignore[misc]
            last = row
        if last and before and _SUMMARY.fullmatch(last[1][0]) and last[1][0] != before[1][0]:
            self.notes.append(f"Line {last[0]} was taken for a summary, and left out.")
        elif last:
            yield last


def _rows_of(lines: Iterable[str], delimiter: str, is_strict: bool) -> Iterator[Row]:
    """Without the empty ones."""
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=is_strict)
    line = 1
    try:
        for cells in reader:
            if any(row := [*map(str.strip, cells)]):
                row[-1] = row[-1].removesuffix(";")  # Some loggers end each row so.
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"line {line}: has a quote that is not closed, or is no row ({one_line(error)})"
        ) from None


def _delimiter_of(lines: list[str]) -> str:
    """The one under which most rows are equally wide. Failing all others, it is white space."""

    def agreement(delimiter: str) -> float:
        try:
            rows = [row for _, row in _rows_of(lines, delimiter, is_strict=False)]
        except DataError:  # The wrong one can make a field too long.
            return 0
        widths = Counter(len(row) for row in rows if any(row[1:]))
        is_usual = 2 * widths.total() >= len(rows)
        return is_usual * max(widths.values(), default=0) / max(len(rows), 1)

    if agreement(best := max(_DELIMITERS, key=agreement)):
        return best
    is_one_column = any(line.strip() and len(line.split()) == 1 for line in lines[-2:])
    return "\t" if is_one_column and not agreement(" ") else " "


def _header_in(rows: list[list[str]], roles: Collection[str]) -> tuple[int | None, int]:
    """The index of any header, which may follow titles, and that of the first row of data."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = sorted(filled)[len(filled) // 2]
    wide = [index for index in range(len(rows)) if 2 * filled[index] > usual]
    texts = [i for i in range(len(rows)) if not any(map(NUMBER.fullmatch, rows[i]))]
    texts = [i for i in texts if {cell.lower() for cell in rows[i]} - MISSING]

    def rank(index: int) -> tuple[bool, int, bool]:
        names = {cell.casefold() for cell in rows[index]} - {""}
        is_full = filled[index] >= usual - 1
        return is_full and bool(names & {*roles}), len(names), not any(map(_UNIT.fullmatch, names))

    numbered = None  # a header with numbers among its names
    for start in (index for index in wide if index not in texts):
        above = [index for index in wide if index < start and index in (*texts, numbered)]
        best = max(reversed(above), key=rank, default=None)
        is_headed = best is not None and (rank(best)[0] or filled[best] >= usual)
        if not is_headed and any(start < i < start + 20 and filled[i] >= usual for i in texts):
            continue  # A title may hold a number too, but then the header follows it.
        if not is_headed and rank(start)[0]:
            numbered = start
            continue
        while best is not None and start - 1 > best and any(map(NUMBER.fullmatch, rows[start - 1])):
            start -= 1  # The first rows may have many gaps.
        return best, start
    raise DataError("has no rows of numbers")


def _names_in(header: list[str], rows: Sequence[list[str]]) -> list[str]:
    """NumPy writes the header as a comment, and R has no name above its row names."""
    names = [header[0].lstrip("#% "), *header[1:]]
    if header[0] in ("#", "%") and len(rows[0]) < len(header):
        del names[0]
    while names and not names[-1]:
        names.pop()
    rows = [row for row in rows[:-1] if row != header] or rows  # The last may be cut short.
    is_longer = {len(row) for row in rows} == {len(header) + 1} and any(row[-1] for row in rows)
    return ["", *names] if is_longer and len({row[0] for row in rows}) == len(rows) else names
