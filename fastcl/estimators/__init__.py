"""Scikit-learn classifiers that go on learning new classes, with the old data gone."""

from typing import TYPE_CHECKING

from fastcl._lazy import imported_on_use

if TYPE_CHECKING:
    from fastcl.estimators.base import Classifier
    from fastcl.estimators.classifiers import FeatureClassifier, SequenceClassifier
    from fastcl.estimators.evaluation import Evaluation
    from fastcl.estimators.export.device import DeviceSizes
    from fastcl.estimators.folds import evaluate
    from fastcl.estimators.loading import load
    from fastcl.estimators.media.images import ImageClassifier
    from fastcl.estimators.media.sound import SoundClassifier
    from fastcl.estimators.media.text import TextClassifier
    from fastcl.estimators.provenance import Provenance, Source
    from fastcl.estimators.stream import Answer, Stream

__all__ = [
    "Answer",
    "Classifier",
    "DeviceSizes",
    "Evaluation",
    "FeatureClassifier",
    "ImageClassifier",
    "Provenance",
    "SequenceClassifier",
    "SoundClassifier",
    "Source",
    "Stream",
    "TextClassifier",
    "evaluate",
    "load",
]

# Scikit-learn takes a second to import, and those who want only the recipe need not wait.
__getattr__ = imported_on_use(
    __name__,
    {
        **dict.fromkeys(__all__, "fastcl.estimators.loading"),
        **dict.fromkeys(["Provenance", "Source"], "fastcl.estimators.provenance"),
        **dict.fromkeys(["Answer", "Stream"], "fastcl.estimators.stream"),
        "Classifier": "fastcl.estimators.base",
        "DeviceSizes": "fastcl.estimators.export.device",
        "Evaluation": "fastcl.estimators.evaluation",
        "evaluate": "fastcl.estimators.folds",
    },
)
