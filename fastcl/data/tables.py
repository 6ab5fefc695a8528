"""Reads sequences from a table with one row per frame, or from UCR's, with one row per series."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fastcl.data._cells import Cells
from fastcl.data._labels import Array, label_order, label_text
from fastcl.data._text import notes_on_gaps, read_text, without_gaps
from fastcl.data.recordings import Recordings, TableOptions
from fastcl.data.samples import DataError


def read_table(path: Path, options: TableOptions, needs_labels: bool) -> Recordings:
    roles = {role: (getattr(options, role) or role).casefold() for role in ("id", "time", "label")}
    cells = Cells(read_text(path), roles.values(), options.decimal)
    notes = (
        [f"{cells.skipped} lines above the data were taken for titles."] if cells.skipped else []
    )
    if cells.header is not None:
        return _Frames(cells, cells.header, roles, options, notes).recordings(needs_labels)
    if path.suffix.lower() == ".csv":
        raise DataError(
            "has no header; name the columns in its first row, or call it .txt if each row is a "
            "label and then one series"
        )
    series, gaps = [], 0
    for line, row in zip(
        cells.body.index, cells.numbers([*cells.body.columns[1:]] or [0]), strict=True
    ):
        if cells.body.shape[1] < 2 or np.isnan(row).all() or not cells.body[0][line]:
            raise DataError(f"line {line}: must have a label, and then a series")
        filled, count = without_gaps(row[:, None])
        series.append(filled)
        gaps += count
    labels = [label_text(label) for label in cells.body[0]]
    return Recordings.of(series, labels, notes=(*notes, *notes_on_gaps(gaps)))


class _Frames:
    """A table with one row per frame."""

    def __init__(
        self,
        cells: Cells,
        header: list[str],
        roles: dict[str, str],
        options: TableOptions,
        notes: list[str],
    ) -> None:
        self._cells, self._header, self._options, self._notes = cells, header, options, notes
        self._names = [name.casefold() for name in header]
        if repeated := [name for name in self._names if name and self._names.count(name) > 1]:
            raise DataError(f"has two columns called {repeated[0]!r}")
        self._roles = {
            role: self._names.index(name) for role, name in roles.items() if name in self._names
        }
        for role in roles.keys() - self._roles.keys():
            if role in options.required:
                raise DataError(
                    f"has no column {getattr(options, role)!r}; it has {', '.join(header)}"
                )

    def recordings(self, needs_labels: bool) -> Recordings:
        window, columns = self._options.window, self._channel_columns()
        if needs_labels and "label" not in self._roles:
            raise DataError(
                "has no column called label; name the one that holds the classes with --label"
            )
        if "id" not in self._roles and not window:
            raise DataError(
                "has no column called id, so it is one continuous recording; name that column with "
                "--id, or cut the recording with --window"
            )
        channels = [self._header[column] for column in columns]
        values = self._cells.numbers(columns)
        labels, times = self._texts("label", label_text), self._texts("time", str)
        series, own_labels, gaps, left_out = [], [], 0, 0
        keys: dict[str, list[Any]] = {"id": [], "start": [], "time": []}
        for name, rows in self._in_order().items():
            try:
                filled, count = without_gaps(values[rows], channels)
            except DataError as error:
                raise DataError(f"the id {name!r} {error}" if name else str(error)) from None
            rows, gaps = rows[: len(filled)], gaps + count
            cuts = self._windows(labels[rows], needs_labels) if window else [slice(0, len(rows))]
            left_out += len(rows) - len({row for cut in cuts for row in range(cut.start, cut.stop)})
            for cut in cuts:
                series.append(filled[cut])
                own_labels.append(self._label_of(labels[rows[cut]], name, needs_labels))
                for key, value in zip(keys, (name, cut.start, times[rows[cut.start]]), strict=True):
                    keys[key].append(value)
        if not series:
            raise DataError(
                f"has no {window} rows in a row{' with one label' * needs_labels}, so no window"
            )
        if left_out:
            self._notes.append(f"{left_out:,} of {len(values):,} rows fall in no window.")
        is_shown = {
            "id": "id" in self._roles,
            "start": window,
            "time": window and "time" in self._roles,
        }
        keys = {key: own for key, own in keys.items() if is_shown[key]}
        return Recordings.of(
            series, own_labels, keys, channels, (*self._notes, *notes_on_gaps(gaps))
        )

    def _channel_columns(self) -> list[int]:
        cells, wanted = self._cells, self._options.channels
        others = [
            column for column in range(len(self._names)) if column not in self._roles.values()
        ]
        for column in others:
            if column and not self._names[column] and not cells.is_blank(column):
                line = (cells.body[column] != "").idxmax()
                raise DataError(
                    f"line {line}: has a value in column {column + 1}, which has no name"
                )
        # Pandas writes its row numbers with no name, and then reads them as "Unnamed: 0".
        named = [column for column in others if self._names[column] not in ("", "unnamed: 0")]
        if wanted is None:
            chosen = [column for column in named if cells.is_numeric(column)]
        elif missing := [name for name in wanted if name.casefold() not in self._names]:
            raise DataError(
                f"lacks the channel {missing[0]!r}; the model reads {', '.join(wanted)}"
            )
        else:
            chosen = [self._names.index(name.casefold()) for name in wanted]
        if not chosen:
            raise DataError("has no column of numbers to read as a channel")
        if unread := [
            self._header[c] or "the first"
            for c in others
            if c not in chosen and (self._header[c] or not cells.is_blank(c))
        ]:
            self._notes.append(f"These columns were not read: {', '.join(unread)}.")
        return chosen

    def _texts(self, role: str, normalise: Any) -> Array:
        if role not in self._roles:
            return np.full(len(self._cells.body), "", object)
        cells = self._cells.body[self._roles[role]]
        return cells.map({text: normalise(text) for text in cells.unique()}).to_numpy(object)

    def _in_order(self) -> dict[str, Array]:
        """The rows of each id in the order of time, and the ids in theirs."""
        ids, lines = self._texts("id", label_text), self._cells.body.index
        if "id" in self._roles and (ids == "").any():
            raise DataError(f"line {lines[(ids == '').argmax()]}: has no id")
        groups = pd.Series(ids).groupby(ids).indices
        readings = self._cells.times(self._roles["time"]) if "time" in self._roles else []
        ordered = {}
        for name in sorted(groups, key=label_order):
            rows = ordered[name] = groups[name]
            if not readings and (gaps := np.flatnonzero(np.diff(rows) > 1)).size:
                raise DataError(
                    f"line {lines[rows[gaps[0] + 1]]}: the id {name!r} comes back, and no column "
                    "gives the order of its rows; name one with --time"
                )
            for index, times in enumerate(readings):
                order = rows[times[rows].argsort(kind="stable")]
                if index and (order != ordered[name]).any():
                    raise DataError(
                        "its dates could start with the day or the month; write them as 2024-12-31"
                    )
                ties = np.flatnonzero(times[order][1:] == times[order][:-1])
                # A coarse clock is fine if it never goes back.
                if ties.size and (order != rows).any():
                    raise DataError(
                        f"line {lines[order[ties[0] + 1]]}: repeats the time of line "
                        f"{lines[order[ties[0]]]}, and the rows are not in order; give each "
                        "recording its own id"
                    )
                ordered[name] = order
        return ordered

    def _windows(self, labels: Array, needs_labels: bool) -> list[slice]:
        """To be learned, a window must lie within one label."""
        window: Any = self._options.window
        changes: Any = np.flatnonzero(labels[1:] != labels[:-1]) + 1 if needs_labels else []
        runs = zip([0, *changes], [*changes, len(labels)], strict=True)
        return [
            slice(start, start + window)
            for first, end in runs
            if labels[first] or not needs_labels
            for start in range(first, end - window + 1, self._options.hop or window)
        ]

    def _label_of(self, labels: Array, name: str, needs_labels: bool) -> str | None:
        """A whole sequence may have its label on just one of its rows."""
        found = sorted({*labels} if self._options.window else {*labels} - {""})
        if len(found) > 1 and not self._options.window:
            raise DataError(
                f"the id {name!r} has the labels {found[0]!r} and {found[1]!r}; give each sequence "
                "its own id, or cut them with --window"
            )
        if not found and needs_labels:
            raise DataError(f"the id {name!r} has no label")
        return found[0] if len(found) == 1 and found[0] else None
