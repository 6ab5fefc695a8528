"""Cuts a table into samples: one for each recording, or windows within each."""

from itertools import pairwise
from typing import Any

import numpy as np

from fastcl.data._labels import Array
from fastcl.data.notes import Note, some_of
from fastcl.data.recordings import Recordings, TableOptions
from fastcl.data.samples import DataError
from fastcl.data.tables import pace
from fastcl.data.tables.resampling import notes_on_rate, resampled, rows_per_frame
from fastcl.data.tables.rows import EMPTY, GAPS, Rows, without_gaps
from fastcl.data.tables.table import Table
from fastcl.data.tables.timed import Timed

_NO_LABEL = {"na", "n/a", "#n/a", "nan"}


def samples_of(timed: Timed, options: TableOptions, needs_labels: bool) -> Recordings:
    """`timed.table` must have the model's channels."""
    table, window = timed.table, options.window
    if needs_labels and table.labels is None and not options.default_label:
        raise DataError(
            "has no column called label; name the one that holds the classes with --label, or the "
            "file's class with --class, or keep a folder for each class"
        )
    notes = [*table.notes]
    codes, names = _labels_of(table, options, notes)
    if timed.is_row_by_row:
        return _row_by_row(table, codes, names, notes, needs_labels)

    _check_every_channel(table, window)
    rows = timed.rows._replace(values=table.values[timed.rows.source])
    rows = without_gaps(rows, timed.events)
    ratio = rows_per_frame(timed.period_beside(options.period, window), options.period)
    notes += [*timed.events.notes(), *notes_on_rate(timed.period, options.period, ratio)]
    bounds = np.r_[np.flatnonzero(rows.is_first), len(rows.source)]
    if not window:  # A sequence may have its label on just one row, which resampling could lose.
        labels = _labels_of_recordings(table, rows, bounds, codes, names, needs_labels)
    if ratio != 1 and len(rows.source):
        parts = [resampled(rows.take(slice(*ends)), ratio) for ends in pairwise(bounds)]
        bounds = np.cumsum([0, *(len(part.source) for part in parts)])
        rows = Rows(*map(np.concatenate, zip(*parts, strict=True)))

    if window:
        if needs_labels:
            bounds = np.union1d(bounds, np.flatnonzero(np.diff(codes[rows.source])) + 1)
        starts, labels = _windows(codes[rows.source], bounds, names, options, needs_labels)
        lengths = np.full(len(starts), window)
        notes += _notes_on_leftovers(len(rows.source), starts, window)
        lost = [*map(repr, sorted({*filter(None, names)} - {*labels}))]
        if needs_labels and labels and lost:
            notes.append(Note(f"These labels never last for a whole window: {some_of(lost, 5)}."))
    else:
        starts, lengths = bounds[:-1], np.diff(bounds)
    if not len(starts) and timed.events.counts()[GAPS]:
        gappiest = table.channels[np.isnan(table.values).sum(0).argmax()]
        notes.append(Note(f"The channel {gappiest!r} has the most gaps; --ignore leaves it out."))

    firsts = rows.source[starts]
    keys: dict[str, list[Any]] = {}
    if table.ids:
        keys["id"] = table.ids.at(firsts)
    if window or (table.ids is None and len(starts) > 1):
        keys["start"] = rows.places[starts].tolist()
    if "start" in keys and table.clock:
        keys["time"] = table.clock.texts_at(firsts)
    return Recordings(
        rows.values,
        starts,
        lengths,
        labels,
        keys,
        table.channels,
        remarks=tuple(notes),
        recordings=bounds.searchsorted(starts, "right"),
        groups=table.groups and table.groups.at(firsts),
        is_cut=np.full(len(starts), bool(window)),
    )


def _check_every_channel(table: Table, window: int | None) -> None:
    """A sample that the user has named by its id must not vanish."""
    is_missing = np.isnan(table.values)
    if not is_missing.any():
        return
    ids = None if window else table.ids
    codes = ids.codes if ids else np.zeros(len(table), int)
    for channel, gaps in zip(table.channels, is_missing.T, strict=True):
        known = np.bincount(codes, ~gaps)
        if not known.all():
            subject = f"the id {ids.names[known.argmin()]!r} " if ids else ""
            raise DataError(f"{subject}has no value for the channel {channel!r}")


