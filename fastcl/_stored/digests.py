"""How format 3 recorded a file: a SHA-256 of each label's name and of its sequences as cut."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray

KIND = "sha256"


def source_of(label: Any, record: tuple[str, str], weight: float) -> dict[str, Any]:
    """The fields of a `Source`."""
    digest, file = record
    digests = torch.tensor([_shortened(bytes.fromhex(digest))], device="cpu")
    return {"file": file, "label": label, "weight": weight, "kind": KIND, "digests": digests}


def running_digests(label: str, sequences: Iterable[NDArray[Any]]) -> Iterator[int]:
    """What would have been recorded, had the file ended after each of these."""
    running = hashlib.sha256(ascii(label).encode())
    for x in sequences:
        running.update(repr(x.shape).encode() + x.astype("<f8").tobytes())
        yield _shortened(running.digest())


def _shortened(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little", signed=True)
