"""The classifier that `fastcl learn` and `fastcl evaluate` start from."""

import statistics
from pathlib import Path
from typing import Any

from fastcl._errors import SettingError
from fastcl.cli._notes import note
from fastcl.data.recordings import Recordings
from fastcl.estimators import FeatureClassifier, SequenceClassifier


def new_classifier(method: str | None, gate: str | None, seed: int | None) -> Any:
    _check_gate(gate, method)
    if method == "features":
        return FeatureClassifier(random_state=seed or 0)
    classifier = SequenceClassifier(
        method or "analytic", channels_first=False, random_state=seed or 0
    )
    return classifier.set_params(gate=gate) if gate else classifier


def suit(classifier: Any, data: Recordings, first: Path, method: str | None) -> None:
    """A new model takes its length from all of its first files, which it learns in lots."""
    length = statistics.median_low(data.lengths.tolist())
    if method in (None, "analytic"):
        classifier.set_params(length=length)
    is_flat = data.frames.shape[1] == 1 and not data.channels and (data.lengths == length).all()
    if method is None and is_flat and first.suffix.lower() != ".ts":
        note(
            f"Each sample was read as a series of {length:,} steps. If they are vectors, such as "
            "embeddings, learn a new model with --method features."
        )


def check_unchanged(
    classifier: Any, model: Path, method: str | None, gate: str | None, seed: int | None
) -> None:
    """The flags for a new model must agree with one that exists."""
    built = {"method": "features"} | classifier.get_params()
    _check_gate(gate, built["method"])
    for flag, name, value in (
        ("method", "method", method),
        ("gate", "gate", gate),
        ("seed", "random_state", seed),
    ):
        if value is not None and value != built.get(name):
            raise SettingError(
                f"{model} has the {flag} {built.get(name)}, and --{flag} cannot change it"
            )


def _check_gate(gate: str | None, method: str | None) -> None:
    if gate and not (method or "").startswith("gim"):
        raise SettingError("--gate applies to the methods gim-lmn and gim-lstm")
