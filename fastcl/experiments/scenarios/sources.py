"""Loads the data of each scenario, from the user's folder, the cache or a download."""

import dataclasses
from pathlib import Path

from fastcl import data as readers
from fastcl.data import DataError, Images, LabelledData, Sequences
from fastcl.data.downloads import fetch, locate
from fastcl.data.idx import find_idx
from fastcl.data.samples import Set

# Table 11 of the GIM paper: indices in AudioSet's list of labels, ten to a task.
AUDIOSET_CLASSES = [
    *(4, 6, 10, 525, 14, 15, 17, 18, 21, 23),
    *(368, 369, 377, 382, 386, 387, 390, 391, 398, 400),
    *(403, 407, 411, 414, 415, 419, 421, 442, 450, 452),
    *(453, 454, 467, 468, 469, 470, 471, 481, 483, 493),
]


def own_sequences(path: Path) -> LabelledData[Sequences]:
    if path.is_dir():
        found = [p for p in sorted(path.iterdir()) if p.name.lower().endswith("train.ts")]
        if len(found) != 1:
            raise DataError(f"{path}: is a directory; name an .npz or a .ts file")
        path = found[0]
    return readers.read_ts(path) if path.suffix.lower() == ".ts" else readers.read_npz(path)


def strokes(data: Path | None) -> LabelledData[Sequences]:
    patterns = (
        "sequences.tar.gz",
        "regenerated.npz",
        "strokes.npz",
        "sequences/*img-0-inputdata.txt",
    )
    path = locate("strokes", patterns, data)
    if path.suffix != ".npz":
        return _marked(readers.read_strokes(path.parent if path.suffix == ".txt" else path), 60_000)
    loaded = readers.read_npz(path)
    if loaded.class_names != list("0123456789"):
        raise DataError(f"{path}: must hold the digits 0 to 9")
    note = f"{path.name} is not de Jong's archive: it counts as regenerated strokes."
    return dataclasses.replace(loaded, notes=(*loaded.notes, note))


def audioset(data: Path | None) -> LabelledData[Sequences]:
    path = locate("audioset", ("features.tar.gz", "features*.tar*", "audioset_v1_embeddings"), data)
    return _marked(readers.read_audioset(path, AUDIOSET_CLASSES), 15_552)


def mnist(data: Path | None) -> LabelledData[Images]:
    path = locate("mnist", ("train-images?idx3-ubyte*", "mnist.npz"), data)
    if path.suffix == ".npz":
        return _marked(readers.read_image_npz(path), 60_000)
    folder = path.parent
    if data is None and not find_idx(folder, "t10k-labels-idx1-ubyte"):
        fetch("mnist", folder)  # An earlier download broke off.
    return _marked(readers.read_mnist(folder), 60_000)


def cifar(classes: int, data: Path | None) -> LabelledData[Images]:
    patterns = [f"cifar-{classes}-{end}" for end in ("binary*", "python*", "batches-*")]
    path = locate(f"cifar{classes}", [*patterns, f"cifar{classes}.npz"], data)
    if path.suffix == ".npz":
        return _marked(readers.read_image_npz(path), 50_000)
    loaded = readers.read_cifar(path)
    if (len(loaded.class_names) > 10) != (classes == 100):
        raise DataError(f"{path}: has {len(loaded.class_names)} classes, so is not CIFAR-{classes}")
    return _marked(loaded, 50_000)


def _marked(data: LabelledData[Set], published: int) -> LabelledData[Set]:
    if len(data.train) >= published:
        return data
    note = f"This is a subset: {len(data.train):,} training samples of the published {published:,}."
    return dataclasses.replace(data, notes=(*data.notes, note))
