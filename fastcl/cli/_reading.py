"""How `learn` and `predict` read a file for a model."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fastcl._checks import SettingError
from fastcl.data import DataError
from fastcl.data.recordings import TABLES, Recordings, TableOptions
from fastcl.estimators import FeatureClassifier

_ROLES = "id", "time", "label"


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "tables", "A model remembers all of these but --decimal."
    ).add_argument
    add("--id", metavar="COLUMN", help="The column that tells the sequences apart. Default: id.")
    add("--time", metavar="COLUMN", help="The column that orders the frames. Default: time.")
    add("--label", metavar="COLUMN", help="The column that holds the classes. Default: label.")
    add("--window", type=_count, metavar="N", help="Cut each recording into windows of N rows.")
    add("--hop", type=_count, metavar="N", help="Start a window every N rows. Default: its length.")
    add("--decimal", choices=(".", ","), help="The decimal mark, where the file leaves doubt.")


def table_options(model: Any, file: Path, flags: dict[str, Any]) -> TableOptions:
    """The `flags`, and otherwise what the model remembers."""
    given = {name: value for name, value in flags.items() if value is not None}
    if given and file.suffix.lower() not in TABLES:
        raise SettingError(f"--{next(iter(given))} applies to tables, and {file} is none")
    remembered = getattr(model, "_table", {})
    if "window" in remembered.keys() & given.keys() and given["window"] != remembered["window"]:
        raise SettingError(
            f"the model has windows of {remembered['window']}, not {given['window']}"
        )
    names = getattr(model, "feature_names_in_", None)
    options = TableOptions(
        **remembered | given,
        channels=None if names is None else names.tolist(),
        required=[role for role in _ROLES if role in given],
    )
    if options.hop and not options.window:
        raise SettingError("--hop needs --window")
    return options


def remembered(options: TableOptions) -> dict[str, Any]:
    fields = dataclasses.asdict(options)
    return {name: fields[name] for name in (*_ROLES, "window", "hop") if fields[name] is not None}


def inputs_for(model: Any, data: Recordings, file: Path) -> Any:
    """`X`, in the form that the model's own methods take."""
    series, expected = data.series(), getattr(model, "n_features_in_", None)
    names = getattr(model, "feature_names_in_", None)
    if isinstance(model, FeatureClassifier):
        if len({own.shape for own in series}) > 1:
            raise DataError(f"{file}: has samples of different sizes, and the model reads vectors")
        X: Any = np.stack(series).reshape(len(series), -1)
        width = X.shape[1]
        if names is not None and len(names) == width:
            X = pd.DataFrame(X, columns=names)
    else:
        width, X = series[0].shape[1], series
        if expected is None and data.channels:  # A new model takes its names from these.
            X = [pd.DataFrame(own, columns=data.channels, copy=False) for own in series]
        elif model.channels_first:
            X = [own.T for own in series]
    if expected not in (None, width):
        raise DataError(f"{file}: has {width} features, and the model reads {expected}")
    if expected and (names is None) != (data.channels is None):
        note("The model or the file has no names for its channels, so they are read in order.")
    return X


def note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)
