"""`fastcl learn`."""

import argparse
import dataclasses
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from fastcl._checks import SettingError, one_line
from fastcl.cli._reading import add_table_arguments, inputs_for, note, remembered, table_options
from fastcl.data import DataError
from fastcl.data._labels import label_order, label_texts
from fastcl.data.any_file import read_recordings, read_test_split
from fastcl.data.recordings import Recordings
from fastcl.estimators import FeatureClassifier, SequenceClassifier, load
from fastcl.estimators.base import LEAST_FOR_SCALING
from fastcl.estimators.classifiers import METHODS
from fastcl.nn.gim import GATES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="The model's file, which is created or updated in place.")
    add("file", type=Path, nargs="?", help="Labelled sequences: .csv, .tsv, .txt, .ts or .npz.")
    add("--method", choices=(*METHODS, "features"), help="A new model's method. Default: analytic.")
    add("--gate", choices=GATES, help="A new GIM's gate. Default: analytic.")
    add("--seed", type=int, metavar="N", help="A new model's seed. Default: 0.")
    add(
        "--forget", action="append", default=[], metavar="LABEL", help="Stop predicting this label."
    )
    add("--test", type=Path, metavar="FILE", help="Print each class's recall on this file.")
    add_table_arguments(parser)


def execute(
    model: Path,
    file: Path | None,
    forget: list[str],
    test: Path | None,
    method: str | None,
    gate: str | None,
    seed: int | None,
    **flags: Any,
) -> None:
    if file is None and (not forget or test or any(flags.values())):
        raise SettingError("name a file to learn, or only a label to --forget")
    if model.is_dir():
        raise SettingError(f"{model} is a folder; name the model's file")
    path = model.resolve()  # A link must go on pointing to the model.
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        note(f"Another command is updating {model}, so this one waits.")
        lock.acquire()
    try:
        classifier = (
            _opened(model, method, gate, seed)
            if model.exists() or not file
            else _new(method, gate, seed)
        )
        recalls = _learn(classifier, file, test, flags) if file else []
        if forget:
            classifier.forget(forget)
        classifier.save(path)
    except ValueError as error:
        raise DataError(one_line(error)) from None
    finally:
        lock.release()
    print(*recalls, f"Saved {model}, which knows {len(classifier.classes_):,} classes.", sep="\n")


def _check_gate(gate: str | None, method: str | None) -> None:
    if gate and not (method or "").startswith("gim"):
        raise SettingError("--gate applies to the methods gim-lmn and gim-lstm")


def _new(method: str | None, gate: str | None, seed: int | None) -> Any:
    _check_gate(gate, method)
    if method == "features":
        return FeatureClassifier(random_state=seed or 0)
    classifier = SequenceClassifier(method or "analytic", random_state=seed or 0)
    return classifier.set_params(gate=gate) if gate else classifier


def _opened(model: Path, method: str | None, gate: str | None, seed: int | None) -> Any:
    classifier = load(model)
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


def _learn(classifier: Any, file: Path, test: Path | None, flags: dict[str, Any]) -> list[str]:
    """Returns the lines on its recall. Both files are read before anything is learned."""
    options = table_options(classifier, file, flags)
    data = read_recordings(file, options, is_training=True)
    X = inputs_for(classifier, data, file)
    for_test = dataclasses.replace(options, channels=data.channels)
    held_out = (
        read_recordings(test, for_test, is_training=True)
        if test
        else read_test_split(file, for_test)
    )

    channels = f": {', '.join(data.channels)}" if data.channels else ""
    print(f"Read {data.sequences.describe()}{channels}.")
    for text in (*data.notes, *data.sequences.doubts(), *(held_out.notes if held_out else ())):
        note(text)
    known, counts = set(_texts(getattr(classifier, "classes_", []))), Counter(map(str, data.labels))
    for title, are_known in ("New classes", False), ("More of known classes", True):
        labels = sorted((own for own in counts if (own in known) == are_known), key=label_order)
        if labels:
            print(f"{title}: {', '.join(f'{own} ({counts[own]:,})' for own in labels)}", flush=True)

    with warnings.catch_warnings(record=True, action="always") as caught:
        classifier.set_params(verbose=True).partial_fit(X, np.array(data.labels))
        classifier._table = remembered(options)
        lines = (
            _recalls(classifier, held_out, test or file)
            if held_out and any(held_out.labels)
            else []
        )
    for warning in caught or ():
        note(str(warning.message))
    if classifier._knowledge.held is not None:
        note(
            f"The model keeps its samples until it has {LEAST_FOR_SCALING}, which set its scaling."
        )
    return lines


def _recalls(classifier: Any, data: Recordings, file: Path) -> list[str]:
    probabilities = classifier.predict_proba(inputs_for(classifier, data, file))
    classes, truth = _texts(classifier.classes_), np.array(data.labels)
    hits = (np.array(classes)[probabilities.argmax(1)] == truth) & ~np.isnan(probabilities).any(1)
    width = max(map(len, truth))
    lines = ["Recall on the test data:"]
    for label in sorted(set(truth.tolist()), key=label_order):
        own, hint = hits[truth == label], "" if label in classes else ", not learned"
        lines.append(f"  {label:<{width}}  {own.mean():6.1%} of {len(own):,}{hint}")
    return lines


def _texts(labels: Any) -> list[str]:
    return label_texts("labels", np.array([*labels])) if len(labels) else []
