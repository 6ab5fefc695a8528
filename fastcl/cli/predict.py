"""`fastcl predict`."""

import math
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from fastcl._checks import checked_device
from fastcl._errors import SettingError
from fastcl.cli._lines import predict_lines
from fastcl.cli._live import predict_live
from fastcl.cli._notes import note, notes
from fastcl.cli._output import make_room_for, write_out
from fastcl.cli._reading import answers_for, table_options
from fastcl.cli._strangers import DEAD, UNLIKE, is_dead, note_on_units
from fastcl.cli._teaching import texts_of
from fastcl.data import DataError
from fastcl.data._labels import Array
from fastcl.data.any_file import read_paths
from fastcl.data.recordings import Recordings
from fastcl.data.spreadsheets import as_csv
from fastcl.data.storage import write_text
from fastcl.estimators import load


def execute(
    model: Path,
    files: list[Path],
    smoothing: float | None,
    novelty: bool,
    max_novelty: float | None,
    out: Path | None,
    device: str | None,
    encoder: str | None,
    **flags: Any,
) -> None:
    if max_novelty is not None and math.isnan(max_novelty):
        raise SettingError("--max-novelty must be a number")
    if smoothing is not None and not 0 <= smoothing < math.inf:
        raise SettingError("--smoothing must be at least 0")
    classifier = _opened(model, encoder, device)
    is_gim = classifier.method.startswith("gim")
    max_novelty = classifier.max_novelty if max_novelty is None else max_novelty
    if files == [Path("-")]:
        if out is not None:
            raise SettingError("--out does not apply to standard input; redirect the output")
        classifier.max_novelty, given = (
            max_novelty,
            {} if smoothing is None else {"smoothing": smoothing},
        )
        live = predict_lines if classifier.method == "text" else predict_live
        live(classifier, flags, novelty or max_novelty is not None, **given)
        return
    if smoothing is not None:
        raise SettingError("--smoothing applies to standard input, which is named by -")
    data = read_paths(files, table_options(classifier, files, flags), is_training=False)
    if out is not None:
        make_room_for(out)
    notes(data.notes)

    lots = [
        (
            chances.argmax(1),
            chances.max(1),
            novelties,
            *([classifier.tasks(X)] if is_gim else []),
        )
        for X, chances, novelties in answers_for(classifier, data, files[0])
    ]
    places, probabilities, novelties, *tasks = map(np.concatenate, zip(*lots, strict=True))
    classes = texts_of(classifier.classes_)
    has_failed = np.isnan(probabilities)
    is_refused = has_failed | (novelties > (math.inf if max_novelty is None else max_novelty))
    is_refused |= _noted_strangers(classifier, data, novelties) | _noted_empty_texts(data)

    def unless_refused(values: Any) -> list[Any]:
        return [
            None if refused else value for value, refused in zip(values, is_refused, strict=True)
        ]

    columns = {"index": [*range(len(places))], **data.keys}
    columns["label"] = unless_refused(classes[column] for column in places)
    columns["probability"] = unless_refused(probabilities.round(4).tolist())
    if tasks:
        columns["task"] = unless_refused(tasks[0].tolist())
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
            f"{files[0]}: {has_failed.sum():,} sequences have no label, since the model "
            f"diverges on them; the first is {has_failed.argmax()}"
        )


def _opened(model: Path, encoder: str | None, device: str | None) -> Any:
    classifier, place = load(model, encoder=encoder, lazily=True), checked_device(device or "cpu")
    if classifier.method.startswith("gim"):
        return classifier.to(place)
    if hasattr(classifier, "encoder"):
        return classifier.set_params(device=device)
    if place.type != "cpu":
        raise SettingError(
            f"--device applies to GIM and to encoders, and {model} computes on the CPU"
        )
    return classifier


def _noted_empty_texts(data: Recordings) -> Array:
    are_empty = np.zeros(len(data.labels), bool)
    are_empty[[row for row, item in enumerate(data.items or ()) if item == ""]] = True
    if are_empty.any():
        note(f"{are_empty.sum():,} texts are empty, and got no label.")
    return are_empty


def _noted_strangers(classifier: Any, data: Recordings, novelties: Array) -> Array:
    """Notes what is unlike every class. Returns which windows come from a dead sensor."""
    if classifier.usual_ranges() is None:
        return np.zeros(len(novelties), bool)
    are_dead = data.are_windows() & (novelties > UNLIKE)
    are_dead[are_dead] = [*map(is_dead, data.series(are_dead), novelties[are_dead])]
    texts = [
        DEAD.format(are_dead.sum()) if are_dead.any() else None,
        note_on_units(classifier, data.frames, novelties[~are_dead]),
    ]
    notes([*filter(None, texts)])
    return are_dead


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
