"""Cuts a table's rows into sequences: one for each id, or windows within each recording."""

from itertools import pairwise
from typing import Any

import numpy as np

from fastcl.data import _clocks
from fastcl.data._columns import Columns
from fastcl.data._labels import Array
from fastcl.data._text import notes_on_gaps, without_gaps
from fastcl.data.recordings import Period, Recordings, TableOptions, are_one_rate, rate_ratio
from fastcl.data.samples import DataError

_NO_LABEL = {"na", "n/a", "#n/a", "nan"}
_MOST_THINNING = 10  # for a clock with no unit, which may be of another kind


def recordings_of(table: Columns, options: TableOptions, needs_labels: bool) -> Recordings:
    cells, notes, window = table.cells, table.notes, options.window
    channels = [cells.header[column] for column in table.channels]
    values, names = cells.numbers(table.channels, table.mark), _label_names(table, options)
    if needs_labels and "label" not in table.roles and not options.default_label:
        raise DataError(
            "has no column called label; name the one that holds the classes with --label, or the "
            "file's class with --class"
        )
    if options.rows_are_samples and not window and "id" not in table.roles:
        return _row_by_row(table, values, names, needs_labels)

    if not window and "id" not in table.roles and len({*table.label_names} - {""}) > 1:
        raise DataError(
            "has several labels and no id, so it is one continuous recording; name that column "
            "with --id, cut it with --window, or pass --method features for a sample a row"
        )
    groups, usual, period = _timed(table, window)
    thinning = thinning_for(period, options.period)
    parts: list[tuple[Array, ...]] = []
    filled_in = ended = 0
    for name, rows in zip(table.id_names, groups, strict=True):
        try:
            frames, gaps = without_gaps(values[rows], channels)
        except DataError as error:
            raise DataError(f"the id {name!r} {error}" if name else str(error)) from None
        steps = np.diff(table.clock.times[rows[: len(frames)]]) if table.clock else np.empty(0)
        ends = np.flatnonzero(_clocks.ends(steps, usual) if window else steps < 0) + 1
        filled_in, ended = filled_in + gaps, ended + len(ends)
        bounds = [0, *ends[: len(ends) * bool(window)], len(frames)]
        for first, end in pairwise(bounds):
            places = np.arange(first, end)
            parts.append(_thinned(frames[first:end], rows[places], places, thinning))
    del values
    frames, rows, places = map(np.concatenate, zip(*parts, strict=True))
    firsts = np.cumsum([0, *(len(part[0]) for part in parts)])
    del parts

    if window:
        starts, labels = _windows(table.labels[rows], firsts, names, options, needs_labels)
        lengths = np.full(len(starts), window)
        if left_out := len(rows) - np.diff(starts, append=np.inf).clip(max=window).sum():
            notes.append(f"{left_out:,.0f} of {len(rows):,} rows fall in no window.")
    else:
        starts, lengths = firsts[:-1], np.diff(firsts)
        pairs = zip(table.id_names, groups, strict=True)
        labels = [
            _label_of(name, {names[c] for c in {*table.labels[own].tolist()}}, needs_labels)
            for name, own in pairs
        ]
    if ended:
        effect = "No window spans those." if window else "The rows stay in the file's order."
        notes.append(f"The clock restarts{' or pauses' * bool(window)} {ended:,} times. {effect}")
    if thinning != 1:
        notes.append(f"It was resampled, since its rate is {thinning:.3g} times the model's.")

    keys: dict[str, list[Any]] = {}
    if "id" in table.roles:
        keys["id"] = [table.id_names[code] for code in table.ids[rows[starts]].tolist()]
    if window:
        keys["start"] = places[starts].tolist()
    if window and table.clock:
        keys["time"] = cells.texts_at(table.clock.column, rows[starts])
    said = (*notes, *notes_on_gaps(filled_in))
    return Recordings(frames, starts, lengths, labels, keys, channels, said, period)


def thinning_for(period: Period | None, wanted: Period | None) -> float:
    """The rows of a file for each frame of the model. Slower data lacks detail, and is refused."""
    if not (period and wanted) or are_one_rate(period, wanted):
        return 1
    ratio = rate_ratio(period, wanted)
    if ratio < 1 or (ratio > _MOST_THINNING and not period[1]):
        raise DataError(rate_problem(period, wanted))
    return ratio


def rate_problem(period: Period, wanted: Period) -> str:
    ours, theirs = (f"{step:.4g} {unit}".strip() for step, unit in (period, wanted))
    return (
        f"has another sampling rate, with a row every {ours} where the model has one every "
        f"{theirs}; record at that rate, or pass its clock to --ignore"
    )


