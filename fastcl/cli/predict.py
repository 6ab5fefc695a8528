"""`fastcl predict`."""

import argparse
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from fastcl._checks import checked_device
from fastcl.cli._output import make_room_for
from fastcl.data import DataError
from fastcl.data.npz import read_npz_inputs
from fastcl.data.spreadsheets import as_csv
from fastcl.data.storage import write_text
from fastcl.data.ts import read_ts_inputs
from fastcl.estimators.saved_model import SavedModel, load_model

_BATCH = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="A model-*.pt, or the folder of a run with one.")
    add("file", type=Path, help="An .npz or .ts file.")
    add("--out", type=Path, metavar="CSV", help="Default: standard output.")
    add("--device", default="cpu", help="Where to compute, such as cuda:1. Default: cpu.")


def execute(model: Path, file: Path, out: Path | None, device: str) -> None:
    rows, accuracy = _predict_file(load_model(model, checked_device(device)), file)
    if out is None:
        sys.stdout.write(as_csv(rows))
    else:
        make_room_for(out)
        write_text(out, as_csv(rows))
    if accuracy is not None:
        print(f"{accuracy:.1%} of {len(rows) - 1:,} agree with the file's labels", file=sys.stderr)


def _predict_file(model: SavedModel, path: Path) -> tuple[list[list[Any]], float | None]:
    """A header and one row per sequence, and the accuracy if the file has labels."""
    make, truth = (read_ts_inputs if path.suffix.lower() == ".ts" else read_npz_inputs)(path)
    sequences = make(torch.empty(0))
    features, expected = sequences.frames.shape[1], model.gim.experts.input_size
    if features != expected:
        raise DataError(f"{path}: has {features} features, and the model reads {expected}")
    # Scaled before batching, which would round a large offset to float32.
    count = len(sequences.lengths)
    sequences = type(sequences)(
        model.scaling(sequences.frames), sequences.lengths, torch.zeros(count)
    )

    gim = model.gim
    rows: list[tuple[str, float, int]] = []
    for x, lengths, _ in sequences.batches(_BATCH):
        x = x.to(gim.classes.device)
        probabilities, columns = gim.predict_proba(x, lengths).max(1)
        labels = [model.class_names[label] for label in gim.classes[columns]]
        rows += zip(labels, probabilities.tolist(), gim.route(x, lengths).tolist(), strict=True)

    table = [[index, label, round(p, 4), task] for index, (label, p, task) in enumerate(rows)]
    accuracy = (
        fmean(row[0] == label for row, label in zip(rows, truth, strict=True)) if truth else None
    )
    return [["index", "label", "probability", "task"], *table], accuracy
