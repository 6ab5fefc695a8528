"""The samples that set a model's scaling. They are held until there are enough of them."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from fastcl.data import Scaling, Sequences
from fastcl.estimators._tally import Tally

LEAST_SAMPLES = 10  # that differ, of at least two classes
MOST_VALUES = 2**20  # More of one class are not held, which bounds the file.
LOUDER = 10  # On validation data, a scaling that is off by less costs little.


def are_enough(distinct: Sequences) -> bool:
    is_varied = len(distinct.labels.unique()) > 1 or distinct.frames.numel() > MOST_VALUES
    return len(distinct) >= LEAST_SAMPLES and is_varied


def changes_little(before: Tally, after: Tally) -> bool:
    """Whether it is only more of one class, for which starting over is not worth its cost."""
    classes, items, _ = after.columns()
    is_small = sum(map(len, items)) <= 8 * MOST_VALUES
    return len(before) >= LEAST_SAMPLES and len({*classes}) == 1 and is_small


def were_quiet(scaling: Scaling, samples: Sequences) -> bool:
    """Whether these samples vary far more, in most channels, than those that set `scaling`."""
    if len(varied := distinct(samples)) < LEAST_SAMPLES:
        return False
    is_moving = (varied.frames != varied.frames[0]).any(0)
    is_louder = Scaling.fit(varied.frames).spread > LOUDER * scaling.spread
    return bool(2 * (is_moving & is_louder).sum() > is_moving.sum())


def distinct(samples: Sequences) -> Sequences:
    """In an order of their own, so that neither repeats nor their order change the scaling."""
    parts = np.split(samples.frames.numpy(), samples.lengths.cumsum(0)[:-1].tolist())
    _, firsts = np.unique([hashlib.sha256(part.data).digest() for part in parts], return_index=True)
    return samples.take(torch.from_numpy(firsts))


def as_tally(samples: Sequences, weights: Tensor) -> Tally:
    parts = samples.frames.split(samples.lengths.tolist())
    return Tally.of(samples.labels.tolist(), (x.numpy().tobytes() for x in parts), weights.tolist())


def as_samples(held: Tally, width: int) -> tuple[Sequences, Tensor]:
    """With their weights."""
    classes, items, weights = held.columns()
    frames = torch.from_numpy(np.frombuffer(b"".join(items)).reshape(-1, width).copy())
    lengths = [len(item) // (frames.itemsize * width) for item in items]
    samples = Sequences(frames, *torch.tensor([lengths, classes], dtype=torch.int64))
    return samples, torch.tensor(weights, dtype=torch.float64)
