"""Reads the user's files and folders, with the reader that each file's name calls for."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fastcl._errors import SettingError
from fastcl.data._files import reading
from fastcl.data._labels import Unnumbered
from fastcl.data._text import notes_on_gaps
from fastcl.data.folders import Entry, Split, entries_of, has_test_split
from fastcl.data.kinds import is_readable, is_table, refusal_of
from fastcl.data.notes import Note
from fastcl.data.npz import read_npz_inputs, splits_in
from fastcl.data.recordings import Recordings, TableOptions, joined
from fastcl.data.samples import DataError
from fastcl.data.sequences import Sequences
from fastcl.data.ts import read_ts_inputs, split_files


def read_paths(
    paths: Sequence[Path], options: TableOptions, is_training: bool, split: Split | None = None
) -> Recordings:
    """With several files, `keys` names each sample's own.

    Data that `is_training` must have labels, and its windows lie within one. Of a folder or an
    `.npz` with two splits it is the one for training, and else the other, unless `split` is given.
    """
    split = split or ("train" if is_training else "test")
    entries, notes = entries_of(paths, split, options.medium)
    parts = _parts_of(entries, options, is_training, split, notes)
    if not parts:
        raise DataError(f"{paths[0]}: holds no table of numbers. {' '.join(map(str, notes))}")
    first = next((part for part in parts.values() if part.channels), next(iter(parts.values())))
    is_one_file = len(paths) == 1 and not paths[0].is_dir()
    data = dataclasses.replace(
        first if is_one_file else joined({str(path): part for path, part in parts.items()}),
        period=first.period,
        names=first.names,
        clock=first.clock,
        columns=first.columns,
    )
    if options.medium and not data.labels:
        raise DataError(f"{paths[0]}: has nothing to learn. {' '.join(data.notes)}")
    if not data.labels:
        rows = f"{options.window or 1} rows in a row{' with one label' if is_training else ''}"
        raise DataError(f"{paths[0]}: has no {rows}, so no window. {' '.join(data.notes)}")
    return dataclasses.replace(data, remarks=(*notes, *data.remarks))


def read_recordings(path: Path, options: TableOptions, is_training: bool) -> Recordings:
    return read_paths([path], options, is_training)


def read_test_split(path: Path, options: TableOptions) -> Recordings | None:
    """That of a folder or an `.npz`, or the `NAME_TEST` file beside `NAME_TRAIN`, if labelled."""
    options = dataclasses.replace(options, default_label=None)
    if path.is_dir():
        test = path if has_test_split(path, options.medium) else None
    elif path.suffix.lower() == ".npz":
        test = path if {"_test"} < splits_in(path) else None
    else:
        train, other = split_files(path)
        test = other if train == path else None
    if test is None:
        return None
    unlabelled = dataclasses.replace(options, required=())
    if not any(read_paths([test], unlabelled, is_training=False).labels):
        return None
    return read_paths([test], options, is_training=True, split="test")


def _parts_of(
    entries: list[Entry], options: TableOptions, is_training: bool, split: Split, notes: list[Note]
) -> dict[Path, Recordings]:
    if options.medium:
        from fastcl.data.media.reading import read_media

        parts = read_media(entries, options, is_training)
    else:
        parts = _of_numbers(entries, options, is_training, split, notes)
    if options.by and all(part.groups is None for part in parts.values()):
        parts = {path: _grouped(part, path, options.by) for path, part in parts.items()}
    for path, part in parts.items():
        if options.by and part.groups is None:
            raise DataError(f"{path}: has no column {options.by!r}, as other files have")
    return parts


def _of_numbers(
    entries: list[Entry], options: TableOptions, is_training: bool, split: Split, notes: list[Note]
) -> dict[Path, Recordings]:
    parts = {}
    if tables := [entry for entry in entries if is_table(entry.path)]:
        from fastcl.data.tables.together import read_tables  # Pandas is slow to import.

        parts = read_tables(tables, options, is_training, notes)
    for entry in entries:
        if not is_table(entry.path):
            parts[entry.path] = _read_samples(entry, options, is_training, split)
    return parts


def _read_samples(
    entry: Entry, options: TableOptions, is_training: bool, split: Split
) -> Recordings:
    """From a kind of file that holds whole samples."""
    path = entry.path
    if not is_readable(path):
        with reading(path):
            path.stat()
            raise DataError(refusal_of(path))
    if path.suffix.lower() == ".ts":
        inputs, gaps = read_ts_inputs(path, options.encoding)
        notes = notes_on_gaps(gaps)
    else:
        suffixes = ("", "_train", "_test") if split == "train" else ("_test", "", "_train")
        inputs, texts = read_npz_inputs(path, suffixes)
        notes = tuple(map(Note, texts))
    data = _recordings(inputs, notes, entry.label or options.default_label)
    if is_training and None in data.labels:
        raise DataError(f"{path}: has no labels to learn; name its class with --class")
    return data


def _recordings(
    inputs: Unnumbered[Sequences], notes: tuple[Note, ...], default_label: str | None
) -> Recordings:
    make, labels = inputs
    sequences = make(torch.empty(0, device="cpu"))
    lengths = sequences.lengths.numpy()
    every: Sequence[str | None] = labels or len(lengths) * [default_label]
    starts = np.cumsum(lengths) - lengths
    return Recordings(sequences.frames.numpy(), starts, lengths, every, remarks=notes)


def _grouped(data: Recordings, path: Path, pattern: str) -> Recordings:
    """By what the pattern finds in the file's name, or else in its path."""
    try:
        match = re.search(pattern, path.name) or re.search(pattern, path.as_posix())
    except re.error as error:
        raise SettingError(f"--by {pattern!r} is no column, and no pattern ({error})") from None
    if not match:
        raise DataError(f"{path}: has no column {pattern!r}, and its name has no such pattern")
    group = " ".join(filter(None, match.groups())) or match[0]
    return dataclasses.replace(data, groups=len(data.labels) * [group])
