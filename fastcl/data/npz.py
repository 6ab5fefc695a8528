"""Reads the user's own sequences or images from a NumPy archive."""

import math
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from fastcl._errors import one_line
from fastcl.data._arrays import images_in, sequences_in
from fastcl.data._files import LARGEST_ARRAY, AnyPath, check_size, reading
from fastcl.data._labels import Array, Unnumbered, label_texts, labelled, named, names_of
from fastcl.data.images import Images
from fastcl.data.kinds import is_readable, refusal_of
from fastcl.data.samples import DataError, LabelledData, Set
from fastcl.data.sequences import Sequences

_KNOWN = re.compile(r"(x|y|len)(_train|_test)?|class_names")
_LIKE_A_SPLIT = re.compile(r".*(test|val|len).*")


def read_npz(path: AnyPath) -> LabelledData[Sequences]:
    """Reads sequences from NumPy's archive, or raises a `DataError` that names the cause.

    The arrays are `x_train`, `y_train`, `x_test` and `y_test`, with `x_*` as `[N, T, D]` or
    `[N, T]`. With `len_train` and `len_test`, `x_*` may be padded, or have all frames end to end. A
    file with no test split may name its arrays `x`, `y` and `len`.

    Args:
        path: The `.npz` file.
    """
    with reading(path):
        data = _read_splits(path, sequences_in)
        widths = data.train.frames.shape[1], data.test.frames.shape[1]
        if widths[0] != widths[1]:
            raise DataError(f"x_train has {widths[0]} channels but x_test has {widths[1]}")
        return data


def read_image_npz(path: AnyPath) -> LabelledData[Images]:
    """Reads images from NumPy's archive, whose arrays are named as for `read_npz`.

    `x_*` is `[N, H, W]`, `[N, H, W, C]` or `[N, C, H, W]`.

    Args:
        path: The `.npz` file.
    """
    with reading(path):
        data = _read_splits(path, images_in)
        shapes = [list(split.pixels.shape[1:]) for split in (data.train, data.test)]
        if shapes[0] != shapes[1]:
            raise DataError(f"x_train has images of {shapes[0]} but x_test of {shapes[1]}")
        return data


def holds_images(path: AnyPath) -> bool:
    """Whether the training inputs have four dimensions, as only images do."""
    with reading(path):
        arrays, _ = _read_arrays(path)
    return any(arrays[name].ndim == 4 for name in ("x", "x_train") if name in arrays)


def splits_in(path: AnyPath) -> set[str]:
    """The endings of its arrays `x`."""
    with reading(path):
        return {name[1:] for name in _read_arrays(path)[0] if name.startswith("x")}


def read_npz_inputs(
    path: AnyPath, suffixes: tuple[str, ...]
) -> tuple[Unnumbered[Sequences], tuple[str, ...]]:
    """The sequences of the first of these splits that is there, their labels if any, and notes."""
    with reading(path):
        arrays, names = _read_arrays(path)
        for suffix in suffixes:
            if f"x{suffix}" in arrays:
                make, labels = sequences_in(arrays, suffix)
                if "class_names" in arrays:
                    labels = (
                        names_of(labels, label_texts("class_names", arrays["class_names"]))
                        or labels
                    )
                return (make, labels), _notes_on(
                    [n for n in names if not _KNOWN.fullmatch(_plain_name(n))]
                )
        raise DataError(f"lacks x or x_test; it holds {names}")


def _read_splits(
    path: AnyPath, read_split: Callable[[dict[str, Array], str], Unnumbered[Set]]
) -> LabelledData[Set]:
    arrays, names = _read_arrays(path)
    if "x" in arrays and "x_train" in arrays:
        raise DataError("holds both x and x_train; keep the one to train on")
    suffixes = ["" if "x" in arrays else "_train"]
    if any(name.endswith("_test") for name in arrays):
        suffixes.append("_test")
    if missing := [f"{kind}{s}" for s in suffixes for kind in "xy" if f"{kind}{s}" not in arrays]:
        raise DataError(f"lacks {', '.join(missing)}; it holds {names}")

    train, *test = (read_split(arrays, suffix) for suffix in suffixes)
    data = labelled(train, test[0] if test else None)
    if "class_names" in arrays:
        data = named(data, label_texts("class_names", arrays["class_names"]))
    used = {"class_names", *(f"{kind}{s}" for s in suffixes for kind in ("x", "y", "len"))}
    notes = _notes_on([name for name in names if _plain_name(name) not in used])
    return LabelledData(data.train, data.test, data.class_names, data.notes + notes)


def _notes_on(unread: list[str]) -> tuple[str, ...]:
    """A misspelt test split or length would otherwise pass unnoticed."""
    unread = [name for name in unread if _LIKE_A_SPLIT.match(name.lower())]
    return (f"These arrays were not read: {', '.join(unread)}.",) if unread else ()


def _read_arrays(path: AnyPath) -> tuple[dict[str, Array], list[str]]:
    """The arrays that have a meaning here, and the names of all."""
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        if Path(path).suffix and not is_readable(Path(path)):
            raise DataError(refusal_of(Path(path))) from None
        raise DataError("not an .npz archive, or a truncated one") from None

    arrays: dict[str, Array] = {}
    with archive:
        for member in archive.infolist():
            name = _plain_name(member.filename)
            if name in arrays:
                raise DataError(f"two arrays are named {name}, apart from their spelling")
            if _KNOWN.fullmatch(name):
                arrays[name] = _read_member(archive, member, name)
        return arrays, [name.removesuffix(".npy") for name in archive.namelist()]


def _plain_name(name: str) -> str:
    return re.sub(r"^lengths?", "len", name.removesuffix(".npy").lower())


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> Any:
    check_size(name, member.file_size, LARGEST_ARRAY)
    try:
        with archive.open(member) as stream:
            _check_header(stream, name, member.file_size)
        with archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    except DataError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own.
        raise DataError(f"{name} is damaged ({one_line(error)})") from None


def _check_header(stream: IO[bytes], name: str, size: int) -> None:
    """NumPy allocates whatever a header claims."""
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    if dtype.hasobject:
        remedy = (
            "save plain arrays, with ragged sequences end to end and their lengths in len_train "
            "and len_test"
            if name.startswith("x")
            else f"save {name}.astype({'int' if name.startswith('len') else 'str'})"
        )
        raise DataError(f"{name} holds Python objects, which are unsafe to load; {remedy}")
    if math.prod(shape) * max(dtype.itemsize, 1) > size:
        raise DataError(f"{name} is truncated: it claims shape {list(shape)} in {size:,} bytes")
    if stream.tell() + math.prod(shape) * dtype.itemsize < size:
        raise DataError(f"{name} is damaged: it has more bytes than its shape {list(shape)} takes")
