"""The sequences of a user's files in any format, and the options for reading them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fastcl._checks import SettingError, checked_count
from fastcl.data._labels import Array
from fastcl.data.samples import DataError
from fastcl.data.sequences import Sequences

TABLES = ".csv", ".tsv", ".txt"
Period = tuple[float, str]  # the time from one frame to the next, and its unit if that is known
_SAME_RATE = 1.15
_MOST_COPIED = 2**30  # bytes


@dataclasses.dataclass(frozen=True)
class TableOptions:
    id: str | None = None
    time: str | None = None
    label: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    window: int | None = None
    hop: int | None = None
    channels: Sequence[str] | None = None  # By default, every other column of numbers.
    ignore: Sequence[str] | None = None
    names: Sequence[str] | None = None  # of the columns, for a file with no header
    period: Period | None = None  # that the data must have
    default_label: str | None = None  # for a file with none
    rows_are_samples: bool = False
    required: Sequence[str] = ()  # Of id, time, label and ignore, those that must be there.

    def after(self, data: "Recordings") -> "TableOptions":
        """For files that must agree with these."""
        return dataclasses.replace(
            self,
            channels=self.channels or data.channels,
            names=self.names or data.names,
            period=self.period or data.period,
        )


def checked_options(given: Mapping[str, Any], known: Mapping[str, Any]) -> TableOptions:
    """The columns that are `given` must be there, unlike those that are only `known`."""
    required = [role for role in ("id", "time", "label", "ignore") if role in given]
    options = TableOptions(**{**known, **given}, required=required)
    if options.hop and not options.window:
        raise SettingError("--hop needs --window")
    for name in given.keys() & {"window", "hop"}:
        checked_count(name, given[name])
    return options


@dataclasses.dataclass(frozen=True)
class Recordings:
    """Sequences are stretches of `frames`, so windows that overlap take no more memory."""

    frames: Array  # [F, D]
    starts: Array
    lengths: Array
    labels: Sequence[str | None]  # None where a sequence has none
    keys: Mapping[str, list[Any]] = dataclasses.field(default_factory=dict)  # where each one is
    channels: list[str] | None = None
    notes: tuple[str, ...] = ()
    period: Period | None = None
    names: list[str] | None = None  # that were given to columns with no header

    def series(self, rows: Any = slice(None)) -> list[Array]:
        spans = zip(self.starts[rows].tolist(), self.lengths[rows].tolist(), strict=True)
        return [self.frames[start : start + length] for start, length in spans]

    def check_copy(self) -> None:
        """For work that needs all sequences at once."""
        size = int(self.lengths.sum()) * self.frames[0].nbytes
        if size > max(_MOST_COPIED, self.frames.nbytes):
            raise DataError(
                f"the windows would take {size:,} bytes together, and the limit for this method is "
                f"{_MOST_COPIED:,}; raise --hop"
            )

    def sequences(self) -> Sequences:
        """With no labels of their own."""
        self.check_copy()
        frames, lengths = map(torch.from_numpy, (np.concatenate(self.series()), self.lengths))
        return Sequences(frames, lengths, 0 * lengths)

    def outline(self) -> Sequences:
        """Their shapes alone."""
        lengths = torch.from_numpy(self.lengths)
        return Sequences(torch.from_numpy(self.frames[:0].copy()), lengths, lengths)


def rate_ratio(period: Period | None, wanted: Period | None) -> float:
    """The first rate over the second, or 1 if their clocks cannot be compared."""
    if not (period and wanted and period[1] == wanted[1]):
        return 1
    ratio = wanted[0] / period[0]
    # Clocks with no unit may count in seconds and in milliseconds.
    return ratio if period[1] else ratio / 1000 ** round(math.log(ratio, 1000))


def are_one_rate(*periods: Period | None) -> bool:
    return 1 / _SAME_RATE < rate_ratio(*periods) < _SAME_RATE


def joined(parts: Mapping[str, Recordings]) -> Recordings:
    """Those of several files, by their names."""
    (name, first), every = next(iter(parts.items())), parts.values()
    for other, part in parts.items():
        if (width := part.frames.shape[1]) != first.frames.shape[1]:
            raise DataError(
                f"{other}: has {width} features, and {name} has {first.frames.shape[1]}"
            )
    offsets = np.cumsum([0, *(len(part.frames) for part in every)])
    keys = {"file": [name for name, part in parts.items() for _ in part.labels]}
    for key in dict.fromkeys(key for part in every for key in part.keys):
        keys[key] = [v for part in every for v in part.keys.get(key, len(part.labels) * [None])]

    owners: dict[str, list[str]] = {}
    for name, part in parts.items():
        for note in part.notes:
            owners.setdefault(note, []).append(name)
    notes = [
        note if len(names) == len(parts) else f"{names[0]}{_others(names)}: {note}"
        for note, names in owners.items()
    ]
    return Recordings(
        np.concatenate([part.frames for part in every]),
        np.concatenate(
            [part.starts + offset for part, offset in zip(every, offsets, strict=False)]
        ),
        np.concatenate([part.lengths for part in every]),
        [label for part in every for label in part.labels],
        keys,
        next((part.channels for part in every if part.channels), None),
        tuple(notes),
        next((part.period for part in every if part.period), None),
        next((part.names for part in every if part.names), None),
    )


def _others(names: list[str]) -> str:
    return f" and {len(names) - 1:,} more" if names[1:] else ""
