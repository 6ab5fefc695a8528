"""Reads CIFAR-10 and CIFAR-100, in their binary or their Python version."""

import re
from typing import Any

import numpy as np

from fastcl.data._arrays import images_in
from fastcl.data._files import AnyPath, members, reading
from fastcl.data._labels import Array, labelled, named
from fastcl.data._pickles import read_pickle
from fastcl.data.images import Images
from fastcl.data.samples import DataError, LabelledData

_PIXELS = 3 * 32 * 32
_BATCHES = {
    10: {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]},
    100: {"train": ["train"], "test": ["test"]},
}
_NAME_FILES = r"batches\.meta(\.txt)?|meta|fine_label_names\.txt"
_FILES = re.compile(rf"(data_batch_[1-5]|test_batch|train|test)(\.bin)?|{_NAME_FILES}")


def read_cifar(path: AnyPath) -> LabelledData[Images]:
    """Reads CIFAR-10, or CIFAR-100 with its fine labels.

    Args:
        path: A published archive of the binary or the Python version, or its unpacked folder.
    """
    with reading(path):
        files: dict[str, tuple[str, bytes]] = {}
        for name, content in members(path, lambda name: _FILES.fullmatch(name.name)):
            stem = name.rpartition("/")[2].removesuffix(".bin").removesuffix(".txt")
            if files.setdefault(stem, (name, content))[0] != name:
                raise DataError(f"holds both {files[stem][0]} and {name}; name one version")

        classes = 100 if files.keys() & {"train", "test"} else 10
        arrays = {}
        for split, stems in _BATCHES[classes].items():
            if missing := [stem for stem in stems if stem not in files]:
                raise DataError(f"lacks {', '.join(missing)} of CIFAR-{classes}")
            pixels, labels = zip(*(_read_batch(*files[s], classes) for s in stems), strict=True)
            arrays[f"x_{split}"] = np.concatenate(pixels).reshape(-1, 3, 32, 32)
            arrays[f"y_{split}"] = np.concatenate(labels)
        data = labelled(images_in(arrays, "_train"), images_in(arrays, "_test"))
        for stem in files.keys() & {"batches.meta", "meta", "fine_label_names"}:
            data = named(data, _read_names(*files[stem]))
        return data


def _read_batch(name: str, content: bytes, classes: int) -> tuple[Array, Array]:
    with reading(name):
        pixels, labels = (_binary if name.endswith(".bin") else _pickled)(content, classes)
        if not ((labels >= 0) & (labels < classes)).all():
            raise DataError(f"has labels outside 0..{classes - 1}")
        return pixels, labels


def _binary(content: bytes, classes: int) -> tuple[Array, Array]:
    label_bytes = 1 if classes == 10 else 2  # The coarse label comes first.
    size = label_bytes + _PIXELS
    if not content or len(content) % size:
        raise DataError(f"is truncated: {len(content):,} bytes are no whole records of {size:,}")
    records = np.frombuffer(content, np.uint8).reshape(-1, size)
    return records[:, label_bytes:], records[:, label_bytes - 1]


def _pickled(content: bytes, classes: int) -> tuple[Array, Array]:
    batch, key = _read_dict(content), "labels" if classes == 10 else "fine_labels"
    pixels, labels = batch.get("data"), batch.get(key)
    if not isinstance(pixels, np.ndarray) or pixels.dtype != "u1" or pixels.shape[1:] != (_PIXELS,):
        raise DataError(f"must hold data as bytes [N, {_PIXELS}]")
    labels = labels.tolist() if isinstance(labels, np.ndarray) else labels
    is_numbers = isinstance(labels, list) and all(type(label) is int for label in labels)
    if not is_numbers or len(labels) != len(pixels):  # type: ignore[arg-type]
        raise DataError(f"must hold {key} as one integer for each of its {len(pixels)} images")
    return pixels, np.array(labels)


def _read_names(name: str, content: bytes) -> list[str]:
    if name.endswith(".txt"):
        return content.decode("utf-8-sig", "replace").split()
    with reading(name):
        meta = _read_dict(content)
    names = meta.get("label_names", meta.get("fine_label_names"))
    return [_text(name) for name in names] if isinstance(names, list) else []


def _read_dict(content: bytes) -> dict[str, Any]:
    value = read_pickle(content)
    if not isinstance(value, dict):
        raise DataError(f"must hold a dict, got {type(value).__name__}")
    return {_text(key): item for key, item in value.items()}


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else type(value).__name__