def _labels_of(
    table: Table, options: TableOptions, notes: list[Note]
) -> tuple[Array, list[str | None]]:
    """Each row's place among the labels. NA is none, unless it is all that some id has."""
    if table.labels is None or table.labels.names == [""]:
        return np.zeros(len(table), np.int32), [options.default_label]
    codes = table.labels.codes
    ids = table.ids.codes if table.ids else np.zeros(len(table), np.int32)
    names: list[str | None] = [name or None for name in table.labels.names]
    for code, name in enumerate(table.labels.names):
        if name.lower() in _NO_LABEL:
            is_other = (codes != code) & np.array([*map(bool, names)])[codes]
            if np.isin(ids[codes == code], ids[is_other]).all():
                names[code] = None
                text = f"{{:,}} rows have {name} for a label, which is none."
                notes.append(Note(text, (int((codes == code).sum()),)))

    if table.ids is None:  # A row with no value at all is a gap within its label.
        is_gap = np.isnan(table.values).all(1) & np.array([not name for name in names])[codes]
        codes = codes[np.arange(len(codes)) - pace.run_lengths(is_gap)] if is_gap.any() else codes
    return codes, names


def _row_by_row(
    table: Table, codes: Array, names: list[str | None], notes: list[Note], needs_labels: bool
) -> Recordings:
    rows = np.flatnonzero(~np.isnan(table.values).all(1))
    if empty := len(table) - len(rows):
        notes.append(Note(EMPTY, (empty,)))
    values, lines = table.values[rows], table.lines[rows]
    labels = [names[code] for code in codes[rows].tolist()]
    for row, column in np.argwhere(np.isnan(values))[:1]:
        raise DataError(f"line {lines[row]}: has no value for {table.channels[column]!r}")
    if needs_labels and None in labels:
        raise DataError(f"line {lines[labels.index(None)]}: has no label")
    starts = np.arange(len(values))
    groups = table.groups and table.groups.at(rows)
    lengths = np.ones_like(starts)
    return Recordings(
        values, starts, lengths, labels, {}, table.channels, remarks=tuple(notes), groups=groups
    )


def _windows(
    codes: Array, bounds: Array, names: list[str | None], options: TableOptions, needs_labels: bool
) -> tuple[Array, list[str | None]]:
    """Their starts, and their labels where all of their rows have one."""
    window: Any = options.window
    runs = [
        np.arange(first, end - window + 1, options.hop or window)
        for first, end in pairwise(bounds.tolist())
        if end - first >= window and (names[codes[first]] or not needs_labels)
    ]
    starts = np.concatenate([bounds[:0], *runs])
    changes = np.flatnonzero(np.diff(codes)) + 1
    is_pure = changes.searchsorted(starts, "right") == changes.searchsorted(starts + window)
    pairs = zip(codes[starts].tolist(), is_pure.tolist(), strict=True)
    return starts, [names[code] if pure else None for code, pure in pairs]


def _notes_on_leftovers(count: int, starts: Array, window: int) -> list[Note]:
    if not len(starts):
        return [Note("No window was cut from {:,} rows.", (count,))]
    left_out = count - int(np.diff(starts, append=np.inf).clip(max=window).sum())
    return [Note("{:,} of {:,} rows fall in no window.", (left_out, count))] if left_out else []


def _labels_of_recordings(
    table: Table,
    rows: Rows,
    bounds: Array,
    codes: Array,
    names: list[str | None],
    needs_labels: bool,
) -> list[str | None]:
    """A recording with no label of its own has that of its id, or of its file."""

    def found_in(index: Array) -> list[str]:
        return [name for code in np.unique(codes[index]).tolist() if (name := names[code])]

    ids = table.ids.codes if table.ids else np.zeros(len(table), np.int32)
    rows_of_ids = np.split(ids.argsort(kind="stable"), np.bincount(ids).cumsum()[:-1])
    of_ids = [*map(found_in, rows_of_ids)]
    labels: list[str | None] = []
    for first, end in pairwise(bounds.tolist()):
        code = ids[rows.source[first]]
        found = of_ids[code]
        if len(found) > 1:
            found = found_in(rows.source[first:end]) or found
        subject = f"the id {table.ids.names[code]!r} " if table.ids else ""
        if len(found) > 1 and table.ids:
            raise DataError(
                f"{subject}has the labels {found[0]!r} and {found[1]!r}; give each sequence its "
                "own id, or cut them with --window"
            )
        if len(found) > 1:
            raise DataError(
                "has several labels and no id, so it is one continuous recording; name that column "
                "with --id, cut it with --window, or pass --method features for a sample a row"
            )
        if not found and needs_labels:
            raise DataError(f"{subject}has no label")
        labels.append(found[0] if found else None)
    return labels
