"""A model's record of the files that it has learned.

There is a digest for each label of a file. It is taken from the values, so it does not depend on
how the file was saved, and it goes when its class is forgotten.
"""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from fastcl.data.recordings import Recordings
from fastcl.estimators._inputs import labels_like
from fastcl.estimators._tally import Tally


def digests_of(data: Recordings) -> dict[str, str]:
    labels = dict.fromkeys(map(str, data.labels))
    hashes = {label: hashlib.sha256(ascii(label).encode()) for label in labels}
    for label, x in zip(data.labels, data.series(), strict=True):
        hashes[str(label)].update(repr(x.shape).encode() + x.astype("<f8").tobytes())
    return {label: hashed.hexdigest() for label, hashed in hashes.items()}


def learned(classifier: Any) -> dict[str, tuple[Any, float, str]]:
    """For each digest: the label and the weight that its samples have now, and its file's name."""
    if (known := getattr(classifier, "_knowledge", None)) is None:
        return {}
    labels = known.labels.tolist()
    return {
        digest: (labels[place], weight, name)
        for (place, (digest, name)), weight in known.files.items()
    }


def record(classifier: Any, digests: dict[str, str], file: Path) -> None:
    known = classifier._knowledge
    places = known.places(labels_like(np.array([*digests]), known.labels)).tolist()
    new = Tally.of(places, [(digest, file.name) for digest in digests.values()], len(places) * [1])
    classifier._adopt(dataclasses.replace(known, files=known.files.plus(new)))


def erase(classifier: Any, digests: dict[str, str]) -> None:
    known, gone = classifier._knowledge, {*digests.values()}
    kept = Tally({key: weight for key, weight in known.files.items() if key[1][0] not in gone})
    classifier._adopt(dataclasses.replace(known, files=kept))


def file_names(classifier: Any) -> list[str]:
    return [*dict.fromkeys(name for _, _, name in learned(classifier).values())]
