"""Reads `y` and `sample_weight`. Labels become plain numbers or text, which any file can hold."""

import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from fastcl.data._labels import label_text
from fastcl.estimators.inputs import Array, instances_of, is_panel, plain

HEAVIEST = 1e12  # Beside a heavier sample, one of weight 1 would be lost to rounding.


def labels_of(y: Any, X: Any, count: int, known: Sequence[Any]) -> list[Any]:
    if y is None:
        raise ValueError("this classifier requires y to be passed, but the target y is None")
    labels = labels_like(_by_instance("y", y, X), known)
    if len(labels) != count:
        raise ValueError(f"X has {count:,} samples, and y has {len(labels):,} labels")
    return labels


def weights_of(sample_weight: Any, X: Any, count: int) -> Tensor:
    if sample_weight is None:
        return torch.ones(count, dtype=torch.float64)
    weights = np.array(plain(_by_instance("sample_weight", sample_weight, X)), np.float64)
    weights = np.full(count, weights) if weights.ndim == 0 else weights
    if weights.shape != (count,):
        raise ValueError(f"sample_weight must have shape [{count}], got {list(weights.shape)}")
    if not (weights.min() >= 0 and weights.max() <= HEAVIEST and weights.any()):
        raise ValueError(
            f"sample_weight must be from 0 to {HEAVIEST:.0e}, and not all weights zero"
        )
    return torch.from_numpy(weights)


def labels_like(y: Any, known: Sequence[Any]) -> list[Any]:
    """Of the same kind as the `known` ones: a file has the text "3" where Python has 3."""
    labels = _plain_labels(y)
    if not labels or not len(known) or isinstance(labels[0], str) == isinstance(known[0], str):
        return labels
    are_texts = isinstance(labels[0], str)
    texts, others = (labels, known) if are_texts else (known, labels)
    if not all(map(_is_whole_number, {*texts})) or isinstance(others[0], bool):
        raise ValueError(
            f"labels must be all text or all numbers; the model has {known[0]!r}, "
            f"and y has {labels[0]!r}"
        )
    return [int(label) if are_texts else label_text(str(label)) for label in labels]


def as_array(labels: Sequence[Any]) -> Array:
    """Of objects, wherever NumPy would change a label to fit it among the others."""
    array = np.array(labels)
    return array if array.tolist() == [*labels] else np.array(labels, object)


def _plain_labels(y: Any) -> list[Any]:
    y = plain(y)
    if np.ma.is_masked(y):
        raise ValueError("y has masked labels; leave those samples out")
    if isinstance(y, (list, tuple)):  # Among text, NumPy would write a NaN as "nan".
        assert_all_finite(np.array([own for own in y if isinstance(own, float)]), input_name="y")
        if y and all(map(_is_integer, y)):  # Among large ones, it might make floats.
            return [int(label) for label in y]
    y = column_or_1d(y, warn=True)
    if y.dtype.kind in "mM":
        raise TypeError(f"labels must be numbers or text, got {y.dtype}; write them as text")
    if not len(y) or _are_large_ids(y):
        return [int(label) for label in y]
    assert_all_finite(y, input_name="y")
    with warnings.catch_warnings(action="ignore"):  # Few samples for each class are fine here.
        check_classification_targets(y)
    # A subclass of str, such as NumPy's, could not be loaded again.
    return [str.__str__(label) if isinstance(label, str) else label for label in y.tolist()]


def _are_large_ids(y: Array) -> bool:
    return y.dtype == object and all(map(_is_integer, y)) and max(y) >= 2**53


def _is_integer(label: Any) -> bool:
    return isinstance(label, numbers.Integral) and not isinstance(label, bool)


def _is_whole_number(text: str) -> bool:
    return text.removeprefix("-").isdecimal() and str(int(text)) == text


def _by_instance(name: str, values: Any, X: Any) -> Any:
    """A panel's labels are found by their index, if they have one of their own."""
    if not (is_panel(X) and hasattr(values, "loc")):
        return values
    instances = instances_of(X).size().index
    if values.index.nlevels == X.index.nlevels:  # There is one for each step.
        groups = instances_of(values)
        if np.any(groups.nunique(dropna=False) > 1):
            raise ValueError(f"{name} must be the same for all steps of an instance")
        values = groups.first()
    if values.index.is_unique and instances.isin(values.index).all():
        return values.loc[instances]
    if [*values.index] != [*range(len(values))]:
        raise ValueError(f"the index of {name} must name each instance of X once")
    return values
