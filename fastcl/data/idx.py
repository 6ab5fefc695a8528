"""Reads the IDX format, in which MNIST is published."""

import math
import re
import struct
from pathlib import Path

import numpy as np

from fastcl.data._arrays import images_in
from fastcl.data._files import LARGEST_ARRAY, AnyPath, check_size, read_up_to, reading, unzipped
from fastcl.data._labels import Array, labelled
from fastcl.data.images import Images
from fastcl.data.samples import DataError, LabelledData

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: "i2", 0x0C: "i4", 0x0D: "f4", 0x0E: "f8"}
_MNIST_FILES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}


def read_idx(path: AnyPath) -> Array:
    """Reads the array in one IDX file.

    Args:
        path: The file, plain or gzipped.
    """
    with reading(path), unzipped(path) as stream:
        magic = stream.read(4)
        if len(magic) < 4 or any(magic[:2]) or magic[2] not in _DTYPES or not 1 <= magic[3] <= 8:
            raise DataError("is not an IDX file")
        dtype, header = np.dtype(_DTYPES[magic[2]]), stream.read(4 * magic[3])
        if len(header) < 4 * magic[3]:
            raise DataError("is truncated within its header")
        shape = struct.unpack(f">{magic[3]}I", header)
        size = math.prod(shape) * dtype.itemsize
        check_size(
            "its header", math.prod(max(n, 1) for n in shape) * dtype.itemsize, LARGEST_ARRAY
        )

        content = read_up_to(stream, size + 1)
        if len(content) != size:
            fault = "is truncated" if len(content) < size else "is too long"
            raise DataError(f"{fault}: shape {list(shape)} takes {size:,} bytes")
        return np.frombuffer(content, dtype.newbyteorder(">")).astype(dtype).reshape(shape)


def read_mnist(folder: AnyPath) -> LabelledData[Images]:
    """Reads MNIST, or a data set whose files have the same names, such as Fashion-MNIST.

    Args:
        folder: It holds the four files, plain or gzipped.
    """
    paths = {key: find_idx(Path(folder), name) for key, name in _MNIST_FILES.items()}
    if missing := [_MNIST_FILES[key] for key, path in paths.items() if path is None]:
        raise DataError(f"{folder}: lacks {', '.join(missing)}, plain or gzipped")
    arrays = {key: read_idx(path) for key, path in paths.items() if path}
    with reading(folder):
        return labelled(images_in(arrays, "_train"), images_in(arrays, "_test"))


def find_idx(folder: Path, name: str) -> Path | None:
    """Some tools unpack `train-images-idx3-ubyte.gz` as `train-images.idx3-ubyte`."""
    pattern = name.replace("-idx", "[-.]idx") + r"(\.gz)?"
    files = (path for path in sorted(folder.glob("*idx*")) if path.is_file())
    return next((path for path in files if re.fullmatch(pattern, path.name)), None)
