"""`fastcl unlearn`."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from fastcl._progress import progress
from fastcl.cli._holdings import Holdings, as_recordings, files_of
from fastcl.cli._notes import warnings_as_notes
from fastcl.cli._reading import (
    check_fit,
    in_lots,
    inputs_for,
    table_options,
)
from fastcl.cli._updating import save, updating
from fastcl.data import DataError
from fastcl.data.any_file import read_paths
from fastcl.estimators import load


def execute(
    model: Path, files: list[Path], encoder: str | None, device: str | None, **flags: Any
) -> None:
    with updating(model):
        classifier = load(model, encoder=encoder, device=device, lazily=not encoder)
        lines = []
        for file in files:
            before = classifier.class_count_.sum()
            try:
                if file.suffix.lower() == ".pt":
                    classifier.subtract(load(file, lazily=True), as_merged=True)
                else:
                    _unlearn(classifier, file, flags)
            except DataError:
                raise
            except ValueError as error:
                raise DataError(f"{file}: {error}") from None
            weight = round(before - classifier.class_count_.sum(), 3)
            lines.append(f"Took back {file}, whose samples had a weight of {weight:,.10g}.")
        save(classifier, model, *lines)


def _unlearn(classifier: Any, path: Path, flags: dict[str, Any]) -> None:
    """The record says which of its rows the model holds, as what class and at what weight."""
    options = table_options(classifier, [path], flags)
    if not options.default_label:
        options = dataclasses.replace(options, default_label=path.name)
    data = read_paths([path], options, is_training=True)
    check_fit(classifier, data, path)

    holdings = Holdings(classifier.provenance_.sources, data, options.hop or options.window or 0)
    every = (each for file in files_of(data, path) for each in holdings.found_in(file))
    found = [*{each.source: each for each in every if each.is_whole}.values()]
    if not found:
        raise ValueError(
            "the model has never learned this file, or has taken it back already; "
            "`fastcl inspect` lists those that it holds"
        )

    held = as_recordings(data, found)
    weights = np.concatenate([np.full(len(each.starts), each.source.weight) for each in found])
    record = classifier.provenance_.without_sources(each.source for each in found)
    with warnings_as_notes():
        for rows in progress("Unlearning", in_lots(held, np.arange(len(weights)))):
            labels = [held.labels[row] for row in rows]
            classifier.unlearn(inputs_for(classifier, held, rows), labels, weights[rows])
    classifier.provenance_ = record.only(classifier.classes_.tolist())
