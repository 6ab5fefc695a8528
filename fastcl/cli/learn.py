"""`fastcl learn`."""

import argparse
import contextlib
import dataclasses
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from fastcl._checks import SettingError
from fastcl.cli import _digests
from fastcl.cli._reading import add_table_arguments, inputs_for, note, remembered, table_options
from fastcl.cli._updating import save, updating
from fastcl.data._labels import label_order, label_texts
from fastcl.data.any_file import read_recordings, read_test_split
from fastcl.data.recordings import Recordings, TableOptions
from fastcl.estimators import FeatureClassifier, SequenceClassifier, load
from fastcl.estimators._first_samples import LEAST_SAMPLES
from fastcl.estimators.classifiers import METHODS
from fastcl.nn.gim import GATES

_ENOUGH = f"{LEAST_SAMPLES} different samples of two classes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="The model's file, which is created or updated in place.")
    add("file", type=Path, nargs="?", help="Labelled sequences: .csv, .tsv, .txt, .ts or .npz.")
    add("--test", type=Path, metavar="FILE", help="Print each class's recall on this file.")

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
    file: Path | None,
    test: Path | None,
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
    if not any((file, test, like, forget, rename, decay is not None, max_novelty is not None)):
        raise SettingError("name a file to learn, or a change such as --forget")
    if not (file or test) and any(flags.values()):
        raise SettingError("name a file to learn, or leave out the options for its table")
    with updating(model):
        is_new = file is not None and like is None and not model.exists()
        classifier = (
            _new(method, gate, seed) if is_new else _opened(model, like, method, gate, seed)
        )
        source = file or test
        options = table_options(classifier, source, flags) if source else TableOptions()
        data, held_out = _read(file, test, options)  # Both are read before anything is learned.

        # A class that the file teaches anew goes first. The others go last, since one must remain.
        anew = [label for label in forget if data and label in data.labels]
        if is_new and (anew or rename or decay is not None):
            raise SettingError(f"{model} does not exist yet, so it has nothing to change")
        if anew:
            classifier.forget(anew)
        if rename:
            classifier.rename(dict(_pair(text, _texts(classifier.classes_)) for text in rename))
        if decay is not None:
            classifier.decay(decay)
        if file and data:
            _learn(classifier, data, file)
            classifier._table = remembered(options)
        if others := [label for label in forget if label not in anew]:
            classifier.forget(others)

        if max_novelty is not None:
            classifier.max_novelty = max_novelty
        if false_refusals is not None and not held_out:
            raise SettingError("--false-refusals needs labelled test data; pass --test FILE")
        lines = _tested(classifier, held_out, test or source, false_refusals) if held_out else []
        if classifier._knowledge.held:
            note(f"The model keeps its samples until it has {_ENOUGH}, which set its scaling.")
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
    classifier = SequenceClassifier(method or "analytic", random_state=seed or 0)
    return classifier.set_params(gate=gate) if gate else classifier


def _blank_like(model: Path) -> Any:
    classifier = load(model)
    if classifier._knowledge.held is not None:
        raise SettingError(f"the features of {model} will change until it has learned {_ENOUGH}")
    return classifier.blank()


def _opened(
    model: Path, like: Path | None, method: str | None, gate: str | None, seed: int | None
) -> Any:
    blank: Any = like and _blank_like(like)
    classifier = blank if like and not model.exists() else load(model)
    if like and not blank._knowledge.model.has_features_of(classifier._knowledge.model):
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


def _read(
    file: Path | None, test: Path | None, options: TableOptions
) -> tuple[Recordings | None, Recordings | None]:
    data = read_recordings(file, options, is_training=True) if file else None
    options = dataclasses.replace(options, channels=data.channels) if data else options
    if test:
        return data, read_recordings(test, options, is_training=True)
    held_out = read_test_split(file, options) if file else None
    return data, held_out if held_out and any(held_out.labels) else None


def _learn(classifier: Any, data: Recordings, file: Path) -> None:
    channels = f": {', '.join(data.channels)}" if data.channels else ""
    print(f"Read {data.sequences.describe()}{channels}.")
    for text in (*data.notes, *data.sequences.doubts()):
        note(text)
    learned, digests = _digests.learned(classifier), _digests.digests_of(data)
    new = {label: digest for label, digest in digests.items() if digest not in learned}
    known, counts = set(_texts(getattr(classifier, "classes_", []))), Counter(map(str, data.labels))
    for title, labels in (
        ("New classes", new.keys() - known),
        ("More of known classes", new.keys() & known),
        ("Already learned, and not counted twice", digests.keys() - new.keys()),
    ):
        if labels:
            listed = (f"{label} ({counts[label]:,})" for label in sorted(labels, key=label_order))
            print(f"{title}: {', '.join(listed)}", flush=True)
    if not new:
        return
    rows = [row for row, label in enumerate(data.labels) if label in new]
    X, y = _safe_indexing(inputs_for(classifier, data, file), rows), np.array(data.labels)[rows]
    with _warnings_as_notes():
        classifier.set_params(verbose=True).partial_fit(X, y)
    _digests.record(classifier, new, file)


def _tested(
    classifier: Any, data: Recordings, file: Any, false_refusals: float | None
) -> list[str]:
    """Returns the lines on its recall, and on the limit that it has set."""
    for text in data.notes:
        note(text)
    X, classes, truth = (
        inputs_for(classifier, data, file),
        _texts(classifier.classes_),
        np.array(data.labels),
    )
    with _warnings_as_notes():
        probabilities = classifier.predict_proba(X)
        if false_refusals is not None:
            rows = np.flatnonzero(np.isin(truth, classes))
            classifier.set_max_novelty(_safe_indexing(X, rows), false_refusals)
    hits = (np.array(classes)[probabilities.argmax(1)] == truth) & ~np.isnan(probabilities).any(1)
    width = max(map(len, truth))
    lines = ["Recall on the test data:"]
    for label in sorted(set(truth.tolist()), key=label_order):
        own, hint = hits[truth == label], "" if label in classes else ", not learned"
        lines.append(f"  {label:<{width}}  {own.mean():6.1%} of {len(own):,}{hint}")
    if false_refusals is not None:
        lines.append(f"The limit on novelty is {classifier.max_novelty:.5g}.")
    return lines


@contextlib.contextmanager
def _warnings_as_notes() -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    for text in dict.fromkeys(str(warning.message) for warning in caught or ()):
        note(text)


def _texts(labels: Any) -> list[str]:
    return label_texts("labels", np.array([*labels])) if len(labels) else []
