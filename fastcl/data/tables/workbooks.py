"""An Excel workbook's sheet as the text of a table, so that the same rules apply to it."""

import csv
import io
import warnings
import zipfile
from pathlib import Path
from typing import Any

import openpyxl

from fastcl._errors import one_line
from fastcl._progress import progress
from fastcl.data._files import LARGEST_TEXT, check_size
from fastcl.data.samples import DataError

_MOST_ROWS = 2**20  # as in Excel


def sheets_in(path: Path, wanted: str | None) -> dict[str, str]:
    """The text of that sheet, or else of each visible one, by name."""
    with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):  # They are on styles.
        try:
            with zipfile.ZipFile(file) as archive:
                check_size("it", sum(part.file_size for part in archive.infolist()), LARGEST_TEXT)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return {sheet.title: _text_of(sheet) for sheet in _chosen(book.worksheets, wanted)}
        except DataError:
            raise
        except Exception as error:  # A damaged archive or its XML can raise nearly anything.
            raise DataError(f"is no Excel workbook, or a damaged one ({one_line(error)})") from None


def _chosen(sheets: list[Any], wanted: str | None) -> list[Any]:
    if wanted is None:
        return [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    if found := [sheet for sheet in sheets if sheet.title.casefold() == wanted.casefold()]:
        return found
    raise DataError(f"has no sheet {wanted!r}; it has {', '.join(sheet.title for sheet in sheets)}")


def _text_of(sheet: Any) -> str:
    stated_rows = sheet.max_row
    sheet.reset_dimensions()  # Some programs state them wrongly.
    rows, cells = [], 0
    for row in progress("Reading", sheet.iter_rows(values_only=True), stated_rows):
        rows.append(row)
        cells += len(row)
        check_size("it", 8 * cells, LARGEST_TEXT)
        if len(rows) > _MOST_ROWS:
            raise DataError(f"has over {_MOST_ROWS:,} rows, as no sheet can")
    width = max(map(len, rows), default=0)
    check_size("it", width * len(rows), LARGEST_TEXT)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [*row, *(width - len(row)) * [""]] for row in rows
    )
    return text.getvalue()
