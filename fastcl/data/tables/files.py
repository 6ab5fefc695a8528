"""Opens one file of any kind of table."""

import contextlib
import dataclasses
from itertools import islice
from pathlib import Path

import numpy as np

from fastcl.data._labels import Array
from fastcl.data._text import lines_of, read_text
from fastcl.data.edge_impulse import Sample, read_sample
from fastcl.data.kinds import PARQUET, WORKBOOKS, is_named_as_ucr
from fastcl.data.notes import Note
from fastcl.data.recordings import Recordings, TableOptions
from fastcl.data.samples import DataError, NoTable
from fastcl.data.tables.cells import Cells, cells_of_text
from fastcl.data.tables.clocks import Clock
from fastcl.data.tables.columns import Columns
from fastcl.data.tables.headers import header_of, layout_of, numbered_header
from fastcl.data.tables.layout import SAMPLED_LINES, Layout, without_monitor_stamps
from fastcl.data.tables.table import Table
from fastcl.data.tables.ucr import read_ucr


class TableFile:
    """Once it has been opened, `layout` shows what a text looks like, even if `read` has failed."""

    def __init__(self, path: Path, options: TableOptions) -> None:
        self.path, self._options = path, options
        self.layout: Layout | None = None

    def read(self, needs_labels: bool) -> Table | Recordings:
        """A file in UCR's form holds whole samples."""
        path, options = self.path, self._options
        if path.suffix.lower() == ".json":
            return _of_sample(read_sample(path), options)
        if path.suffix.lower() in PARQUET:
            from fastcl.data.tables.parquet import cells_of_parquet

            return _table_of(cells_of_parquet(path), [], options)

        is_workbook = path.suffix.lower() in WORKBOOKS
        text = _only_sheet(path, options) if is_workbook else read_text(path, options.encoding)
        text = without_monitor_stamps(text)
        self.layout = layout = _layout_of(text, options)
        if self._is_ucr(layout):
            return read_ucr(text, layout, options)
        header, notes = header_of(layout, options)
        # Such a file might be in UCR's form, or have its labels in any column.
        if header is None and not (options.default_label or (options.window and not needs_labels)):
            raise DataError(
                "has no header; name its columns in its first row or with --names. If each row is "
                "a label and then a whole series, pass --format ucr"
            )
        cells = cells_of_text(text, layout, header or numbered_header(layout))
        return _table_of(cells, notes, options)

    def _is_ucr(self, layout: Layout) -> bool:
        options = self._options
        if options.format:
            return options.format == "ucr"
        has_no_names = (layout.header is None or layout.is_numbered) and not options.names
        return is_named_as_ucr(self.path) and has_no_names and not options.window


def _layout_of(text: str, options: TableOptions) -> Layout:
    return layout_of([*islice(lines_of(text), SAMPLED_LINES)], options)


def _table_of(cells: Cells, notes: list[Note], options: TableOptions) -> Table:
    if cells.ends_in_summary():
        notes.append(Note("The last row was taken for a summary, and left out."))
        cells = cells.take(np.arange(len(cells.lines) - 1))
    table = Columns(cells, options).table(cells)
    return dataclasses.replace(table, notes=(*notes, *table.notes))


def _only_sheet(path: Path, options: TableOptions) -> str:
    """The one that holds rows of numbers. Others may hold notes or a device's details."""
    from fastcl.data.tables.workbooks import sheets_in

    sheets, tables = sheets_in(path, options.sheet), {}
    if len(sheets) == 1:
        return sheets.popitem()[1]
    for name, text in sheets.items():
        with contextlib.suppress(NoTable):
            layout = _layout_of(text, options)
            if len(layout.sample) > 2 and layout.share_of_words < 0.5:
                tables[name] = text
    if len(tables) > 1:
        raise DataError(f"has tables on the sheets {', '.join(tables)}; choose one with --sheet")
    if not tables:
        raise NoTable("has no sheet that is mostly numbers; choose one with --sheet")
    return tables.popitem()[1]


def _of_sample(sample: Sample, options: TableOptions) -> Table:
    rows = np.arange(len(sample.values))

    def texts_at(chosen: Array) -> list[str]:
        return [f"{row * sample.seconds:.10g}" for row in chosen.tolist()]

    clock = Clock("time", rows * sample.seconds, "s", texts_at, 0)
    table = Table(sample.sensors, sample.values, rows + 1, rows < 0, clock, names=sample.sensors)
    ignored = {name.casefold() for name in options.ignore or ()}
    return table.with_channels([name for name in table.channels if name.casefold() not in ignored])
