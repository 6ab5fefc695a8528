"""File readers and task streams."""

from fastcl.data.audioset import read_audioset
from fastcl.data.cifar import read_cifar
from fastcl.data.digits import load_digits
from fastcl.data.idx import read_idx, read_mnist
from fastcl.data.images import Images
from fastcl.data.npz import read_image_npz, read_npz
from fastcl.data.samples import DataError, LabelledData
from fastcl.data.scaling import Scaling
from fastcl.data.sequences import Sequences, collate_sequences
from fastcl.data.strokes import read_strokes
from fastcl.data.tasks import permute, split_by_class
from fastcl.data.ts import read_ts

__all__ = [
    "DataError",
    "Images",
    "LabelledData",
    "Scaling",
    "Sequences",
    "collate_sequences",
    "load_digits",
    "permute",
    "read_audioset",
    "read_cifar",
    "read_idx",
    "read_image_npz",
    "read_mnist",
    "read_npz",
    "read_strokes",
    "read_ts",
    "split_by_class",
]
