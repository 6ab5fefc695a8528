"""What a classifier keeps of its encoder, so that no other one can take its place."""

import hashlib
from typing import TypedDict

import numpy as np
from torch import nn

_ROUNDING = 0.01  # as a share of an embedding's length


class Pin(TypedDict):
    name: str
    commit: str | None
    digest: str  # of the weights
    probe: list[
        float
    ]  # one fixed input's embedding, which the tokenizer and the pooling affect too


def digest_of(network: nn.Module) -> str:
    """Of the values alone, since neither the kind of file nor a library's names for them matter.

    A pooler is left out: it is not used, and where a file lacks it, it is drawn at random.
    """
    digests = {
        hashlib.sha256(weight.cpu().contiguous().numpy()).digest()
        for name, weight in network.state_dict().items()
        if weight.is_floating_point() and "pooler" not in name
    }
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def difference(ours: Pin, theirs: Pin) -> str | None:
    """What `theirs` has that `ours` has not, if anything."""
    if theirs["digest"] != ours["digest"]:
        return "other weights"
    expected, given = np.array(ours["probe"]), np.array(theirs["probe"])
    if expected.shape == given.shape:
        error = np.linalg.norm(given - expected) / np.linalg.norm(expected)
        if error < _ROUNDING:
            return None
    return "the same weights, but another tokenizer, prompt, pooling or scaling"


def described(pin: Pin) -> str:
    commit = f"commit {pin['commit']}, " if pin["commit"] else ""
    return f"{pin['name']} ({commit}digest {pin['digest'][:12]})"
