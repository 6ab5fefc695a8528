"""How the commands read files for a model."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fastcl._choices import MEDIA
from fastcl._errors import SettingError
from fastcl._progress import progress
from fastcl.cli._notes import note, warnings_as_notes
from fastcl.data import DataError
from fastcl.data._labels import Array, label_text
from fastcl.data.kinds import NAMES_OF_MEDIA, is_readable, is_table
from fastcl.data.recordings import Recordings, TableOptions, checked_options

_REMEMBERED = (
    "id", "time", "label", "text", "window", "hop", "ignore", "names", "format", "join", "period",
)  # fmt: skip
_FOR_ALL = {"default_label", "by"}
_FOR_MEDIA = {
    "text": {"id", "label", "text", "ignore", "names", "sheet", "encoding"},
    "images": set(),
    "sound": {"window", "hop"},
}
_VALUES_AT_ONCE, _LEAST_AT_ONCE = 2**18, 64


def table_options(model: Any, files: Sequence[Path], flags: dict[str, Any]) -> TableOptions:
    """The `flags`, and otherwise what the model remembers."""
    given = {name: value for name, value in flags.items() if value is not None}
    if "default_label" in given:
        given["default_label"] = label_text(given["default_label"])
    medium = medium_of(model)
    _check_applicable(given, files, medium)
    known = {**_table_of(model), "medium": medium, "rate": getattr(model, "rate", None)}
    if (names := getattr(model, "feature_names_in_", None)) is not None:
        known["channels"] = names.tolist()
    if given.get("window", known.get("window")) != known.get("window", given.get("window")):
        raise SettingError(f"the model has windows of {known['window']}, not {given['window']}")
    if "channels" in known and "channels" in given:
        ours, theirs = known["channels"], given.pop("channels")
        if {*map(str.casefold, ours)} != {*map(str.casefold, theirs)}:
            raise SettingError(
                f"the model reads {', '.join(ours)}, and --channels cannot change it"
            )
    return dataclasses.replace(
        checked_options(given, known), rows_are_samples=_reads_vectors(model)
    )


def medium_of(model: Any) -> str | None:
    """None for a model of numbers."""
    return model.method if model.method in MEDIA else None


def _check_applicable(given: Mapping[str, Any], files: Sequence[Path], medium: str | None) -> None:
    flags = given.keys() - _FOR_ALL
    if unused := flags - _FOR_MEDIA[medium] if medium else flags & {"text"}:
        kind = NAMES_OF_MEDIA[medium] if medium else "numbers"
        raise SettingError(f"--{min(unused)} does not apply to a model of {kind}")
    others = [file for file in files if is_readable(file) and not (is_table(file) or file.is_dir())]
    if others and (unused := flags - {"encoding"}):
        raise SettingError(f"--{min(unused)} applies to tables, and {others[0]} is none")


def remembered(model: Any, options: TableOptions) -> dict[str, Any]:
    names = _REMEMBERED if hasattr(model, "feature_names_in_") else (*_REMEMBERED, "channels")
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def in_lots(data: Recordings, rows: Array) -> list[Array]:
    """Windows may overlap, so only a bounded number of values is copied at a time."""
    values = int(data.lengths[rows].sum()) * data.frames.shape[1]
    count = max(min(-(-values // _VALUES_AT_ONCE), len(rows) // _LEAST_AT_ONCE), 1)
    return np.array_split(rows, count)


def check_fit(model: Any, data: Recordings, source: Any) -> None:
    if medium_of(model):
        return
    width, expected = data.frames.shape[1], getattr(model, "n_features_in_", None)
    has_names = hasattr(model, "feature_names_in_") or "channels" in _table_of(model)
    if _reads_vectors(model):
        if data.lengths.min() != data.lengths.max():
            raise DataError(
                f"{source}: has samples of different sizes, and the model reads vectors"
            )
        width *= int(data.lengths[0])
    if expected not in (None, width):
        raise DataError(f"{source}: has {width} channels, and the model reads {expected}")
    if expected and has_names != bool(data.channels):
        note("The model or the file has no names for its channels, so they are read in order.")


def inputs_for(model: Any, data: Recordings, rows: Array) -> Any:
    """`X`, in the form that the model's own methods take. A new model takes its names from it."""
    if data.items:
        return [data.items[start] for start in data.starts[rows].tolist()]
    if medium_of(model) == "sound":
        return [steps.ravel() for steps in data.series(rows)]
    series, is_new = data.series(rows), not hasattr(model, "n_features_in_")
    names = data.channels if is_new else getattr(model, "feature_names_in_", None)
    if _reads_vectors(model):
        X = np.stack(series).reshape(len(series), -1)
        return X if names is None or len(names) != X.shape[1] else pd.DataFrame(X, columns=names)
    if is_new and names:
        return [pd.DataFrame(x, columns=names, copy=False) for x in series]
    return [x.T for x in series] if model.channels_first else series


def answers_for(model: Any, data: Recordings, source: Any) -> Iterator[tuple[Any, Array, Array]]:
    """For one lot after another: its `X`, the probabilities and the novelty."""
    check_fit(model, data, source)
    with warnings_as_notes():
        for rows in progress("Predicting", in_lots(data, np.arange(len(data.labels)))):
            X = inputs_for(model, data, rows)
            yield X, *model.answers(X)


def _table_of(model: Any) -> Mapping[str, Any]:
    return model.provenance_.table if hasattr(model, "provenance_") else {}


def _reads_vectors(model: Any) -> bool:
    return bool(model.method == "features")
