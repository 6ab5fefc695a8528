"""The arguments of each command. Nothing here imports torch, so `--help` answers at once."""

import argparse
import codecs
import csv
import re
from pathlib import Path
from typing import Any

from fastcl._choices import CLASSIFIER_METHODS, GATES, MEDIA

_MOST_FOLDS = 20


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _counts(text: str) -> list[int]:
    return [*dict.fromkeys(_count(part.strip()) for part in text.split(","))]


def _span(text: str) -> float:
    """Rows, or seconds."""
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return float(text) if float(text) % 1 else int(float(text))


def _spans(text: str) -> list[float]:
    return [*dict.fromkeys(_span(part.strip()) for part in text.split(","))]


def _folds(text: str) -> int:
    if not 2 <= _count(text) <= _MOST_FOLDS:
        raise argparse.ArgumentTypeError(f"expected 2 to {_MOST_FOLDS} folds, got {text}")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for row in csv.reader([text]) for name in row]


def _encoding(text: str) -> str:
    try:
        b"a".decode(text, "ignore")
    except LookupError:
        raise argparse.ArgumentTypeError(f"Python knows no encoding {text!r}") from None
    return codecs.lookup(text).name


_LIST: dict[str, Any] = {"type": _names, "metavar": "A,B,..."}
TABLE_FLAGS: dict[str, dict[str, Any]] = {
    "id": {"metavar": "COLUMN", "help": "The column that tells the sequences apart. Default: id."},
    "time": {"metavar": "COLUMN", "help": "The clock that orders the frames. Default: the finest."},
    "label": {"metavar": "COLUMN", "help": "The column that holds the classes. Default: label."},
    "text": {"metavar": "COLUMN", "help": "The column that holds texts. Default: text."},
    "channels": {**_LIST, "help": "The columns to read. Default: all but clocks and counters."},
    "ignore": {**_LIST, "help": "Columns to leave out, or with --join, sensors."},
    "names": {**_LIST, "help": "The names of all columns, for a file with no header."},
    "format": {
        "choices": ("frames", "ucr"),
        "help": "What a row is: a frame, or with ucr a label and a whole series. Default: a frame, "
        "unless the file has no header and its name ends in _TRAIN or _TEST.",
    },
    "join": {
        "action": argparse.BooleanOptionalAction,
        "help": "Whether the files of one folder are the sensors of one recording.",
    },
    "window": {
        "type": _span,
        "metavar": "N",
        "help": "Cut each recording into windows of N rows, or each sound into N seconds.",
    },
    "hop": {
        "type": _span,
        "metavar": "N",
        "help": "Start a window every N rows or seconds. Default: the window's length.",
    },
    "sheet": {"metavar": "NAME", "help": "The sheet of a workbook that has several tables."},
    "decimal": {
        "choices": (".", ","),
        "metavar": "MARK",
        "help": "The decimal mark, a point or a comma, where the file leaves doubt.",
    },
    "encoding": {"type": _encoding, "metavar": "NAME", "help": "A code page, such as shift-jis."},
}
_FILES = (
    "Tables, texts, photos, sounds, .ts or .npz files, or a folder with a folder for each class."
)


def _add_tables(parser: argparse.ArgumentParser, **changes: dict[str, Any]) -> None:
    group = parser.add_argument_group(
        "tables", "A model remembers these, apart from the last four."
    )
    for name, arguments in TABLE_FLAGS.items():
        group.add_argument(f"--{name}", **arguments | changes.get(name, {}))
    text = "The class of files that have no label, and lie in no class's folder."
    group.add_argument("--class", dest="default_label", metavar="NAME", help=text)


def _add_new_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a new model").add_argument
    methods = *CLASSIFIER_METHODS, "features", *MEDIA
    text = "The kind of classifier. Default: analytic for numbers, or else what the files hold."
    add("--method", choices=methods, help=text)
    add("--rate", type=_count, metavar="HZ", help="Resample sounds to this rate. Default: 16000.")
    add("--gate", choices=GATES, help="A GIM's gate. Default: analytic.")
    add("--seed", type=int, metavar="N", help="The seed of the random features. Default: 0.")
    add("--like", type=Path, metavar="MODEL", help="Take that model's features, to merge later.")


def _add_encoder(parser: argparse.ArgumentParser, *, with_device: bool = True) -> None:
    add = parser.add_argument_group("texts and photos").add_argument
    add(
        "--encoder",
        metavar="NAME|FOLDER",
        help="A folder, or NAME[@REVISION] on the Hugging Face Hub. For a model that exists, a "
        "copy of its own encoder.",
    )
    if with_device:
        add("--device", help="Where the encoder runs, such as cuda:1. Default: a GPU, if any.")


