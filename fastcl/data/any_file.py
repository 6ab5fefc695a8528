"""Picks the reader for one of the user's files, by its name."""

from pathlib import Path

import torch

from fastcl.data._files import reading
from fastcl.data._labels import Unnumbered
from fastcl.data._text import notes_on_gaps
from fastcl.data.npz import read_npz_inputs, splits_in
from fastcl.data.recordings import TABLES, Recordings, TableOptions
from fastcl.data.samples import DataError
from fastcl.data.sequences import Sequences
from fastcl.data.ts import read_ts_inputs, split_files


def read_recordings(path: Path, options: TableOptions, is_training: bool) -> Recordings:
    """Of an `.npz` with two splits, the one for training or the one for testing."""
    if path.suffix.lower() in TABLES:
        from fastcl.data.tables import read_table  # Pandas is slow to import.

        with reading(path):
            return read_table(path, options, needs_labels=is_training)
    if path.suffix.lower() == ".ts":
        inputs, gaps = read_ts_inputs(path)
    else:
        suffixes = ("", "_train", "_test") if is_training else ("", "_test", "_train")
        inputs, gaps = read_npz_inputs(path, suffixes), 0
    if is_training and not inputs[1]:
        raise DataError(f"{path}: has no labels to learn")
    return _recordings(inputs, gaps)


def read_test_split(path: Path, options: TableOptions) -> Recordings | None:
    """That of an `.npz`, or the `NAME_TEST` file beside a `NAME_TRAIN` one."""
    if path.suffix.lower() in (*TABLES, ".ts"):
        train, test = split_files(path)
        return read_recordings(test, options, is_training=True) if test and train == path else None
    has_both = {"_test"} < splits_in(path)
    return _recordings(read_npz_inputs(path, ("_test",)), 0) if has_both else None


def _recordings(inputs: Unnumbered[Sequences], gaps: int) -> Recordings:
    make, labels = inputs
    count = len(make(torch.empty(0, device="cpu")).lengths)
    sequences = make(torch.zeros(count, dtype=torch.int64, device="cpu"))
    return Recordings(
        sequences, labels if labels else count * [None], {}, None, notes_on_gaps(gaps)
    )
