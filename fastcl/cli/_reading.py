"""How the commands read files for a model."""

import argparse
import codecs
import contextlib
import csv
import dataclasses
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastcl._checks import SettingError
from fastcl.data import DataError
from fastcl.data._labels import Array, label_text
from fastcl.data.recordings import TABLES, Recordings, TableOptions, checked_options

_REMEMBERED = "id", "time", "label", "window", "hop", "ignore", "names", "period"
_VALUES_AT_ONCE, _LEAST_AT_ONCE, _MOST_NOTES = 2**18, 64, 12


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for row in csv.reader([text]) for name in row]


def _encoding(text: str) -> str:
    try:
        b"a".decode(text, "ignore")
    except LookupError:
        raise argparse.ArgumentTypeError(f"Python knows no encoding {text!r}") from None
    return codecs.lookup(text).name


_LIST = {"type": _names, "metavar": "A,B,..."}
TABLE_FLAGS: dict[str, dict[str, Any]] = {
    "id": {"metavar": "COLUMN", "help": "The column that tells the sequences apart. Default: id."},
    "time": {"metavar": "COLUMN", "help": "The clock that orders the frames. Default: the finest."},
    "label": {"metavar": "COLUMN", "help": "The column that holds the classes. Default: label."},
    "channels": {**_LIST, "help": "The columns to read. Default: all numbers that are no clock."},
    "ignore": {**_LIST, "help": "Columns to leave out."},
    "names": {**_LIST, "help": "The names of all columns, for a file with no header."},
    "window": {
        "type": _count,
        "metavar": "N",
        "help": "Cut each recording into windows of N rows.",
    },
    "hop": {"type": _count, "metavar": "N", "help": "Start one every N rows. Default: its length."},
    "decimal": {"choices": (".", ","), "help": "The decimal mark, where the file leaves doubt."},
    "encoding": {"type": _encoding, "metavar": "NAME", "help": "A code page, such as shift-jis."},
}


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tables", "A model remembers all but the last three.")
    for name, arguments in TABLE_FLAGS.items():
        group.add_argument(f"--{name}", **arguments)
    text = "The class of files that have no label."
    group.add_argument("--class", dest="default_label", type=label_text, metavar="NAME", help=text)


def table_options(model: Any, files: Sequence[Path], flags: dict[str, Any]) -> TableOptions:
    """The `flags`, and otherwise what the model remembers."""
    given = {name: value for name, value in flags.items() if value is not None}
    others = [file for file in files if file.suffix.lower() not in TABLES and not file.is_dir()]
    if others and (unused := given.keys() - {"encoding", "default_label"}):
        raise SettingError(f"--{min(unused)} applies to tables, and {others[0]} is none")
    known = dict(_table_of(model))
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


def remembered(model: Any, options: TableOptions) -> dict[str, Any]:
    names = (*_REMEMBERED, *["channels"][: not hasattr(model, "feature_names_in_")])
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def in_lots(data: Recordings, rows: Array) -> list[Array]:
    """Windows may overlap, so only a bounded number of values is copied at a time."""
    values = int(data.lengths[rows].sum()) * data.frames.shape[1]
    count = max(min(-(-values // _VALUES_AT_ONCE), len(rows) // _LEAST_AT_ONCE), 1)
    return np.array_split(rows, count)


def check_fit(model: Any, data: Recordings, source: Any) -> None:
    width, expected = data.frames.shape[1], getattr(model, "n_features_in_", None)
    has_names = hasattr(model, "feature_names_in_") or "channels" in _table_of(model)
    if _reads_vectors(model):
        if data.lengths.min() != data.lengths.max():
            raise DataError(
                f"{source}: has samples of different sizes, and the model reads vectors"
            )
        width *= int(data.lengths[0])
    if expected not in (None, width):
        raise DataError(f"{source}: has {width} features, and the model reads {expected}")
    if expected and has_names != bool(data.channels):
        note("The model or the file has no names for its channels, so they are read in order.")


def inputs_for(model: Any, data: Recordings, rows: Array) -> Any:
    """`X`, in the form that the model's own methods take. A new model takes its names from it."""
    import pandas as pd  # `fastcl run` needs only the flags.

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
        for rows in in_lots(data, np.arange(len(data.labels))):
            X = inputs_for(model, data, rows)
            yield X, *model.answers(X)


def _table_of(model: Any) -> Mapping[str, Any]:
    return model.provenance_.table if hasattr(model, "provenance_") else {}


def _reads_vectors(model: Any) -> bool:
    return not hasattr(model, "channels_first")


@contextlib.contextmanager
def warnings_as_notes() -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    notes([*dict.fromkeys(str(warning.message) for warning in caught or ())])


def notes(texts: Sequence[str]) -> None:
    for text in texts[:_MOST_NOTES]:
        note(text)
    if more := len(texts[_MOST_NOTES:]):
        note(f"There are {more:,} more notes, such as: {texts[-1]}")


def note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)