def learn(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="The model's file, which is created or updated in place.")
    add("files", type=Path, nargs="*", help=_FILES)
    add("--test", type=Path, metavar="PATH", help="Print each class's recall, before and after.")
    add("--weight", type=float, metavar="W", help="Count each of the files' samples W times.")
    _add_new_model(parser)
    _add_encoder(parser)

    changes = parser.add_argument_group("changes", "They apply to what came before the file.")
    add = changes.add_argument
    add("--forget", action="append", default=[], metavar="LABEL", help="Remove this class.")
    add("--rename", action="append", default=[], metavar="OLD=NEW", help="Rename or join a class.")
    add("--decay", type=float, metavar="FACTOR", help="Multiply the weight of every sample.")

    add = parser.add_mutually_exclusive_group().add_argument
    add("--max-novelty", type=float, metavar="X", help="Store a limit for `fastcl predict`.")
    add("--false-refusals", type=float, metavar="RATE", help="Set that limit from the test data.")
    _add_tables(parser)


def evaluate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", type=Path, nargs="+", help=_FILES)
    add(
        "--by",
        metavar="COLUMN|PATTERN",
        help="A column, or a regular expression for the files' names, whose values are held out "
        "whole, such as the person. Default: each file or id.",
    )
    add("--folds", type=_folds, metavar="N", help="The most folds. Default: 5.")
    add(
        "--columns",
        type=_counts,
        metavar="N[,N...]",
        help="Also score compact models with so many columns, for a microcontroller.",
    )
    add("--model", type=Path, help="Score this model, and do not cross-validate.")
    add("--report", type=Path, metavar="PAGE.html", help="Draw the results in one page.")
    add("--json", dest="as_json", action="store_true", help="Print the results as one JSON object.")
    _add_new_model(parser)
    _add_encoder(parser)
    text = "Cut each recording into windows of N rows, or of N seconds. Several are compared."
    _add_tables(parser, window={"type": _spans, "metavar": "N[,N...]", "help": text})


def predict(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model", type=Path, help="A model from `fastcl learn`, or from a run; or that run's folder."
    )
    add("files", type=Path, nargs="+", help="Files or folders, or - for standard input.")
    add(
        "--smoothing",
        type=float,
        metavar="WINDOWS",
        help="How long a class usually lasts in a stream. Default: 5. 0 turns smoothing off.",
    )
    add("--novelty", action="store_true", help="Add a column that is high for unknown classes.")
    add(
        "--max-novelty",
        type=float,
        metavar="X",
        help="Give no label where the novelty is above X. Default: the model's own limit, if any.",
    )
    add("--out", type=Path, metavar="CSV", help="The file to write. Default: standard output.")
    add(
        "--device",
        help="Where a GIM or an encoder computes, such as cuda:1. Default: cpu for a GIM, and any "
        "GPU for an encoder.",
    )
    _add_encoder(parser, with_device=False)
    _add_tables(parser)


def unlearn(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="The model's file, which is updated in place.")
    add("files", type=Path, nargs="+", help="Files that it learned, or models that it merged.")
    _add_encoder(parser)
    _add_tables(parser)


def merge(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", type=Path, help="A new file, or one of the models.")
    parser.add_argument("models", type=Path, nargs="+", help="Models of one seed and shape.")


def inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="A model from `fastcl learn` or `fastcl run`.")


def export(parser: argparse.ArgumentParser) -> None:
    inspect(parser)
    add = parser.add_argument
    add("out", type=Path, help="The .onnx file to write or to replace, or with --c a folder.")
    add("--columns", type=_count, metavar="N", help="First make it compact, with so many columns.")
    add("--test", type=Path, metavar="PATH", help="Print each class's recall, as it is exported.")
    text = "Give the export a limit on novelty that refuses this share of the test data."
    add("--false-refusals", type=float, metavar="RATE", help=text)
    _add_encoder(parser, with_device=False)

    add = parser.add_argument_group("for a microcontroller").add_argument
    add("--c", dest="as_c", action="store_true", help="Write a compact model as C99.")
    add("--name", help="The start of every name in the code. Default: model.")
    add("--spare-classes", type=int, metavar="N", help="The classes that it can add. Default: 4.")
    text = "The frames in a window. Default: the model's own."
    add("--window", type=_count, metavar="N", help=text)
    text = "The frames from one live answer to the next. Default: the model's own."
    add("--hop", type=_count, metavar="N", help=text)


def gather(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("out", type=Path, help="A new file, for all that the devices know.")
    add(
        "exported", type=Path, help="The model that they began with: extras/model.pt of its export."
    )
    add("states", type=Path, nargs="+", help="Files with the bytes of each one's model_state.")
    add(
        "--labels",
        action="append",
        default=[],
        help="The names of the spare classes, in turn. Give it once, or once for each device.",
        **_LIST,
    )


def report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="A run's folder.")
    parser.add_argument("--out", type=Path, help="An .html file or a folder. Default: under runs/.")
