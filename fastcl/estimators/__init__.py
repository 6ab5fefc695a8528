"""Scikit-learn classifiers that go on learning new classes, with the old data gone."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastcl.estimators.classifiers import FeatureClassifier, SequenceClassifier, load
    from fastcl.estimators.provenance import Provenance

__all__ = ["FeatureClassifier", "Provenance", "SequenceClassifier", "load"]


def __getattr__(name: str) -> Any:
    """Scikit-learn takes a second to import, and those who want only the recipe need not wait."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.classifiers"), name)
