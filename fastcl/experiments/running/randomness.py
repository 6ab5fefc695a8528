"""The global generators, from any of which the user's own method, model or data may draw."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextlib.contextmanager
def forked() -> Iterator[None]:
    """Leaves the caller's random state alone."""
    for_python, for_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(for_python)
        np.random.set_state(for_numpy)