def usual_step(table: Columns, steps: Array, window: int | None) -> float:
    return _clocks.usual_step(steps, min((window or 32) // 4, 8)) if table.clock else np.inf


def _timed(table: Columns, window: int | None) -> tuple[list[Array], float, Period | None]:
    """The rows of each id in order, the clock's usual step, and its period."""
    clock, lines = table.clock, table.cells.lines
    groups = np.split(table.by_id, np.bincount(table.ids).cumsum()[:-1])
    if clock is None:
        if (apart := np.flatnonzero(np.diff(table.follows, axis=0)[0] > 1)).size:
            row = table.follows[1, apart[0]]
            raise DataError(
                f"line {lines[row]}: the id {table.id_names[table.ids[row]]!r} comes back, and no "
                "column gives the order of its rows; name one with --time"
            )
        return groups, np.inf, None
    steps = np.subtract(*clock.times[table.follows[::-1]])
    is_shuffled = 4 * (steps < 0).sum() > (steps > 0).sum()
    if (steps < 0).any() or clock.other is not None:
        usual = _clocks.usual_step(steps, 1)
        groups = [_clocks.in_order(clock, rows, usual, is_shuffled, lines) for rows in groups]
        steps = np.concatenate([np.diff(clock.times[rows]) for rows in groups])
    usual = usual_step(table, steps, window)
    period = _clocks.period_of(steps, usual)
    return groups, usual, (period, clock.unit) if period else None


def _thinned(frames: Array, rows: Array, places: Array, ratio: float) -> tuple[Array, ...]:
    if ratio == 1:
        return frames, rows, places
    steps = np.arange(len(frames))
    wanted = np.arange(0, len(frames) - 0.5, ratio)
    nearest = wanted.round().astype(int).clip(max=len(frames) - 1)
    frames = np.stack([np.interp(wanted, steps, channel) for channel in frames.T], 1)
    return frames, rows[nearest], places[nearest]


def _label_names(table: Columns, options: TableOptions) -> list[str | None]:
    """NA is a missing label, as R and pandas write one, unless it is all that some id has."""
    if table.label_names == [""]:
        return [options.default_label]
    names: list[str | None] = [name or None for name in table.label_names]
    for code, name in enumerate(table.label_names):
        if name.lower() in _NO_LABEL:
            is_own = table.labels == code
            is_other = ~is_own & np.array([*map(bool, names)])[table.labels]
            # With no ids, the rows of a whole recording have one.
            if np.isin(table.ids[is_own], table.ids[is_other]).all():
                names[code] = None
                table.notes.append(f"{is_own.sum():,} rows have {name} for a label, which is none.")
    return names


def _row_by_row(
    table: Columns, values: Array, names: list[str | None], needs_labels: bool
) -> Recordings:
    cells, labels = table.cells, [names[code] for code in table.labels.tolist()]
    channels = [cells.header[column] for column in table.channels]
    for row, column in np.argwhere(np.isnan(values))[:1]:
        raise DataError(f"line {cells.lines[row]}: has no value for {channels[column]!r}")
    if needs_labels and None in labels:
        raise DataError(f"line {cells.lines[labels.index(None)]}: has no label")
    starts = np.arange(len(values))
    return Recordings(values, starts, np.ones_like(starts), labels, {}, channels, (*table.notes,))


def _windows(
    codes: Array, firsts: Array, names: list[str | None], options: TableOptions, needs_labels: bool
) -> tuple[Array, list[str | None]]:
    """Their starts and labels. To be learned, a window must lie within one label."""
    window: Any = options.window
    changes = np.flatnonzero(np.diff(codes)) + 1
    bounds = np.union1d(firsts, changes) if needs_labels else firsts
    runs = [
        np.arange(first, end - window + 1, options.hop or window)
        for first, end in pairwise(bounds.tolist())
        if end - first >= window and (names[codes[first]] or not needs_labels)
    ]
    starts = np.concatenate([firsts[:0], *runs])
    is_pure = changes.searchsorted(starts, "right") == changes.searchsorted(starts + window)
    pairs = zip(codes[starts].tolist(), is_pure.tolist(), strict=True)
    return starts, [names[code] if pure else None for code, pure in pairs]


def _label_of(name: str, labels: set[str | None], needs_labels: bool) -> str | None:
    """A whole sequence may have its label on just one of its rows."""
    found = sorted(label for label in labels if label)
    if len(found) > 1:
        raise DataError(
            f"the id {name!r} has the labels {found[0]!r} and {found[1]!r}; give each sequence "
            "its own id, or cut them with --window"
        )
    if not found and needs_labels:
        raise DataError(f"the id {name!r} has no label" if name else "has no label")
    return found[0] if found else None
