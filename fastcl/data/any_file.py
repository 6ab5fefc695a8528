"""Reads the user's files and folders, with the reader that each file's name calls for."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from fastcl.data._files import reading
from fastcl.data._labels import Unnumbered, label_text
from fastcl.data._text import notes_on_gaps
from fastcl.data.npz import read_npz_inputs, splits_in
from fastcl.data.recordings import TABLES, Recordings, TableOptions, joined
from fastcl.data.samples import DataError
from fastcl.data.sequences import Sequences
from fastcl.data.ts import read_ts_inputs, split_files

_SUFFIXES = *TABLES, ".ts", ".npz"


def read_paths(paths: Sequence[Path], options: TableOptions, is_training: bool) -> Recordings:
    """The first file sets the channels and the rate. With several, `keys` names each one's file."""
    is_one = len(paths) == 1 and not paths[0].is_dir()
    data = (
        read_recordings(paths[0], options, is_training)
        if is_one
        else _read_all(paths, options, is_training)
    )
    if not data.labels:
        rows = f"{options.window} rows in a row{' with one label' * is_training}"
        raise DataError(f"{paths[0]}: has no {rows}, so no window")
    return data


def _read_all(paths: Sequence[Path], options: TableOptions, is_training: bool) -> Recordings:
    parts, skipped = {}, list[Path]()
    for file, label in _files_in(paths, skipped):
        own = dataclasses.replace(options, default_label=options.default_label or label)
        parts[str(file)] = read_recordings(file, own, is_training)
        options = options.after(parts[str(file)])
    data = joined(parts)
    notes = [f"{len(skipped):,} files were not read, such as {skipped[0]}."] if skipped else []
    return dataclasses.replace(data, notes=(*notes, *data.notes))


def _files_in(paths: Sequence[Path], skipped: list[Path]) -> Iterator[tuple[Path, str | None]]:
    """Each with the class that its folder names. Files beside such folders are not read."""
    for path in paths:
        if not path.is_dir():
            yield path, None
            continue
        with reading(path):
            files = [*_files_below(path, ())]
        wanted = [file for file in files if file.suffix.lower() in _SUFFIXES]
        wanted = [file for file in wanted if file.parent != path] or wanted
        if not wanted:
            raise DataError(f"{path}: holds no file that ends in {', '.join(_SUFFIXES)}")
        skipped += sorted({*files} - {*wanted})
        for file in wanted:
            yield file, None if file.parent == path else label_text(file.relative_to(path).parts[0])


def _files_below(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Through links, but not in circles, and without what systems hide there."""
    if (real := folder.resolve()) in above:
        return
    for path in sorted(folder.iterdir()):
        if not path.name.startswith((".", "__MACOSX")):
            yield from _files_below(path, (*above, real)) if path.is_dir() else [path]


def read_recordings(path: Path, options: TableOptions, is_training: bool) -> Recordings:
    """Of an `.npz` with two splits, the one for training or the one for testing."""
    if path.suffix.lower() in TABLES:
        from fastcl.data.tables import read_table  # Pandas is slow to import.

        with reading(path):
            return read_table(path, options, needs_labels=is_training)
    if path.suffix.lower() == ".ts":
        inputs, gaps = read_ts_inputs(path, options.encoding)
        data = _recordings(inputs, notes_on_gaps(gaps), options)
    else:
        suffixes = ("", "_train", "_test") if is_training else ("", "_test", "_train")
        data = _recordings(*read_npz_inputs(path, suffixes), options)
    if is_training and None in data.labels:
        raise DataError(f"{path}: has no labels to learn; name its class with --class")
    return data


def read_test_split(path: Path, options: TableOptions) -> Recordings | None:
    """That of an `.npz`, or the `NAME_TEST` file beside a `NAME_TRAIN` one, if it has labels."""
    options = dataclasses.replace(options, default_label=None)
    if path.suffix.lower() in (*TABLES, ".ts"):
        train, test = split_files(path)
        if test is None or train != path:
            return None
        unlabelled = dataclasses.replace(options, required=())
        if not any(read_recordings(test, unlabelled, is_training=False).labels):
            return None
        return read_paths([test], options, is_training=True)
    if path.is_dir() or not {"_test"} < splits_in(path):
        return None
    data = _recordings(read_npz_inputs(path, ("_test",))[0], (), options)
    return None if None in data.labels else data


def _recordings(
    inputs: Unnumbered[Sequences], notes: tuple[str, ...], options: TableOptions
) -> Recordings:
    make, labels = inputs
    sequences = make(torch.empty(0, device="cpu"))
    lengths = sequences.lengths.numpy()
    every: Sequence[str | None] = labels or len(lengths) * [options.default_label]
    starts = np.cumsum(lengths) - lengths
    return Recordings(sequences.frames.numpy(), starts, lengths, every, notes=notes)
