"""`fastcl predict`."""

import argparse
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from fastcl._checks import checked_device
from fastcl.cli._output import make_room_for, write_out
from fastcl.data import DataError, Sequences
from fastcl.data.npz import read_npz_inputs
from fastcl.data.spreadsheets import as_csv
from fastcl.data.storage import write_text
from fastcl.data.ts import read_ts_inputs
from fastcl.estimators.saved_model import SavedModel, doubt_of_lengths, load_model

_BATCH = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="A model-*.pt, or the folder of a run with one.")
    add("file", type=Path, help="An .npz or .ts file.")
    add("--out", type=Path, metavar="CSV", help="Default: standard output.")
    add("--device", default="cpu", help="Where to compute, such as cuda:1. Default: cpu.")


def execute(model: Path, file: Path, out: Path | None, device: str) -> None:
    saved = load_model(model, checked_device(device))
    make, truth = (read_ts_inputs if file.suffix.lower() == ".ts" else read_npz_inputs)(file)
    sequences = make(torch.empty(0))
    features, expected = sequences.frames.shape[1], saved.gim.experts.input_size
    if features != expected:
        raise DataError(f"{file}: has {features} features, and the model reads {expected}")
    if out is not None:
        make_room_for(out)

    rows = [[index, *row] for index, row in enumerate(_answers(saved, sequences))]
    table = as_csv([["index", "label", "probability", "task"], *rows])
    write_out(table) if out is None else write_text(out, table)
    if doubt := doubt_of_lengths(sequences.lengths, saved.longest):
        print(f"Note: {doubt}", file=sys.stderr)
    if truth:
        print(_agreement([row[1] for row in rows], truth, saved.class_names), file=sys.stderr)
    if missing := [row[0] for row in rows if row[1] is None]:
        raise DataError(
            f"{file}: {len(missing):,} sequences have no label, since the model diverges on them; "
            f"the first is {missing[0]}"
        )


def _answers(model: SavedModel, sequences: Sequences) -> Iterator[tuple[Any, Any, Any]]:
    """The label, its probability and the task of each sequence, or None for each."""
    # Scaled before batching, which would round a large offset to float32.
    gim, count = model.gim, len(sequences.lengths)
    scaled = Sequences(model.scaling(sequences.frames), sequences.lengths, torch.zeros(count))
    for x, lengths, _ in scaled.bounded_batches(_BATCH):
        x = x.to(gim.classes.device)
        best, columns = gim.predict_proba(x, lengths).max(1)
        for p, label, task in zip(
            best.tolist(), gim.classes[columns], gim.route(x, lengths), strict=True
        ):
            yield (
                (None, None, None)
                if math.isnan(p)
                else (model.class_names[label], round(p, 4), int(task))
            )


def _agreement(labels: list[Any], truth: list[str], known: list[str]) -> str:
    unknown = [label for label in truth if label not in set(known)]
    if len(unknown) == len(truth):
        return (
            f"The file's labels, such as {unknown[0]!r}, are not the model's, so none was compared"
        )
    share = fmean(ours == theirs for ours, theirs in zip(labels, truth, strict=True))
    hint = (
        f"; the model does not know {len(unknown):,} of those, such as {unknown[0]!r}"
        if unknown
        else ""
    )
    return f"{share:.1%} of {len(truth):,} agree with the file's labels{hint}"
