"""The form of the UCR archive: each row is a label, and then one whole series."""

import numpy as np
import pyarrow as pa

from fastcl.data._labels import label_text
from fastcl.data._text import lines_of, notes_on_gaps, without_gaps
from fastcl.data.notes import Note
from fastcl.data.recordings import Recordings, TableOptions
from fastcl.data.samples import DataError
from fastcl.data.tables.cells import Column
from fastcl.data.tables.layout import MISSING, BadLine, Layout
from fastcl.data.tables.numbers import decimal_mark, numbers_in


def read_ucr(text: str, layout: Layout, options: TableOptions) -> Recordings:
    if options.window:
        raise DataError("has one whole series in each row, so --window does not apply")
    body = text.split("\n", layout.first_line - 1)[-1]
    labels, lines, rows = [], [], []
    for line, (label, *cells), _ in layout.rows(lines_of(body), layout.first_line):
        if not label and not any(cells):
            continue
        if not label or all(cell.lower() in MISSING for cell in cells):
            raise BadLine(line, "must have a label, and then a series")
        labels.append(label_text(label))
        lines.append(line)
        rows.append(pa.array(cells, pa.string()))
    if not rows:
        raise DataError("has no rows of data")

    widths = [*map(len, rows)]
    column = Column("the series", pa.chunked_array(rows), np.repeat(lines, widths))
    values = numbers_in(column, decimal_mark([column], layout.delimiter, options.decimal))
    parts = np.split(values[:, None], np.cumsum(widths)[:-1])
    series, gaps = zip(*map(without_gaps, parts), strict=True)
    notes = [*map(Note, layout.notes), *notes_on_gaps(sum(gaps))]
    lengths = np.array([*map(len, series)])
    starts = lengths.cumsum() - lengths
    return Recordings(np.concatenate(series), starts, lengths, labels, remarks=tuple(notes))
