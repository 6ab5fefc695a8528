"""`fastcl unlearn`."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from fastcl.cli import _digests
from fastcl.cli._reading import add_table_arguments, check_fit, in_lots, inputs_for, table_options
from fastcl.cli._updating import save, updating
from fastcl.data import DataError
from fastcl.data._labels import label_texts
from fastcl.data.any_file import read_paths
from fastcl.estimators import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="The model's file, which is updated in place.")
    add("files", type=Path, nargs="+", help="What it has learned, or merged models (.pt).")
    add_table_arguments(parser)


def execute(model: Path, files: list[Path], **flags: Any) -> None:
    with updating(model):
        classifier = load(model)
        for file in files:
            try:
                if file.suffix.lower() == ".pt":
                    classifier.subtract(load(file))
                else:
                    _unlearn(classifier, file, flags)
            except DataError:
                raise
            except ValueError as error:
                raise DataError(f"{file}: {error}") from None
        save(classifier, model, *(f"Took back {file}." for file in files))


def _unlearn(classifier: Any, file: Path, flags: dict[str, Any]) -> None:
    """What the model has recorded is taken back as it is now: renamed, and weighed down."""
    data = read_paths([file], table_options(classifier, [file], flags), is_training=True)
    check_fit(classifier, data, file)
    lots = [*{lot.digest: lot for lot in _digests.lots_of(data, file)}.values()]
    learned, y, weights = (
        _digests.learned(classifier),
        np.array(data.labels, object),
        np.zeros(len(data.labels)),
    )
    for lot in lots:
        label, weights[lot.rows], *_ = learned.get(lot.digest, (lot.label, 1.0))
        y[lot.rows] = label_texts("labels", np.array([label]))[0]
    for rows in in_lots(data, weights.nonzero()[0]):
        classifier.unlearn(inputs_for(classifier, data, rows), y[rows], weights[rows])
    _digests.erase(classifier, lots)
