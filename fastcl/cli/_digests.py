"""A model's record of the files that it has learned.

There is a digest for each label of a file. It is taken from the values, so it does not depend on
how the file was saved, and it goes when its class is forgotten.
"""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastcl.data.recordings import Recordings
from fastcl.estimators._inputs import labels_like
from fastcl.estimators._tally import Tally


class Lot(NamedTuple):
    """The sequences of one label in one file."""

    label: str
    file: str
    digest: str
    rows: list[int]


def lots_of(data: Recordings, first: Path) -> list[Lot]:
    files, groups = data.keys.get("file", len(data.labels) * [str(first)]), dict[Any, list[int]]()
    for row, key in enumerate(zip(data.labels, files, strict=True)):
        groups.setdefault(key, []).append(row)
    lots = []
    for (label, file), rows in groups.items():
        hashed = hashlib.sha256(ascii(str(label)).encode())
        for x in data.series(rows):
            hashed.update(repr(x.shape).encode() + x.astype("<f8").tobytes())
        # A class's folder is part of the name.
        name = "/".join(Path(file).parts[-2 if Path(file).parent.name == label else -1 :])
        lots.append(Lot(str(label), name, hashed.hexdigest(), rows))
    return lots


def learned(classifier: Any) -> dict[str, tuple[Any, float, str]]:
    """For each digest: the label and the weight that its samples have now, and its file's name."""
    if (known := getattr(classifier, "_knowledge", None)) is None:
        return {}
    labels = known.labels.tolist()
    return {
        digest: (labels[place], weight, name)
        for (place, (digest, name)), weight in known.files.items()
    }


def record(classifier: Any, lots: list[Lot]) -> None:
    known = classifier._knowledge
    places = known.places(labels_like(np.array([lot.label for lot in lots]), known.labels))
    new = Tally.of(places.tolist(), [(lot.digest, lot.file) for lot in lots], len(lots) * [1])
    classifier._adopt(dataclasses.replace(known, files=known.files.plus(new)))


def erase(classifier: Any, lots: list[Lot]) -> None:
    known, gone = classifier._knowledge, {lot.digest for lot in lots}
    kept = Tally({key: weight for key, weight in known.files.items() if key[1][0] not in gone})
    classifier._adopt(dataclasses.replace(known, files=kept))


def file_names(classifier: Any) -> list[str]:
    return [*dict.fromkeys(name for _, _, name in learned(classifier).values())]
