"""`fastcl learn`."""

import argparse
import dataclasses
import statistics
from pathlib import Path
from typing import Any

from fastcl._checks import SettingError
from fastcl.cli._reading import add_table_arguments, note, remembered, table_options
from fastcl.cli._teaching import teach, tested, texts_of
from fastcl.cli._updating import save, updating
from fastcl.data.any_file import read_paths, read_test_split
from fastcl.data.recordings import Recordings
from fastcl.estimators import FeatureClassifier, SequenceClassifier, load
from fastcl.estimators.classifiers import METHODS
from fastcl.nn.gim import GATES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="The model's file, which is created or updated in place.")
    add(
        "files",
        type=Path,
        nargs="*",
        help="Files (.csv, .tsv, .txt, .ts, .npz), or a folder with a folder for each class.",
    )
    add("--test", type=Path, metavar="PATH", help="Print each class's recall on this data.")
    add("--weight", type=float, metavar="W", help="Count each of the files' samples W times.")

    add = parser.add_argument_group("a new model").add_argument
    add("--method", choices=(*METHODS, "features"), help="Default: analytic.")
    add("--gate", choices=GATES, help="A GIM's gate. Default: analytic.")
    add("--seed", type=int, metavar="N", help="Default: 0.")
    add("--like", type=Path, metavar="MODEL", help="Take its features, so that the two can merge.")

    add = parser.add_argument_group(
        "changes", "They apply to what came before the file."
    ).add_argument
    add("--forget", action="append", default=[], metavar="LABEL", help="Remove this class.")
    add("--rename", action="append", default=[], metavar="OLD=NEW", help="Rename or join a class.")
    add("--decay", type=float, metavar="FACTOR", help="Multiply the weight of every sample.")

    add = parser.add_mutually_exclusive_group().add_argument
    add("--max-novelty", type=float, metavar="X", help="Store a limit for `fastcl predict`.")
    add("--false-refusals", type=float, metavar="RATE", help="Set that limit from the test data.")
    add_table_arguments(parser)


def execute(
    model: Path,
    files: list[Path],
    test: Path | None,
    weight: float | None,
    method: str | None,
    gate: str | None,
    seed: int | None,
    like: Path | None,
    forget: list[str],
    rename: list[str],
    decay: float | None,
    max_novelty: float | None,
    false_refusals: float | None,
    **flags: Any,
) -> None:
    if not any((files, test, like, forget, rename, decay is not None, max_novelty is not None)):
        raise SettingError("name a file to learn, or a change such as --forget")
    if not (files or test) and any(flags.values()):
        raise SettingError("name a file to learn, or leave out the options for its table")
    if weight is not None and not (files and weight > 0):
        raise SettingError("--weight must be above 0, and needs a file to learn")
    with updating(model):
        is_new = bool(files) and like is None and not model.exists()
        classifier = (
            _new(method, gate, seed) if is_new else _opened(model, like, method, gate, seed)
        )
        sources = [*files, *filter(None, [test])]  # All are read before anything is learned.
        options = table_options(classifier, sources, flags)
        data = read_paths(files, options, is_training=True) if files else None
        options = options.after(data) if data else options
        held_out = read_paths([test], options, is_training=True) if test else None
        if len(files) == 1 and not test:
            held_out = read_test_split(files[0], options)

        # A class that the file teaches anew goes first. The others go last, since one must remain.
        anew = [label for label in forget if data and label in data.labels]
        if is_new and (anew or rename or decay is not None):
            raise SettingError(f"{model} does not exist yet, so it has nothing to change")
        if anew:
            classifier.forget(anew)
        if rename:
            classifier.rename(dict(_pair(text, texts_of(classifier.classes_)) for text in rename))
        if decay is not None:
            classifier.decay(decay)
        if data:
            if is_new:
                _suit(classifier, data, files, method)
            teach(classifier, data, files[0], options, weight)
            table = remembered(classifier, options)
            classifier.provenance_ = dataclasses.replace(classifier.provenance_, table=table)
        if others := [label for label in forget if label not in anew]:
            classifier.forget(others)

        if max_novelty is not None:
            classifier.max_novelty = max_novelty
        if false_refusals is not None and not held_out:
            raise SettingError("--false-refusals needs labelled test data; pass --test FILE")
        lines = tested(classifier, held_out, sources[-1], false_refusals) if held_out else []
        save(classifier, model, *lines)


def _pair(text: str, labels: list[str]) -> tuple[str, str]:
    """A label may itself hold an equals sign."""
    pairs = [(old, text[len(old) + 1 :]) for old in labels if text.startswith(f"{old}=")]
    if len(pairs) != 1 or not pairs[0][1]:
        raise SettingError(f"--rename needs OLD=NEW, with one of the model's labels, got {text!r}")
    return pairs[0]


def _check_gate(gate: str | None, method: str | None) -> None:
    if gate and not (method or "").startswith("gim"):
        raise SettingError("--gate applies to the methods gim-lmn and gim-lstm")


def _new(method: str | None, gate: str | None, seed: int | None) -> Any:
    _check_gate(gate, method)
    if method == "features":
        return FeatureClassifier(random_state=seed or 0)
    classifier = SequenceClassifier(
        method or "analytic", channels_first=False, random_state=seed or 0
    )
    return classifier.set_params(gate=gate) if gate else classifier


def _suit(classifier: Any, data: Recordings, files: list[Path], method: str | None) -> None:
    """A new model takes its length from all of its first files, which it learns in lots."""
    length = statistics.median_low(data.lengths.tolist())
    if method in (None, "analytic"):
        classifier.set_params(length=length)
    is_flat = data.frames.shape[1] == 1 and not data.channels and (data.lengths == length).all()
    if method is None and is_flat and "start" not in data.keys and files[0].suffix.lower() != ".ts":
        note(
            f"Each sample was read as a series of {length:,} steps. If they are vectors, such as "
            "embeddings, learn a new model with --method features."
        )


def _opened(
    model: Path, like: Path | None, method: str | None, gate: str | None, seed: int | None
) -> Any:
    blank: Any = like and load(like).blank()
    classifier = blank if like and not model.exists() else load(model)
    if like and not blank.has_features_of(classifier):
        raise SettingError(f"{model} has other features than {like}, and --like cannot change them")
    own = {"method": "features"} | classifier.get_params()
    _check_gate(gate, own["method"])
    for flag, name, value in (
        ("method", "method", method),
        ("gate", "gate", gate),
        ("seed", "random_state", seed),
    ):
        if value is not None and value != own.get(name):
            raise SettingError(
                f"{model} has the {flag} {own.get(name)}, and --{flag} cannot change it"
            )
    return classifier
