"""Checks what a classifier is given: sequences in any container, and labels of any kind."""

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils import assert_all_finite, check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from fastcl.data import Sequences
from fastcl.data._labels import label_texts

Array = NDArray[Any]


def plain(values: Any) -> Any:
    """A tensor as an array, whatever its device, precision or graph."""
    if not isinstance(values, Tensor):
        return values
    return (values.cpu().double() if values.is_floating_point() else values).numpy(force=True)


def sequences_of(X: Any, channels_first: bool, channels: Any) -> tuple[Sequences, list[str] | None]:
    """With the names of the channels, if each sequence is a data frame.

    Data frames are then read by the names in `channels`, where those are known.
    """
    X, names = plain(X), None
    is_list = isinstance(X, (list, tuple)) or (getattr(X, "ndim", 0) == 1 and X.dtype == object)
    if getattr(getattr(X, "index", None), "nlevels", 1) > 1:  # a panel, as sktime has them
        instances = X.groupby(level=[*range(X.index.nlevels - 1)], sort=False, dropna=False)
        return sequences_of([sequence for _, sequence in instances], False, channels)
    if not is_list:
        # On a single sequence, scikit-learn's check would take a tenth of a prediction.
        is_sound = (
            type(X) is np.ndarray and X.ndim > 1 and X.dtype.kind == "f" and np.isfinite(X).all()
        )
        x = X if is_sound else check_array(X, allow_nd=True, dtype=np.float64, input_name="X")
        if x.ndim > 3 or not x.size:
            raise ValueError(f"X must be [N, T, D] or [N, T] with T >= 1, got {list(x.shape)}")
        x = x[..., None] if x.ndim == 2 else x.swapaxes(1, 2) if channels_first else x
        return _unlabelled(x.reshape(-1, x.shape[2]), len(x) * [x.shape[1]]), None

    items = list(X)
    if items and not channels_first and all(map(_has_names, items)):
        every = [[*map(str, item.columns)] for item in items]
        names = [*(every[0] if channels is None else channels)]
        if others := [own for own in every if sorted(own) != sorted({*names})]:
            raise ValueError(f"each sequence must have the channels {names} once, got {others[0]}")
        items = [
            np.asarray(item, np.float64)[:, [own.index(name) for name in names]]
            for item, own in zip(items, every, strict=True)
        ]
    parts = [np.asarray(plain(own), np.float64) for own in items]
    for index, part in enumerate(parts):
        if part.ndim not in (1, 2) or not part.size:
            raise ValueError(
                f"sequence {index} must be [T, D] or [T] with T >= 1, got {list(part.shape)}"
            )
    parts = [own[:, None] if own.ndim == 1 else own.T if channels_first else own for own in parts]
    if len(widths := {part.shape[1] for part in parts}) != 1:
        raise ValueError(f"X must hold sequences with one number of channels, got {sorted(widths)}")
    if not np.isfinite(frames := np.concatenate(parts)).all():
        index = next(index for index, part in enumerate(parts) if not np.isfinite(part).all())
        raise ValueError(f"sequence {index} contains NaN or infinity")
    return _unlabelled(frames, [len(part) for part in parts]), names


def vectors_of(x: Array) -> Sequences:
    return _unlabelled(x, len(x) * [1])


def labels_of(y: Any, count: int, known: Array | None) -> Array:
    if y is None:
        raise ValueError("this classifier requires y to be passed, but the target y is None")
    if len(y := labels_like(y, known)) != count:
        raise ValueError(f"X has {count:,} samples, and y has {len(y):,} labels")
    return y


def weights_of(sample_weight: Any, count: int) -> Tensor:
    if sample_weight is None:
        return torch.ones(count, dtype=torch.float64)
    weights = np.array(plain(sample_weight), np.float64)
    weights = np.full(count, weights) if weights.ndim == 0 else weights
    if weights.shape != (count,):
        raise ValueError(f"sample_weight must have shape [{count}], got {list(weights.shape)}")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError("sample_weight must be finite and at least 0, and not all weights zero")
    return torch.from_numpy(weights)


def labels_like(y: Any, known: Array | None) -> Array:
    """Of the same kind as the `known` ones: a file has the text "3" where Python has 3."""
    if isinstance(y, (list, tuple)):  # Among text, NumPy would write a NaN as "nan".
        assert_all_finite(np.array([own for own in y if isinstance(own, float)]), input_name="y")
    y = column_or_1d(plain(y), warn=True)
    if not len(y):
        return y if known is None else known[:0]
    assert_all_finite(y, input_name="y")
    with warnings.catch_warnings(action="ignore"):  # Few samples for each class are fine here.
        check_classification_targets(y)
    if y.dtype == object:  # A subclass of str, such as NumPy's, could not be loaded again.
        y = np.array([*map(str.__str__, y)], object)
    if known is None or not len(known) or _is_text(known) == _is_text(y):
        return y
    texts, numbers = (y, known) if _is_text(y) else (known, y)
    try:
        as_numbers = texts.astype(str).astype(np.int64)
        if label_texts("y", as_numbers) == texts.tolist() and numbers.dtype != bool:
            return as_numbers if _is_text(y) else np.array(label_texts("y", y))
    except (OverflowError, ValueError):
        pass
    raise ValueError(
        f"labels must be all text or all numbers; the model has {known.tolist()[0]!r}, "
        f"and y has {y.tolist()[0]!r}"
    )


def _is_text(labels: Array) -> bool:
    return isinstance(labels[0], str)


def _has_names(item: Any) -> bool:
    """The numbers 0, 1, 2, ... are what pandas gives to columns with no names."""
    return hasattr(item, "columns") and [*item.columns] != [*range(len(item.columns))]


def _unlabelled(frames: Array, lengths: list[int]) -> Sequences:
    own = torch.tensor(lengths, device="cpu")
    return Sequences(
        torch.from_numpy(np.array(frames, np.float64, order="C")), own, torch.zeros_like(own)
    )
