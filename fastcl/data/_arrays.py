"""Checks a file's arrays, and makes samples of them.

A split is `x`, `y` and perhaps `len`, each followed by a suffix such as `_train`.
"""

from functools import partial

import numpy as np
import torch

from fastcl.data._labels import Array, Unnumbered, label_texts, vector
from fastcl.data.images import Images
from fastcl.data.samples import DataError
from fastcl.data.sequences import Sequences


def sequences_in(arrays: dict[str, Array], suffix: str) -> Unnumbered[Sequences]:
    """The labels are an empty list if the split has none."""
    frames, lengths = _frames(suffix, arrays[f"x{suffix}"], arrays.get(f"len{suffix}"))
    hint = "" if f"len{suffix}" in arrays else f"; ragged sequences need len{suffix}"
    labels = _labels(arrays, suffix, len(lengths), "sequences", hint)
    return partial(Sequences, torch.from_numpy(frames), torch.from_numpy(lengths)), labels


def images_in(arrays: dict[str, Array], suffix: str) -> Unnumbered[Images]:
    name, x = f"x{suffix}", arrays[f"x{suffix}"]
    channels = {1, 3, 4}
    if x.ndim == 3:
        x = x[:, None]
    elif x.ndim != 4 or (x.shape[1] in channels) == (x.shape[3] in channels):
        raise DataError(
            f"{name} must be [N, H, W], [N, H, W, C] or [N, C, H, W], got {list(x.shape)}"
        )
    elif x.shape[3] in channels:
        x = x.transpose(0, 3, 1, 2)
    if x.size == 0:
        raise DataError(f"{name} is empty")
    if x.dtype.kind not in "iuf" or not (x.min() >= 0 and x.max() <= 255):
        raise DataError(f"{name} must hold pixels in 0..255, or floats in 0..1")
    if x.dtype.kind == "f":
        x = (x * 255 if x.max() <= 1 else x).round()
    pixels = torch.from_numpy(np.array(x, np.uint8, order="C"))
    return partial(Images, pixels), _labels(arrays, suffix, len(x), "images")


def _labels(
    arrays: dict[str, Array], suffix: str, count: int, kind: str, hint: str = ""
) -> list[str]:
    if f"y{suffix}" not in arrays:
        return []
    labels = label_texts(f"y{suffix}", arrays[f"y{suffix}"])
    if len(labels) != count:
        raise DataError(
            f"x{suffix} has {count} {kind} but y{suffix} has {len(labels)} labels{hint}"
        )
    return labels


def _frames(suffix: str, x: Array, lengths: Array | None) -> tuple[Array, Array]:
    """All real frames end to end, [F, D] in float64, and the lengths."""
    name, shape = f"x{suffix}", list(x.shape)
    if x.dtype.kind not in "biuf":
        raise DataError(f"{name} must hold real numbers, got {x.dtype}")
    if x.size == 0:
        raise DataError(f"{name} is empty, with shape {shape}")
    if not (2 if lengths is None else 1) <= x.ndim <= 3:
        raise DataError(f"{name} must be [N, T, D], [N, T] or frames with len{suffix}, got {shape}")

    lacks_lengths = lengths is None
    lengths = np.full(len(x), x.shape[1]) if lengths is None else _lengths(suffix, lengths, x.size)
    is_padded = x.ndim > 1 and len(x) == len(lengths)
    if x.ndim < 3 and len(x) == lengths.sum():
        frames = x.reshape(len(x), -1)
    elif not is_padded:
        raise DataError(
            f"len{suffix} has {len(lengths)} lengths that add up to {lengths.sum()}, "
            f"but {name} has shape {shape}"
        )
    elif lengths.max() > x.shape[1]:
        raise DataError(f"len{suffix} reaches {lengths.max()}, but {name} has {x.shape[1]} steps")
    else:
        frames = x.reshape(*x.shape[:2], -1)[np.arange(x.shape[1]) < lengths[:, None]]

    frames = np.array(frames, dtype=np.float64, order="C")
    if not (finite := np.isfinite(frames).all(1)).all():
        sequence = np.searchsorted(lengths.cumsum(), finite.argmin(), side="right")
        hint = f"; if that is padding, add len{suffix}" if lacks_lengths else ""
        raise DataError(f"{name} has a NaN or infinite value in sequence {sequence}{hint}")
    return frames, lengths


def _lengths(suffix: str, lengths: Array, limit: int) -> Array:
    name = f"len{suffix}"
    lengths = vector(name, lengths)
    if lengths.dtype.kind not in "iuf":
        raise DataError(f"{name} must hold whole numbers, got {lengths.dtype}")
    values = lengths.astype(np.float64)
    if not (valid := (values >= 1) & (values <= limit) & (values == values.round())).all():
        raise DataError(
            f"{name} must hold whole numbers from 1 to the size of x{suffix}, "
            f"got {lengths[valid.argmin()]} for sequence {valid.argmin()}"
        )
    return lengths.astype(np.int64)
