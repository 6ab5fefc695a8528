"""Finds how a table is laid out from its first lines, and splits its lines into rows."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from fastcl._errors import one_line
from fastcl.data.samples import DataError, NoTable

SAMPLED_LINES = 200
MISSING = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none"}
NUMBER = re.compile(
    r"[+\-\u2212]?(?:[.,]?\d[\d.,'\u2019\s]*(?:e[+-]?\d+)?|inf(?:inity)?)", re.IGNORECASE
)
_DELIMITERS = "\t", ";", "|", ","
_UNIT = re.compile(r"[\[(].*[\])]|[^ /]{1,3}/.{1,4}|[mu\u00b5n]?s|sec|m?V|\u00b0.?|%")
_MONITOR_STAMP = re.compile(r"^\d\d:\d\d:\d\d[.:]\d{3} -> ", re.MULTILINE)
_LONGEST_TITLE = 20  # lines


class BadLine(DataError):
    """A fault of one line alone. A file with one is refused, and a stream skips it."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")
        self.line = line


class Row(NamedTuple):
    line: int  # the number of its first line
    cells: list[str]
    skipped: int  # the empty lines, comments and repeated headers just above it


class Layout:
    """`header` has a name for each column, or is None if the file starts with its data."""

    def __init__(self, head: list[str], names: Collection[str]) -> None:
        """`names` are those that a header is likely to have, in lower case."""
        self.delimiter = delimiter_of(head)
        rows = _filled_rows(head, self.delimiter)
        if not rows:
            raise NoTable("is empty")
        cells = [row.cells for row in rows]
        above, start = _header_in(cells, names)
        self.first_line, self.sample = rows[start].line, cells[start:]
        self.width = Counter(map(len, self.sample)).most_common(1)[0][0]
        self.headings = [] if above is None else cells[above:start]
        self.header = None if above is None else _names_in(cells[above], self.sample)

        self.is_numbered = above is not None and _is_numbering(cells[above], self.sample)

        self.notes = list[str]()
        if start if above is None else above:
            self.notes.append("The lines above the table were taken for titles.")
        if len(self.headings) > 1:
            self.notes.append("The text below the header was taken for its units.")
        if self.is_numbered:
            self.notes.append("The first row numbers the columns, and was taken for the header.")

    @property
    def share_of_words(self) -> float:
        """Notes are mostly words. What has a digit may be a number, a date or an id."""
        cells = [cell for row in self.sample for cell in row if cell.lower() not in MISSING]
        words = [word for cell in cells for word in cell.split()]
        return sum(not any(map(str.isdigit, word)) for word in words) / max(len(words), 1)

    def rows(self, lines: Iterable[str], first_line: int) -> Iterator[Row]:
        """Those with data. Files that were joined repeat their headers."""
        skipped = 0
        for row in _rows_of(lines, self.delimiter, first_line, is_strict=True):
            is_comment = row.cells[0].startswith("#") and not _has_number(row.cells)
            if is_comment or row.cells in self.headings:
                skipped += row.skipped + 1
            else:
                yield row._replace(skipped=row.skipped + skipped) if skipped else row
                skipped = 0


def without_monitor_stamps(text: str) -> str:
    """Arduino's serial monitor can put the time before each line, even a header or an empty one."""
    return _MONITOR_STAMP.sub("", text) if ">" in text else text


def _rows_of(
    lines: Iterable[str], delimiter: str, first_line: int, is_strict: bool
) -> Iterator[Row]:
    """A row of empty cells is a row of missing values, and an empty line is none."""
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    else:
        lines = (line.lstrip(" ") for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=is_strict)
    line, skipped = first_line, 0
    try:
        for cells in reader:
            if cells:
                cells = [*map(str.strip, cells)]
                cells[-1] = cells[-1].removesuffix(";")  # Some loggers end each row so.
                yield Row(line, cells, skipped)
            line, skipped = first_line + reader.line_num, 0 if cells else skipped + 1
    except csv.Error as error:
        cause = f"has a quote that is not closed, or is no row ({one_line(error)})"
        raise BadLine(line, cause) from None


