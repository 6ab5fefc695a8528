"""Reads the tables of one command. They get their channels and their rate together."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fastcl._progress import progress
from fastcl.data._files import reading
from fastcl.data.edge_impulse import label_in_name
from fastcl.data.folders import Entry
from fastcl.data.notes import Note, some_of
from fastcl.data.rates import SAME_RATE, Period, rate_ratio
from fastcl.data.recordings import Recordings, TableOptions
from fastcl.data.samples import DataError, NoTable
from fastcl.data.tables.clocks import has_clock_name
from fastcl.data.tables.counters import counters_in
from fastcl.data.tables.files import TableFile
from fastcl.data.tables.joining import JOIN_HINT, check_apart, joined_table
from fastcl.data.tables.table import Codes, Table
from fastcl.data.tables.timed import Timed
from fastcl.data.tables.windows import samples_of


@dataclasses.dataclass
class _Opened:
    entry: Entry
    file: TableFile
    content: Table | Recordings | DataError


def read_tables(
    entries: Sequence[Entry], options: TableOptions, needs_labels: bool, notes: list[Note]
) -> dict[Path, Recordings]:
    """By file, or with `join` by folder. What concerns no single one is added to `notes`."""
    shown = progress("Reading files", entries) if len(entries) > 1 else entries
    opened = [_opened(entry, options, needs_labels) for entry in shown]
    opened = _without_notes(opened, options, notes)
    for each in opened:
        if isinstance(each.content, DataError):
            raise DataError(f"{each.entry.path}: {each.content}")
    parts = {o.entry.path: o.content for o in opened if isinstance(o.content, Recordings)}
    tables = {o.entry.path: o.content for o in opened if isinstance(o.content, Table)}
    if not tables:
        return parts
    _check_ignored(tables, options)

    labels = {each.entry.path: _label_of(each.entry, options) for each in opened}
    by_folder: dict[Path, dict[Path, Table]] = {}
    for path, table in tables.items():
        by_folder.setdefault(path.parent, {})[path] = table
    if options.join:
        labels = {folder: labels[next(iter(files))] for folder, files in by_folder.items()}
        tables = {folder: joined_table(files, options) for folder, files in by_folder.items()}
    elif options.join is None:
        for files in by_folder.values():
            check_apart(files)
    return parts | _cut(tables, labels, options, needs_labels, notes)


def _opened(entry: Entry, options: TableOptions, needs_labels: bool) -> _Opened:
    options = dataclasses.replace(options, default_label=_label_of(entry, options))
    if options.join:  # The channels have their files' names only once those are joined.
        options = dataclasses.replace(options, channels=None)
    file = TableFile(entry.path, options)
    try:
        content = file.read(needs_labels)
    except DataError as error:
        return _Opened(entry, file, error.with_traceback(None))
    except OSError as error:
        raise DataError(f"{entry.path}: {(error.strerror or 'cannot be read').lower()}") from None
    if entry.spans and isinstance(content, Table):
        content = dataclasses.replace(content, labels=_labels_of_spans(entry, len(content)))
    return _Opened(entry, file, content)


def _label_of(entry: Entry, options: TableOptions) -> str | None:
    in_name = label_in_name(entry.path) if entry.path.suffix.lower() == ".json" else None
    return entry.label or options.default_label or in_name


def _labels_of_spans(entry: Entry, rows: int) -> Codes:
    names = ["", *sorted({span.label for span in entry.spans})]
    codes = np.zeros(rows, np.int32)
    for span in entry.spans:
        codes[span.first : span.last + 1] = names.index(span.label)
    return Codes(codes, names)


def _without_notes(
    opened: list[_Opened], options: TableOptions, notes: list[Note]
) -> list[_Opened]:
    """A file in a folder is notes if it has no table, or one with neither channels nor a clock.

    Only a class that has data can have such tables, so that no class is lost whole.
    """
    with_table = [each for each in opened if each.entry.is_named or _has_table(each, options)]
    tables = [each.content for each in with_table if isinstance(each.content, Table)]
    largest = max(tables, key=lambda table: table.values.size, default=None)
    channels = (largest.channels if largest else ()) if options.join else options.channels
    wanted = {name.casefold() for name in channels or (largest.channels if largest else ())}

    is_data = [each.entry.is_named or _is_data(each, wanted) for each in with_table]
    taught = {each.entry.label for each, flag in zip(with_table, is_data, strict=True) if flag}
    kept = [
        each
        for each, flag in zip(with_table, is_data, strict=True)
        if flag or each.entry.label not in taught
    ]
    kept_paths = {each.entry.path for each in kept}
    if skipped := [each.entry.path for each in opened if each.entry.path not in kept_paths]:
        notes.append(Note(f"{len(skipped):,} files hold no data: {some_of(skipped, 4)}."))
    return kept


def _has_table(opened: _Opened, options: TableOptions) -> bool:
    layout = opened.file.layout
    is_prose = layout is not None and layout.header is None and layout.share_of_words > 0.5
    is_read_by_names = bool(options.names) and isinstance(opened.content, Table)
    return not isinstance(opened.content, NoTable) and (not is_prose or is_read_by_names)


def _is_data(opened: _Opened, channels: set[str]) -> bool:
    content, layout = opened.content, opened.file.layout
    if layout is None or isinstance(content, Recordings):
        return True
    if layout.header is None:  # A list of numbered classes has a word in each row.
        names = content.channels if isinstance(content, Table) else ()
        return layout.share_of_words < 0.5 or not channels.isdisjoint(map(str.casefold, names))
    if channels & {name.casefold() for name in layout.header}:
        return True
    has_clock = isinstance(content, Table) and content.clock is not None
    return (has_clock or any(map(has_clock_name, layout.header))) and len(layout.sample) > 2


def _check_ignored(tables: Mapping[Path, Table], options: TableOptions) -> None:
    """Some file must have each column that the user has named."""
    if "ignore" not in options.required or options.join:
        return
    names = dict.fromkeys(name for table in tables.values() for name in table.names or ())
    for name in options.ignore or ():
        if name.casefold() not in map(str.casefold, names):
            raise DataError(
                f"{next(iter(tables))}: has no column {name!r}; it has {', '.join(names)}"
            )


def _cut(
    tables: Mapping[Path, Table],
    labels: Mapping[Path, str | None],
    options: TableOptions,
    needs_labels: bool,
    notes: list[Note],
) -> dict[Path, Recordings]:
    every: dict[Path, Timed] = {}
    for path, table in tables.items():
        with reading(path):
            every[path] = Timed(table, options)
    first_path, first = next(iter(tables.items()))
    channels = [*(options.channels or _channels_of(first_path, [*every.values()], notes))]
    period = options.period or _slowest([*every.values()])

    parts = {}
    for path, timed in every.items():
        try:
            timed.table = timed.table.with_channels(channels)
        except DataError as error:
            has_sibling = any(other.parent == path.parent for other in every if other != path)
            may_join = has_sibling and timed.table.clock and not options.join
            hint = f". Its folder has other files; {JOIN_HINT}" if may_join else ""
            raise DataError(f"{path}: {error}{hint}") from None
        of_file = dataclasses.replace(options, period=period, default_label=labels[path])
        with reading(path):
            part = samples_of(timed, of_file, needs_labels)
        clock = first.clock.name if first.clock else None
        parts[path] = dataclasses.replace(part, period=period, names=first.names, clock=clock)
    return parts


def _channels_of(path: Path, tables: list[Timed], notes: list[Note]) -> list[str]:
    """Those of the first table, less the counters."""
    counters = counters_in(tables)
    listed = ", ".join(counters)
    channels = [name for name in tables[0].table.channels if name not in counters]
    if not channels:
        raise DataError(
            f"{path}: has no column of numbers but {listed}, which counts up in every recording; "
            "to read that, name it with --channels"
        )
    if counters:
        notes.append(
            Note(
                f"These columns count up in every recording, and were left out: {listed}. To read "
                "one, name it in --channels, or in --time if it is a clock."
            )
        )
    return channels


def _slowest(tables: list[Timed]) -> Period | None:
    """The first steady rate, unless another is clearly slower. Faster data can be resampled."""
    slowest = None
    for timed in tables:
        if timed.is_steady and (not slowest or rate_ratio(timed.period, slowest) < 1 / SAME_RATE):
            slowest = timed.period
    return slowest
