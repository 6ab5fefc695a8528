"""Sets a limit on novelty from held-out samples."""

import math

import numpy as np
import torch

from fastcl._checks import checked_positive
from fastcl.analytic.features import Columns
from fastcl.analytic.model import Model
from fastcl.estimators.inputs import Samples
from fastcl.estimators.learned import Learned, batches_of

_SAMPLES_TO_RECOGNISE = 100


def novelty_limit(learned: Learned, held_out: Samples, false_refusals: float) -> float:
    """The novelty that this share of further samples exceeds, on average."""
    if not checked_positive("false_refusals", false_refusals) < 1:
        raise ValueError(f"false_refusals must be below 1, got {false_refusals}")
    above = int(false_refusals * (len(held_out) + 1) + 1e-9)
    if not above:
        least = math.ceil(1 / false_refusals) - 1
        raise ValueError(f"that rate needs {least:,} held-out samples, got {len(held_out):,}")
    if isinstance(learned.model, Model) and _seem_learned(learned.model, held_out):
        raise ValueError(
            "the model has learned these samples, so their limit would refuse most others; "
            "pass held-out ones"
        )
    _, novelty = learned.answers(held_out, with_novelty=True)
    return float(np.sort(novelty)[-above])


def _seem_learned(model: Model, samples: Samples) -> bool:
    step = math.ceil(len(samples) / _SAMPLES_TO_RECOGNISE)
    some = samples.take(torch.arange(0, len(samples), step))
    columns = [model.features(x, lengths) for _, x, lengths in batches_of(some)]
    return model.seems_to_hold(Columns.joined(columns))