def _filled_rows(lines: list[str], delimiter: str) -> list[Row]:
    return [row for row in _rows_of(lines, delimiter, 1, is_strict=False) if any(row.cells)]


def _has_number(cells: list[str]) -> bool:
    return any(map(NUMBER.fullmatch, cells))


def delimiter_of(lines: list[str]) -> str:
    """The one under which most rows are equally wide. Failing all others, it is white space."""

    def agreement(delimiter: str) -> float:
        try:
            rows = [row.cells for row in _filled_rows(lines, delimiter)]
        except DataError:  # The wrong one can make a field too long.
            return 0
        widths = Counter(len(row) for row in rows if any(row[1:]))
        if not widths or 2 * widths.total() < len(rows):
            return 0
        return max(widths.values()) / len(rows)

    best = max(_DELIMITERS, key=agreement)
    if agreement(best):
        return best
    is_one_column = any(len(line.split()) == 1 for line in lines[-2:])
    return "\t" if is_one_column and not agreement(" ") else " "


def _header_in(rows: list[list[str]], likely: Collection[str]) -> tuple[int | None, int]:
    """The index of any header, which may follow titles, and that of the first row of data."""
    filled = [sum(map(bool, row)) for row in rows]
    if rows[0][0] == "" and all(rows[0][1:]):  # Pandas has no name above its index.
        filled[0] += 1
    usual = sorted(filled)[len(filled) // 2]
    wide = [index for index in range(len(rows)) if 2 * filled[index] > usual]
    texts = {index for index, row in enumerate(rows) if _is_text(row)}

    def has_likely_name(index: int) -> bool:
        is_full = filled[index] >= usual - 1
        return is_full and any(cell.casefold() in likely for cell in rows[index])

    def rank(index: int) -> tuple[bool, int, bool]:
        names = {cell.casefold() for cell in rows[index]} - {""}
        return has_likely_name(index), len(names), not any(map(_UNIT.fullmatch, names))

    numbered = None  # a header with numbers among its names
    for start in (index for index in wide if index not in texts):
        above = [index for index in wide if index < start and index in (*texts, numbered)]
        header = max(reversed(above), key=rank, default=None)
        is_sure = header is not None and (has_likely_name(header) or filled[header] >= usual)
        if not is_sure and numbered is None:
            below = range(start + 1, start + _LONGEST_TITLE)
            if any(index in texts and filled[index] >= usual for index in below):
                continue  # A title may hold a number too, but then the header follows it.
            if has_likely_name(start) or _is_numbering(rows[start], rows[start + 1 :]):
                numbered = start
                continue
        while header is not None and start - 1 > header and _has_number(rows[start - 1]):
            start -= 1  # The first rows may have many gaps.
        return header, start
    raise NoTable("has no rows of numbers")


def _is_text(row: list[str]) -> bool:
    return not _has_number(row) and any(cell.lower() not in MISSING for cell in row)


def _is_numbering(row: list[str], below: list[list[str]]) -> bool:
    """Pandas writes 0, 1, 2, ... above columns that have no names."""
    places = [place for place, cell in enumerate(row) if NUMBER.fullmatch(cell)]
    if not places or [row[place] for place in places] != [*map(str, range(len(places)))]:
        return False
    # Fewer could well be data, unless the data has no whole numbers.
    cells = (cell for other in below for cell in other[places[0] : places[-1] + 1])
    return len(places) > 2 or (bool(below) and not any(map(str.isdecimal, cells)))


def _names_in(header: list[str], rows: Sequence[list[str]]) -> list[str]:
    """NumPy writes the header as a comment, and R has no name above its row names."""
    names = [header[0].lstrip("#% "), *header[1:]]
    if header[0] in ("#", "%") and len(rows[0]) < len(header):
        del names[0]
    while names and not names[-1]:
        names.pop()
    rows = [row for row in rows[:-1] if row != header] or rows  # The last may be cut short.
    is_longer = {len(row) for row in rows} == {len(header) + 1} and any(row[-1] for row in rows)
    has_row_names = is_longer and len({row[0] for row in rows}) == len(rows)
    return ["", *names] if has_row_names else names
