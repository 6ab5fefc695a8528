"""Reads the `.ts` format of the UEA and UCR time-series archives."""

import dataclasses
import re
from functools import partial
from pathlib import Path

import numpy as np
import torch

from fastcl.data._files import AnyPath, reading
from fastcl.data._labels import Array, Unnumbered, label_text, labelled
from fastcl.data._text import lines_of, notes_on_gaps, read_text, without_gaps
from fastcl.data.samples import DataError, LabelledData
from fastcl.data.sequences import Sequences

_FLAGS = ("timestamps", "missing", "univariate", "equallength", "classlabel", "targetlabel")
_COUNTS = ("dimensions", "serieslength")


def read_ts(path: AnyPath) -> LabelledData[Sequences]:
    """Reads a data set of the UEA and UCR archives.

    Args:
        path: `NAME_TRAIN.ts` or `NAME_TEST.ts`, with the other beside it, or one file alone.
    """
    train_path, test_path = split_files(Path(path))
    train, gaps = _read_labelled(train_path)
    if test_path is None:
        data = labelled(train, None)
    else:
        (make_test, labels), test_gaps = _read_labelled(test_path)
        with reading(test_path):
            spelling, gaps = _Spelling(train[1]), gaps + test_gaps
            data = labelled(train, (make_test, [spelling.get(label) or label for label in labels]))
            widths = data.train.frames.shape[1], data.test.frames.shape[1]
            if widths[0] != widths[1]:
                raise DataError(f"has {widths[1]} dimensions but {train_path.name} has {widths[0]}")
    return dataclasses.replace(data, notes=(*data.notes, *map(str, notes_on_gaps(gaps))))


def read_ts_inputs(path: AnyPath, encoding: str | None = None) -> tuple[Unnumbered[Sequences], int]:
    """The sequences of one file, their labels if it has any, and the count of its gaps."""
    with reading(path):
        lines = _content_lines(Path(path), encoding)
        header, rows = _Header(), []
        for number, line in lines:
            with reading(f"line {number}"):
                if header.is_complete:
                    rows.append(header.read_row(line))
                else:
                    header.add(line)
        if not rows:
            raise DataError(
                "has no rows after @data" if header.is_complete else "has no @data line"
            )
    frames = torch.from_numpy(np.concatenate([series for series, _ in rows]))
    lengths = torch.tensor([len(series) for series, _ in rows], device="cpu")
    labels = [label for _, label in rows if label is not None]
    return (partial(Sequences, frames, lengths), labels), header.gaps


def _read_labelled(path: Path) -> tuple[Unnumbered[Sequences], int]:
    (make, labels), gaps = read_ts_inputs(path)
    if not labels:
        raise DataError(f"{path}: has no class labels; it needs a line @classLabel true ...")
    return (make, labels), gaps


def split_files(path: Path) -> tuple[Path, Path | None]:
    """The training and the test file, if `path` is one of a pair named for them."""
    match = re.fullmatch(r"(.*)(train|test)(\.\w+)", path.name, re.IGNORECASE)
    if not match or not path.is_file():
        return path, None
    is_train = match[2].lower() == "train"
    wanted = f"{match[1]}{'test' if is_train else 'train'}{match[3]}".lower()
    others = sorted(other for other in path.parent.iterdir() if other.name.lower() == wanted)
    if len(others) > 1:
        raise DataError(f"{path}: both {others[0].name} and {others[1].name} lie beside it")
    if not others:
        return path, None
    return (path, others[0]) if is_train else (others[0], path)


def _content_lines(path: Path, encoding: str | None) -> list[tuple[int, str]]:
    """The numbered lines that are neither blank nor comments."""
    lines = enumerate(
        (line.strip(" \t\xa0\r\n") for line in lines_of(read_text(path, encoding))), 1
    )
    return [(number, line) for number, line in lines if line and line[0] not in "#%"]


class _Spelling:
    """Finds a label among known ones: as written, or else by a letter case that only one has."""

    def __init__(self, labels: list[str]) -> None:
        self._known = set(labels)
        self._by_folded: dict[str, list[str]] = {}
        for label in self._known:
            self._by_folded.setdefault(label.casefold(), []).append(label)

    def get(self, label: str) -> str | None:
        if label in self._known:
            return label
        alike = self._by_folded.get(label.casefold(), [])
        return alike[0] if len(alike) == 1 else None


