"""Finds which columns of a table are its texts and its labels. Each row is a sample."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from fastcl.data._labels import label_text
from fastcl.data.media.text_cells import cells_of
from fastcl.data.notes import Note
from fastcl.data.recordings import TableOptions
from fastcl.data.samples import DataError
from fastcl.data.tables.cells import Cells, Column
from fastcl.data.tables.dates import holds_dates

_LONGEST_NAME = 3  # words. A longer one may be the first text of a file with no header.
_ID = re.compile(r"|unnamed: 0|index|id|.*[\W_]id", re.IGNORECASE)


class TextsAndNumbers(DataError):
    """A table from which either could be learned."""


class TextTable(NamedTuple):
    texts: list[str]
    labels: list[str] | None  # with "" where a row has none
    groups: list[str] | None  # the column of `--by`
    keys: dict[str, list[Any]]
    columns: dict[str, str]  # the names of those for "text" and "label"
    notes: list[Note]


def read_text_table(path: Path, options: TableOptions, needs_labels: bool) -> TextTable:
    cells, notes = cells_of(path, options)
    columns = _by_name(cells, options)
    text = _text_column(columns, options)
    label = _named("label", columns, options)
    if label is None and needs_labels:
        label = _only_category([c for c in columns.values() if c is not text], cells.header)
        notes.append(Note(f"The classes were read from the column {label.name!r}."))
    if label and not options.names and label.name in _values_of(label):
        raise DataError("has no header; name its columns in its first row, or with --names")

    ids, by = _named("id", columns, options), columns.get((options.by or "").casefold())
    read = [column.name for column in (text, label, ids, by) if column]
    if unread := [c.name for c in columns.values() if c.name not in read and c.sample]:
        notes.append(Note(f"These columns were not read: {', '.join(unread)}."))
    texts = text.texts.to_pylist()
    keys = {"line": cells.lines.tolist(), **({"id": _values_of(ids)} if ids else {}), "text": texts}
    return TextTable(
        texts,
        _values_of(label) if label else None,
        _values_of(by) if by else None,
        keys,
        {"text": text.name, **({"label": label.name} if label else {})},
        notes,
    )


def holds_texts(path: Path, options: TableOptions) -> bool:
    """Whether a column is called `text`, or has prose. Prose beside measurements is refused."""
    cells, _ = cells_of(path, options, sampled=True)
    columns = _by_name(cells, options)
    if "text" in columns:
        return not columns["text"].is_numeric
    label = _named("label", columns, options)
    others = [column for column in columns.values() if column is not label]
    prose = [column for column in others if _is_prose(column)]
    numbers = [c for c in others if c.is_numeric and not _ID.fullmatch(c.name)]
    if prose and numbers:
        raise TextsAndNumbers(
            f"has texts in the column {prose[0].name!r}, and numbers in {numbers[0].name!r}. To "
            "learn the texts, name their column with --text; to learn the numbers, leave that "
            "column out with --ignore"
        )
    return bool(prose)


def _by_name(cells: Cells, options: TableOptions) -> dict[str, Column]:
    """In lower case, and without those that are to be ignored."""
    columns: dict[str, Column] = {}
    for column in cells.columns:
        if column.name and columns.setdefault(column.name.casefold(), column) is not column:
            raise DataError(f"has two columns called {column.name!r}")
    ignored = {name.casefold() for name in options.ignore or ()}
    return {name: column for name, column in columns.items() if name not in ignored}


def _named(role: str, columns: dict[str, Column], options: TableOptions) -> Column | None:
    """The one that a flag or the model names, or else the one that is called as its role."""
    name = getattr(options, role) or role
    if role in options.required and name.casefold() not in columns:
        raise DataError(f"has no column {name!r}; it has {_listed(columns)}")
    return columns.get(name.casefold()) or columns.get(role)


def _text_column(columns: dict[str, Column], options: TableOptions) -> Column:
    if column := _named("text", columns, options):
        return column
    if options.text:  # Another column could be a subject, where the model has learned the bodies.
        raise DataError(
            f"has no column {options.text!r}, which the model has learned; it has "
            f"{_listed(columns)}. Name the texts' column with --text, or all with --names"
        )
    label = _named("label", columns, options)
    others = [column for column in columns.values() if column is not label]
    prose = [column for column in others if _is_prose(column)] or others
    if len(prose) != 1:
        names = ", ".join(column.name for column in prose)
        raise DataError(f"may have its texts in any of the columns {names}; name one with --text")
    if len(prose[0].name.split()) > _LONGEST_NAME:
        raise DataError(
            f"starts with {prose[0].name!r:.60}. If that is a header, name it with --text, and "
            "else name the columns with --names"
        )
    return prose[0]


def _only_category(columns: list[Column], header: list[str]) -> Column:
    """The one column whose values come more than once."""
    repeating = [
        column
        for column in columns
        if len({*column.sample}) < len(column.sample)
        and not (_ID.fullmatch(column.name) or holds_dates(column))
    ]
    if len(repeating) != 1:
        raise DataError(
            f"has no column 'label'; it has {', '.join(header)}. Name the classes' column with "
            "--label, or the one class of all its rows with --class"
        )
    return repeating[0]


def _is_prose(column: Column) -> bool:
    """Most rows have words of their own. A date, a code or a category's name is no prose."""

    def has_words(cell: str) -> bool:
        is_spaced = " " in cell or not cell.isascii()  # Some scripts have no spaces.
        return is_spaced and sum(map(str.isalpha, cell)) > 2 * sum(map(str.isdigit, cell))

    different = {cell for cell in column.sample if has_words(cell)}
    is_filled = 2 * column.is_missing.sum() < len(column.lines)
    return bool(is_filled and 2 * len(different) > len(column.sample))


def _values_of(column: Column) -> list[str]:
    return [label_text(cell.strip()) for cell in column.texts.to_pylist()]


def _listed(columns: dict[str, Column]) -> str:
    return ", ".join(column.name for column in columns.values())
