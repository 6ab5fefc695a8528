"""The sequences of a user's files in any format, and the options for reading them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from fastcl._checks import checked_positive
from fastcl._errors import SettingError
from fastcl.data._labels import Array
from fastcl.data.notes import Note, joined_notes
from fastcl.data.rates import Period
from fastcl.data.samples import DataError
from fastcl.data.sequences import Sequences

_MOST_COPIED = 2**30  # bytes


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """The command line's flags for tables, and what a model has recorded of its first ones."""

    id: str | None = None
    time: str | None = None
    label: str | None = None
    text: str | None = None
    by: str | None = None  # a column, or a pattern in the files' names
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    format: str | None = None  # "ucr" or "frames"
    join: bool | None = None  # None refuses files that cover the same instants.
    window: Any = None  # in whole rows, or for a sound in seconds
    hop: Any = None
    channels: Sequence[str] | None = None  # By default, every other column of numbers.
    ignore: Sequence[str] | None = None
    names: Sequence[str] | None = None  # of the columns, for a file with no header
    period: Period | None = None  # that the data must have
    default_label: str | None = None  # for a file with none
    rows_are_samples: bool = False
    medium: str | None = None  # "text", "images" or "sound"; None for numbers
    rate: int | None = None  # that sounds are brought to
    required: Sequence[str] = ()  # the flags that were given, and not just recorded

    def after(self, data: "Recordings") -> Self:
        """For files that must agree with these."""
        is_usual_clock = (data.clock or "time").casefold() == "time"
        return dataclasses.replace(
            self,
            time=self.time or (None if is_usual_clock else data.clock),
            channels=self.channels or data.channels,
            names=self.names or data.names,
            period=self.period or data.period,
            text=self.text or data.columns.get("text"),
            label=self.label or data.columns.get("label"),
        )


def checked_options(given: Mapping[str, Any], known: Mapping[str, Any]) -> TableOptions:
    """The columns that are `given` must be there, unlike those that are only `known`."""
    roles = "id", "time", "label", "text", "ignore", "names"
    required = [role for role in roles if role in given]
    options = TableOptions(**{**known, **given}, required=required)
    if options.hop and not options.window:
        raise SettingError("--hop needs --window")
    for name in given.keys() & {"window", "hop"}:
        if options.medium != "sound" and given[name] % 1:
            raise SettingError(f"--{name} counts rows, so it must be whole; got {given[name]}")
        checked_positive(name, given[name])
    return options


@dataclasses.dataclass(frozen=True)
class Recordings:
    """Samples are stretches of `frames`, so windows that overlap take no more memory."""

    frames: Array  # [F, D]
    starts: Array
    lengths: Array
    labels: Sequence[str | None]  # None where a sample has none
    keys: Mapping[str, list[Any]] = dataclasses.field(default_factory=dict)  # where each one is
    channels: list[str] | None = None
    remarks: tuple[Note, ...] = ()
    period: Period | None = None
    names: list[str] | None = None  # of all columns of the first table
    clock: str | None = None  # the name of its clock
    recordings: Array | None = None  # a number for each one's recording, if some share one
    is_cut: Array | None = None  # whether each is a window
    groups: list[str] | None = None  # each one's value under `--by`
    items: list[Any] | None = None  # the text or the photo that each frame stands for
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of texts and labels

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(map(str, self.remarks))

    def series(self, rows: Any = slice(None)) -> list[Array]:
        spans = zip(self.starts[rows].tolist(), self.lengths[rows].tolist(), strict=True)
        return [self.frames[start : start + length] for start, length in spans]

    def recording_numbers(self) -> Array:
        return np.arange(len(self.starts)) if self.recordings is None else self.recordings

    def are_windows(self) -> Array:
        return np.zeros(len(self.starts), bool) if self.is_cut is None else self.is_cut

    def take(self, rows: Array) -> Self:
        """These samples alone. They share the frames."""

        def of(values: Sequence[Any]) -> list[Any]:
            return [values[row] for row in rows.tolist()]

        return dataclasses.replace(
            self,
            starts=self.starts[rows],
            lengths=self.lengths[rows],
            labels=of(self.labels),
            keys={name: of(values) for name, values in self.keys.items()},
            recordings=self.recording_numbers()[rows],
            is_cut=self.are_windows()[rows],
            groups=None if self.groups is None else of(self.groups),
        )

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


def joined(parts: Mapping[str, Recordings]) -> Recordings:
    """Those of several files, by their names."""
    (first_name, first), every = next(iter(parts.items())), parts.values()
    for name, part in parts.items():
        if (width := part.frames.shape[1]) != first.frames.shape[1]:
            raise DataError(
                f"{name}: has {width} channels, and {first_name} has {first.frames.shape[1]}"
            )
    keys = {"file": [name for name, part in parts.items() for _ in part.labels]}
    for key in dict.fromkeys(key for part in every for key in part.keys):
        keys[key] = [v for part in every for v in part.keys.get(key, len(part.labels) * [None])]

    starts, recordings, frames_before, recordings_before = [], [], 0, 0
    for part in every:
        starts.append(part.starts + frames_before)
        recordings.append(part.recording_numbers() + recordings_before)
        frames_before += len(part.frames)
        recordings_before += part.recording_numbers().max(initial=0) + 1
    has_groups = all(part.groups is not None for part in every)
    return Recordings(
        np.concatenate([part.frames for part in every]),
        np.concatenate(starts),
        np.concatenate([part.lengths for part in every]),
        [label for part in every for label in part.labels],
        keys,
        next((part.channels for part in every if part.channels), None),
        tuple(joined_notes({name: part.remarks for name, part in parts.items()})),
        recordings=np.concatenate(recordings),
        is_cut=np.concatenate([part.are_windows() for part in every]),
        groups=[group for part in every for group in part.groups or ()] if has_groups else None,
        items=first.items and [item for part in every for item in part.items or ()],
    )
