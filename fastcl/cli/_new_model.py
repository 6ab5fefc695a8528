"""The classifier that `fastcl learn` and `fastcl evaluate` start from."""

import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastcl._errors import SettingError
from fastcl.cli._notes import note
from fastcl.data.media.choice import medium_of
from fastcl.data.recordings import Recordings, TableOptions
from fastcl.estimators import (
    FeatureClassifier,
    ImageClassifier,
    SequenceClassifier,
    SoundClassifier,
    TextClassifier,
    load,
)

_CLASSES = FeatureClassifier, TextClassifier, ImageClassifier, SoundClassifier
_METHODS_WITH = {
    "gate": ("gim-lmn", "gim-lstm"),
    "rate": ("sound",),
    "encoder": ("text", "images"),
    "device": ("text", "images"),
}


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    """Each is None unless it was given."""

    method: str | None
    gate: str | None
    seed: int | None
    rate: int | None
    encoder: str | None
    device: str | None

    @classmethod
    def taken_from(cls, flags: dict[str, Any]) -> "ModelFlags":
        """What is left of the `flags` is on reading the files."""
        return cls(*(flags.pop(field.name) for field in dataclasses.fields(cls)))

    def new_classifier(self, files: Sequence[Path], flags: dict[str, Any]) -> Any:
        method = self.method or medium_of(files, TableOptions(**flags)) or "analytic"
        arguments = {"random_state": self.seed or 0, **self._arguments_for(method)}
        for cls in _CLASSES:
            if cls.method == method:
                return cls(**arguments)
        return SequenceClassifier(method, channels_first=False, **arguments)

    def opened(self, model: Path) -> Any:
        """The flags for a new model must agree with one that exists."""
        classifier = load(model, encoder=self.encoder, device=self.device, lazily=not self.encoder)
        self._arguments_for(classifier.method)
        built = classifier.get_params() | {"method": classifier.method}
        built["seed"] = built["random_state"]
        for name in "method", "gate", "seed", "rate":
            if getattr(self, name) not in (None, built.get(name)):
                raise SettingError(
                    f"{model} has the {name} {built.get(name)}, and --{name} cannot change it"
                )
        return classifier

    def _arguments_for(self, method: str) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in _METHODS_WITH if getattr(self, name)}
        for name in given:
            if method not in (methods := _METHODS_WITH[name]):
                plural = "s" if methods[1:] else ""
                raise SettingError(
                    f"--{name} applies to the method{plural} {' and '.join(methods)}"
                )
        return given


def suit(classifier: Any, data: Recordings, first: Path, method: str | None) -> None:
    """A new model takes its length from all of its first files, which it learns in lots."""
    if classifier.method != "analytic":
        return
    length = statistics.median_low(data.lengths.tolist())
    classifier.set_params(length=length)
    is_flat = data.frames.shape[1] == 1 and not data.channels and (data.lengths == length).all()
    if method is None and is_flat and first.suffix.lower() != ".ts":
        note(
            f"Each sample was read as a series of {length:,} steps. If they are vectors, such as "
            "embeddings, learn a new model with --method features."
        )
