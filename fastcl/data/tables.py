"""Reads sequences from a table with one row per frame, or from UCR's, with one row per series."""

import dataclasses
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fastcl.data._cells import Block, decimal_mark, numbers_in
from fastcl.data._columns import Columns, role_names
from fastcl.data._cutting import recordings_of
from fastcl.data._labels import label_text
from fastcl.data._layout import MISSING, NUMBER, SAMPLED_LINES, Layout, Row
from fastcl.data._text import lines_of, notes_on_gaps, read_text, without_gaps
from fastcl.data.recordings import Recordings, TableOptions
from fastcl.data.samples import DataError


def read_table(path: Path, options: TableOptions, needs_labels: bool) -> Recordings:
    lines = lines_of(read_text(path, options.encoding))
    head = [*islice(lines, SAMPLED_LINES)]
    layout = Layout(head, role_names(options).values())
    rows = layout.without_summary(layout.rows(chain(head, lines)))
    if layout.header is None and not (options.names or options.default_label):
        if path.suffix.lower() == ".csv" or not _is_ucr(layout.sample):
            raise DataError(
                "has no header; name its columns in its first row or with --names. In a .txt or "
                ".tsv, each row may instead be a label and then one series"
            )
        return _ucr_series(layout, rows, options)
    header = header_of(layout, options)
    data = recordings_of(Columns(layout, header, rows, options), options, needs_labels)
    return data if layout.header else dataclasses.replace(data, names=[*(options.names or header)])


def header_of(layout: Layout, options: TableOptions) -> list[str]:
    """New data may lack the label that the `names` have."""
    if layout.header is not None:
        return layout.header or [""]
    row, label = layout.sample[0], role_names(options)["label"]
    width = len(row) - (not row[-1] and len(row) > 1 and len(row) != len(options.names or ()))
    names = [*(options.names or (f"column {place + 1}" for place in range(width)))]
    names = names if len(names) == width else [name for name in names if name.casefold() != label]
    if len(names) != width:
        raise DataError(f"has {width} columns and no header, and the names are {', '.join(names)}")
    return names


def _is_ucr(rows: list[list[str]]) -> bool:
    """Whether a few words or whole numbers lead the rows, and only numbers follow."""
    labels = {label_text(row[0]) for row in rows}
    are_whole = all(
        label.lstrip("+-").isdecimal() or not NUMBER.fullmatch(label) for label in labels
    )
    are_numbers = all(NUMBER.fullmatch(cell) or cell.lower() in MISSING for cell in rows[0][1:])
    return are_whole and are_numbers and len(labels) <= max(map(len, rows))


def _ucr_series(layout: Layout, rows: Iterator[Row], options: TableOptions) -> Recordings:
    if options.window:
        raise DataError("has one whole series in each row, so --window does not apply")
    labels, blocks = [], []
    for line, (label, *cells) in rows:
        if not label or not {cell.lower() for cell in cells} - MISSING:
            raise DataError(f"line {line}: must have a label, and then a series")
        labels.append(label_text(label))
        blocks.append(Block("\0".join(cells), "the series", np.broadcast_to(line, len(cells))))
    if not blocks:
        raise DataError("has no rows of data")
    mark = decimal_mark(blocks, layout.delimiter, options.decimal)
    series, gaps = zip(*(without_gaps(numbers_in(b, mark)[:, None]) for b in blocks), strict=True)
    lengths, notes = np.array([*map(len, series)]), (*layout.notes, *notes_on_gaps(sum(gaps)))
    return Recordings(
        np.concatenate(series), lengths.cumsum() - lengths, lengths, labels, notes=notes
    )
