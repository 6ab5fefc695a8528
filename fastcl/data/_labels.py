"""Numbers the classes of a file, whatever form its labels have."""

import decimal
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastcl.data.samples import DataError, LabelledData, Set

Array = NDArray[Any]
Unnumbered = tuple[Callable[[Tensor], Set], list[str]]  # Makes the set, given its class indices.

_WHOLE_FLOAT = re.compile(r"[+-]?\d+\.0*|[+-]?\d\.\d+e\+?\d\d?", re.IGNORECASE)


def labelled(train: Unnumbered[Set], test: Unnumbered[Set] | None) -> LabelledData[Set]:
    """Numbers the classes in label order. With no `test`, holds some of `train` out."""
    classes = sorted(set(train[1]), key=label_order)
    index = {label: position for position, label in enumerate(classes)}

    def numbered(make: Callable[[Tensor], Set], labels: list[str]) -> Set:
        return make(torch.tensor([index[label] for label in labels], device="cpu"))

    if test is None:
        return LabelledData.split_from(numbered(*train), classes)
    if unseen := set(test[1]) - set(classes):
        raise DataError(f"the test split has the label {min(unseen)!r}, which training lacks")
    return LabelledData(numbered(*train), numbered(*test), classes)


def label_texts(name: str, y: Array) -> list[str]:
    """An array's labels as text, so that 1, 1.0 and "1" are one class."""
    y = vector(name, y)
    if y.dtype.kind == "f":
        if not np.isfinite(y).all():
            raise DataError(f"{name} has a NaN or infinite label")
        return [str(int(label)) if label.is_integer() else str(label) for label in y]
    if y.dtype.kind == "S":
        return [label_text(label.decode(errors="backslashreplace")) for label in y.tolist()]
    if y.dtype.kind not in "biuU":
        raise DataError(f"{name} must hold numbers or strings, got {y.dtype}")
    if y.dtype.kind == "U" and _has_no_character(y):
        raise DataError(f"{name} is damaged: its text is not Unicode")
    return [label_text(str(label)) for label in y.tolist()]


def _has_no_character(texts: Array) -> bool:
    """NumPy takes any 32 bits as a character, and Python then fails on the string."""
    codes = np.frombuffer(texts.tobytes(), np.dtype("u4").newbyteorder(texts.dtype.byteorder))
    return bool(((codes > 0x10FFFF) | (codes >> 11 == 0xD800 >> 11)).any())


def label_text(text: str) -> str:
    """Writes "1.0" and "1.000e+00" as "1". Any other text, such as "007", stays."""
    text = unicodedata.normalize("NFC", text)  # macOS writes an accent apart from its letter.
    if _WHOLE_FLOAT.fullmatch(text) and (value := decimal.Decimal(text)) == int(value):
        return str(int(value))
    return text


def vector(name: str, array: Array) -> Array:
    if array.size == 0:
        raise DataError(f"{name} is empty")
    if array.ndim == 0 or array.size not in array.shape:
        raise DataError(f"{name} must have one value per sample, got shape {list(array.shape)}")
    return array.reshape(-1)


def named(data: LabelledData[Set], names: Iterable[str]) -> LabelledData[Set]:
    """`data` with the names of classes 0, 1, ..., or with a note if they do not fit its labels."""
    names = list(names)
    own = names_of(data.class_names, names)
    if own is None:
        note = f"The {len(names)} class names were not used: they must differ, and name 0, 1, ..."
        return LabelledData(data.train, data.test, data.class_names, (*data.notes, note))
    return LabelledData(data.train, data.test, own, data.notes)


def names_of(labels: list[str], names: list[str]) -> list[str] | None:
    """The labels as names, if they are names already or all count from 0 through them."""
    by_label = {str(number): name for number, name in enumerate(names)}
    if len(set(names)) == len(names) and set(labels) <= by_label.keys():
        return [by_label[label] for label in labels]
    return labels if set(labels) <= set(names) else None


def label_order(label: str) -> tuple[float, str]:
    """Numbers by value, then the rest by their text."""
    try:
        value = float(label)
    except ValueError:
        value = np.inf
    return (value if np.isfinite(value) else np.inf), label
