"""The cells of a table as columns of text.

They are held by Arrow, which is also pandas' own engine for text. Pandas' quick parser rounds a
third of all long numbers wrongly, and a model knows its rows again by their exact values.
"""

import dataclasses
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fastcl._progress import progress
from fastcl.data._labels import Array
from fastcl.data._text import lines_of
from fastcl.data.samples import NoTable
from fastcl.data.tables.layout import MISSING, NUMBER, BadLine, Layout, Row

_ROWS_AT_ONCE = 500  # More lists at once would keep the garbage collector busy.
_BYTES_AT_ONCE = 2**20
_SAMPLED_CELLS = 1000
_SUMMARY = re.compile(r"(grand )?totals?:?|sum|mean|average", re.IGNORECASE)
_MISSING = pa.array(
    {spelling for text in MISSING for spelling in (text, text.upper(), text.title(), "NaN", "NaT")}
)


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    texts: Any  # an Arrow array of strings
    lines: Array  # the number of each cell's line

    @cached_property
    def is_missing(self) -> Array:
        return np.asarray(pc.is_in(self.texts, _MISSING))

    @cached_property
    def sample(self) -> list[str]:
        """Evenly spaced cells that are not missing."""
        rows = np.flatnonzero(~self.is_missing)
        return self.at(rows[:: 1 + len(rows) // _SAMPLED_CELLS])

    @cached_property
    def is_numeric(self) -> bool:
        """By most of its cells, so that one typing error does not turn a channel into text."""
        # An accountant's (1.5) or 1.5- is refused later, and must not pass as text.
        numbers = [cell for cell in self.sample if NUMBER.fullmatch(cell.strip("()-"))]
        return 2 * len(numbers) > len(self.sample)

    def at(self, rows: Array) -> list[str]:
        return self.texts.take(rows).to_pylist()

    def has(self, text: str) -> Array:
        return np.asarray(pc.match_substring(self.texts, text))

    def ever_has(self, character: str) -> bool:
        """It searches Arrow's own bytes, which is many times quicker than cell by cell."""
        chunks = getattr(self.texts, "chunks", [self.texts])
        contents = (chunk.buffers()[2] for chunk in chunks)
        return any(character.encode() in content.to_pybytes() for content in contents if content)

    def fault(self, is_faulty: Array, cause: str) -> BadLine:
        """At the first such cell."""
        row = int(is_faulty.argmax())
        return BadLine(int(self.lines[row]), f"{self.texts[row].as_py()!r:.40} {cause}")


@dataclasses.dataclass(frozen=True)
class Cells:
    columns: list[Column]
    skipped: Array  # as in `Row`
    delimiter: str = ","

    @property
    def header(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def lines(self) -> Array:
        return self.columns[0].lines

    def take(self, rows: Array) -> Self:
        columns = [Column(c.name, c.texts.take(rows), c.lines[rows]) for c in self.columns]
        return dataclasses.replace(self, columns=columns, skipped=self.skipped[rows])

    def ends_in_summary(self) -> bool:
        """A spreadsheet may end in a row of totals."""
        *before, last = self.columns[0].texts[-2:].to_pylist()
        return bool(before and before != [last] and _SUMMARY.fullmatch(last))


def cells_of_text(text: str, layout: Layout, header: list[str]) -> Cells:
    body = text.split("\n", layout.first_line - 1)[-1]
    if cells := _of_plain_text(body, layout, header):
        return cells
    lines = progress("Reading", lines_of(body), total=body.count("\n"))
    return cells_of_rows(layout.rows(lines, layout.first_line), header, layout.delimiter)


def cells_of_rows(rows: Iterable[Row], header: list[str], delimiter: str) -> Cells:
    rows = iter(rows)
    chunks: list[list[Any]] = [[] for _ in header]
    lines, skipped = list[int](), list[int]()
    while part := [*islice(rows, _ROWS_AT_ONCE)]:
        cells = [fitted(row, len(header)) for row in part]
        for column, texts in zip(chunks, zip(*cells, strict=True), strict=True):
            column.append(pa.array(texts, pa.string()))
        lines += [row.line for row in part]
        skipped += [row.skipped for row in part]
    if not lines:
        raise NoTable("has no rows of data")
    columns = (pa.chunked_array(column, pa.string()) for column in chunks)
    return cells_of_columns(header, columns, np.array(lines), np.array(skipped), delimiter)


def cells_of_columns(
    header: list[str], texts: Iterable[Any], lines: Array, skipped: Array, delimiter: str
) -> Cells:
    columns = [Column(name, cells, lines) for name, cells in zip(header, texts, strict=True)]
    return Cells(columns, skipped, delimiter)


def fitted(row: Row, width: int) -> list[str]:
    """Its cells, less any empty ones beyond the header."""
    cells = row.cells
    if len(cells) == width:
        return cells
    if not any(cells):
        return width * [""]
    if len(cells) < width:
        raise BadLine(row.line, f"has {len(cells)} cells, and the header {width}")
    for place, cell in enumerate(cells[width:], width + 1):
        if cell.lower() not in MISSING:
            raise BadLine(row.line, f"has a value in column {place}, which has no name")
    return cells[:width]


def _of_plain_text(body: str, layout: Layout, header: list[str]) -> Cells | None:
    """At once, if each line is one row of the header's width. Else `Layout.rows` must look."""
    content = body.rstrip("\n").encode(errors="backslashreplace") + b"\n"
    has_odd_quotes = '"' in body and (body.count('"') % 2 or ' "' in body)
    if has_odd_quotes or b"#" in content:
        return None
    names = [*map(str, range(len(header)))]
    # Arrow's reading thread may outlive Python, and so must hold none of its objects.
    owned = pa.scalar(content, pa.large_binary()).as_buffer()
    try:
        reader = pyarrow.csv.open_csv(
            owned,
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=_BYTES_AT_ONCE, column_names=names
            ),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        batches = progress("Reading", reader, total=1 + len(content) // _BYTES_AT_ONCE)
        table = pa.Table.from_batches([*batches], reader.schema)
    except pa.ArrowInvalid:
        return None
    if len(table) != content.count(b"\n"):
        return None

    texts = table.columns
    if not body.isascii() or any(space in body for space in {" ", "\t"} - {layout.delimiter}):
        texts = [pc.utf8_trim_whitespace(column) for column in texts]
    if ";" in body and layout.delimiter != ";":
        texts[-1] = pc.utf8_rtrim(texts[-1], ";")
    for heading in layout.headings:
        place, name = max(enumerate(heading[: len(header)]), key=lambda pair: len(pair[1]))
        if pc.index(texts[place], name).as_py() >= 0:
            return None
    lines = layout.first_line + np.arange(len(table))
    return cells_of_columns(header, texts, lines, np.zeros_like(lines), layout.delimiter)
