"""`fastcl predict MODEL -`."""

import io
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from fastcl._errors import SettingError
from fastcl.cli._notes import note
from fastcl.cli._output import write_out
from fastcl.cli._reading import table_options
from fastcl.cli._strangers import DEAD, is_dead, note_on_units
from fastcl.cli._teaching import texts_of
from fastcl.data import DataError
from fastcl.data._files import reading
from fastcl.data._labels import Array
from fastcl.data.recordings import TableOptions
from fastcl.data.spreadsheets import as_csv
from fastcl.data.tables.following import follow
from fastcl.data.tables.live import LiveTable
from fastcl.data.tables.rows import Rows
from fastcl.estimators.stream import Answer, Stream

_LONGEST_LINE = 2**20  # characters. A port at the wrong speed may never end one.
_RECENT_WINDOWS = 10  # that a note on other units rests on


def predict_live(
    classifier: Any, flags: dict[str, Any], with_novelty: bool, **smoothing: Any
) -> None:
    """Writes each window's answer as soon as its last row has come."""
    options = table_options(classifier, [], flags)
    if options.medium:
        raise SettingError("standard input takes a table or texts, so name the files")
    if not (options.window and hasattr(classifier, "stream")):
        raise SettingError(
            "standard input needs a model of sequences, and --window unless it has one"
        )
    if options.join:
        raise SettingError("standard input is one table, so with a joined model pass --no-join")
    new_stream = partial(
        classifier.stream, options.window, options.hop or options.window, **smoothing
    )
    windows: dict[str | None, _Windows] = {}
    writer = _Writer(classifier, with_novelty)
    for name, frames in _frames(options, classifier.n_features_in_, windows):
        if frames is None:
            windows.pop(name, None)
            continue
        if name not in windows:
            windows[name] = _Windows(new_stream(), classifier.channels_first)
        for answer, window in windows[name].push(frames):
            writer.write(name, answer, window)
    if not writer.count:
        raise DataError(f"standard input: ended before a window of {options.window} rows was whole")
    writer.finish()


def _frames(
    options: TableOptions, width: int, windows: dict[str | None, "_Windows"]
) -> Iterator[tuple[str | None, Rows | None]]:
    def missing(name: str | None) -> int:
        return windows[name].missing if name in windows else options.window or 1

    if isinstance(sys.stdin, io.TextIOWrapper):  # Noise on the line spoils that line alone.
        sys.stdin.reconfigure(
            encoding=options.encoding or "utf-8-sig", errors="replace", newline=None
        )
    with reading("standard input"):
        table = LiveTable(iter(lambda: sys.stdin.readline(_LONGEST_LINE), ""), options, width, note)
        yield from follow(table, options, missing, note)


class _Windows:
    """One id's stream, which also knows the rows of each window."""

    def __init__(self, stream: Stream, channels_first: bool) -> None:
        self._stream, self._channels_first = stream, channels_first
        self._latest: Rows | None = None

    @property
    def missing(self) -> int:
        return min(self._stream.missing, self._stream.window)

    def push(self, frames: Rows) -> Iterator[tuple[Answer, Rows]]:
        if frames.is_first[0]:
            self._stream.reset()
        while len(frames.places):
            count = self._stream.missing
            part, frames = frames.take(slice(count)), frames.take(slice(count, None))
            latest = self._latest + part if self._latest else part
            self._latest = latest.take(slice(-self._stream.window, None))
            for answer in self._stream.push(part.values.T if self._channels_first else part.values):
                yield answer, self._latest


class _Writer:
    """Prints answers in the columns that a file gets."""

    def __init__(self, classifier: Any, with_novelty: bool) -> None:
        self._classifier, self._with_novelty = classifier, with_novelty
        self._knows_ranges = classifier.usual_ranges() is not None
        self._recent = deque[tuple[Array, float]](maxlen=_RECENT_WINDOWS)
        self._has_noted_units = False
        self.count = self._dead = 0

    def write(self, name: str | None, answer: Answer, window: Rows) -> None:
        is_known = answer.label is not None
        if self._knows_ranges and is_dead(window.values, answer.novelty):
            is_known, self._dead = False, self._dead + 1
            if self._dead == 1:
                note(DEAD.format(1))
        else:
            self._recent.append((window.values, answer.novelty))

        place = {"id": name, "start": int(window.places[0]), "time": window.source[0]}
        row = {"index": self.count} | {key: at for key, at in place.items() if at is not None}
        row["label"] = texts_of([answer.label])[0] if is_known else None
        row["probability"] = round(answer.probability, 4) if is_known else None
        if self._with_novelty:
            row["novelty"] = float(f"{answer.novelty:.5g}")
        write_out(as_csv([[*row.values()]] if self.count else [[*row], [*row.values()]]))
        self.count += 1
        if len(self._recent) == _RECENT_WINDOWS:
            self._note_units()

    def finish(self) -> None:
        if self._dead > 1:
            note(f"In all: {DEAD.format(self._dead)}")
        self._note_units()

    def _note_units(self) -> None:
        if self._recent and not self._has_noted_units:
            windows, novelties = zip(*self._recent, strict=True)
            self._recent.clear()
            if text := note_on_units(
                self._classifier, np.concatenate(windows), np.array(novelties)
            ):
                self._has_noted_units = True
                note(text)
