"""`fastcl predict`."""

import argparse
import math
import sys
import warnings
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from fastcl._checks import SettingError, checked_device
from fastcl.cli._output import make_room_for, write_out
from fastcl.cli._reading import add_table_arguments, inputs_for, note, table_options
from fastcl.data import DataError
from fastcl.data._labels import label_texts
from fastcl.data.any_file import read_recordings
from fastcl.data.spreadsheets import as_csv
from fastcl.data.storage import write_text
from fastcl.estimators import load
from fastcl.estimators.models import GimModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model", type=Path, help="A model from `fastcl learn`, or from a run; or that run's folder."
    )
    add("file", type=Path, help="The sequences: .csv, .tsv, .txt, .ts or .npz.")
    add("--novelty", action="store_true", help="Add a column that is high for unknown classes.")
    add(
        "--max-novelty",
        type=float,
        metavar="X",
        help="Give no label where the novelty is above X. Default: the model's own limit, if any.",
    )
    add("--out", type=Path, metavar="CSV", help="The file to write. Default: standard output.")
    add("--device", default="cpu", help="Where a GIM computes, such as cuda:1. Default: cpu.")
    add_table_arguments(parser)


def execute(
    model: Path,
    file: Path,
    novelty: bool,
    max_novelty: float | None,
    out: Path | None,
    device: str,
    **flags: Any,
) -> None:
    if max_novelty is not None and math.isnan(max_novelty):
        raise SettingError("--max-novelty must be a number")
    classifier, place = load(model), checked_device(device)
    inner = classifier._knowledge.model
    max_novelty = classifier.max_novelty if max_novelty is None else max_novelty
    if isinstance(inner, GimModel):
        inner.gim.to(place)
    elif place.type != "cpu":
        raise SettingError(f"--device applies to GIM, and {model} computes on the CPU")
    data = read_recordings(file, table_options(classifier, file, flags), is_training=False)
    if out is not None:
        make_room_for(out)
    with warnings.catch_warnings(record=True, action="always") as caught:
        samples = classifier._checked(inputs_for(classifier, data, file))
    for text in (*data.notes, *(str(warning.message) for warning in caught or ())):
        note(text)

    probabilities, novelties = classifier._answer(samples, classifier._knowledge, True)
    classes = label_texts("classes", np.array([*classifier.classes_]))
    has_failed = np.isnan(probabilities).any(1)
    is_refused = has_failed | (novelties > (math.inf if max_novelty is None else max_novelty))

    def unless_refused(values: Any) -> list[Any]:
        return [
            None if refused else value for value, refused in zip(values, is_refused, strict=True)
        ]

    columns = {"index": [*range(len(samples))], **data.keys}
    columns["label"] = unless_refused(classes[column] for column in probabilities.argmax(1))
    columns["probability"] = unless_refused(probabilities.max(1).round(4).tolist())
    if isinstance(inner, GimModel):
        columns["task"] = unless_refused(inner.tasks(samples).tolist())
    if novelty or max_novelty is not None:
        columns["novelty"] = [float(f"{value:.5g}") for value in novelties]
    table = as_csv([[*columns], *zip(*columns.values(), strict=True)])
    write_out(table) if out is None else write_text(out, table)

    pairs = [
        pair for pair in zip(columns["label"], data.labels, strict=True) if pair[1] is not None
    ]
    if pairs:
        print(_agreement(pairs, {*classes}), file=sys.stderr)
    if has_failed.any():
        raise DataError(
            f"{file}: {has_failed.sum():,} sequences have no label, since the model diverges on "
            f"them; the first is {has_failed.argmax()}"
        )


def _agreement(pairs: list[tuple[Any, Any]], known: set[str]) -> str:
    """Each pair is our label and the file's."""
    unknown = [label for _, label in pairs if label not in known]
    if len(unknown) == len(pairs):
        return f"The file's labels, such as {unknown[0]!r}, are not the model's: none was compared"
    text = f"{fmean(ours == theirs for ours, theirs in pairs):.1%} of {len(pairs):,} agree"
    hint = (
        f"; the model does not know {len(unknown):,} of those, such as {unknown[0]!r}"
        if unknown
        else ""
    )
    return f"{text} with the file's labels{hint}"