class _Header:
    """The lines that start with @, and the rules that they set for each row."""

    def __init__(self) -> None:
        self.is_complete, self.gaps = False, 0
        self._flags: dict[str, bool] = {}
        self._counts: dict[str, int] = {}
        self._classes: _Spelling | None = None

    def add(self, line: str) -> None:
        if not line.startswith("@"):
            raise DataError(f"expected a line with @ before @data, got {line!r:.40}")
        key, *values = line.split()
        key, first = key[1:].lower(), values[0].lower() if values else ""
        key = {"dimension": "dimensions"}.get(key, key)
        if key == "data":
            self._complete(values)
        elif key in _FLAGS:
            if first not in ("true", "false"):
                raise DataError(f"@{key} must be true or false, got {first!r:.40}")
            self._flags[key] = first == "true"
            if key == "classlabel" and values[1:]:
                self._classes = _Spelling([label_text(label) for label in values[1:]])
        elif key in _COUNTS:
            if not re.fullmatch(r"-?[0-9]{1,18}", first):
                raise DataError(f"@{key} must be a whole number, got {first!r:.40}")
            if int(first) > 0:  # Some writers put -1 for "any".
                self._counts[key] = int(first)

    def _complete(self, rest: list[str]) -> None:
        if rest:
            raise DataError("@data must stand alone on its line")
        if self._flags.get("targetlabel"):
            raise DataError("@targetLabel marks regression data, and fastcl needs classes")
        if self._flags.get("univariate"):
            self._counts.setdefault("dimensions", 1)
        if not self._flags.get("equallength", True):
            self._counts.pop("serieslength", None)
        self.is_complete = True

    def read_row(self, line: str) -> tuple[Array, str | None]:
        """A sequence [T, D], and its label."""
        label = None
        if self._flags.get("classlabel"):
            line, _, written = line.rpartition(":")
            label = self._label(written.strip(), is_alone=not line)
        else:
            line = line.removesuffix(":")  # as aeon ends its rows
        read = _stamped_values if self._flags.get("timestamps") else _values
        columns = [read(part) for part in line.split(":" if read is _values else "):")]

        expected = self._counts.setdefault("dimensions", len(columns))
        if len(columns) != expected:
            raise DataError(f"has {len(columns)} dimensions, not {expected}")
        if len(lengths := {len(column) for column in columns}) > 1:
            raise DataError(f"its dimensions differ in length: {sorted(lengths)}")
        length = len(columns[0])
        if self._flags.get("equallength"):
            self._counts.setdefault("serieslength", length)
        if length != self._counts.get("serieslength", length):
            raise DataError(f"has {length} steps, not {self._counts['serieslength']}")
        series = np.stack(columns, 1)
        if (infinite := np.isinf(series).any(1)).any():
            raise DataError(f"has an infinite value at step {infinite.argmax() + 1}")
        series, gaps = without_gaps(series)
        self.gaps += gaps
        return series, label

    def _label(self, written: str, is_alone: bool) -> str:
        if is_alone or not written or (self._classes is None and "," in written):
            raise DataError("has no label after its last colon; is the file truncated?")
        label = (
            label_text(written) if self._classes is None else self._classes.get(label_text(written))
        )
        if label is None:
            raise DataError(f"ends in {written!r:.40}, which @classLabel lacks; is it truncated?")
        return label


def _values(text: str) -> Array:
    try:
        return np.array(text.replace("?", "nan").split(","), np.float64)
    except ValueError:
        raise DataError(f"expected numbers between commas, got {text.strip()!r:.40}") from None


def _stamped_values(text: str) -> Array:
    """The values of `(time,value),(time,value)`, in the order of their times."""
    pairs = re.split(r"\)\s*,\s*\(", text.strip().removeprefix("(").removesuffix(")"))
    if not all(pair.count(",") == 1 for pair in pairs):
        raise DataError(f"expected (time,value) pairs, got {text.strip()!r:.40}")
    stamps, values = zip(*(pair.split(",") for pair in pairs), strict=True)
    try:
        times = np.array(stamps, np.float64)
    except ValueError:
        import pyarrow as pa  # These are slow to import.

        from fastcl.data.tables.cells import Column
        from fastcl.data.tables.dates import seconds_of

        column = Column("", pa.array([*map(str.strip, stamps)]), 1 + np.arange(len(stamps)))
        try:
            times = seconds_of(column)[0][0]
        except DataError as error:
            raise DataError(str(error).replace("line", "pair", 1)) from None
    return _values(",".join(values))[times.argsort(kind="stable")]
