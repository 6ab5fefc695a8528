"""Samples that are unlike every class: those of a dead sensor, and data in other units."""

from typing import Any

import numpy as np

from fastcl.data._labels import Array
from fastcl.data.notes import some_of

UNLIKE = 0.75  # A novelty above this is rare for a known class; bench/strangers.py shows how rare.
DEAD = "{:,} windows got no label, since no channel moves in them and no class is like that."
_MOST_CHANNELS = 6


def is_dead(window: Array, novelty: float) -> bool:
    """For a model that has `usual_ranges`. Resampling leaves a trace of rounding."""
    is_still = (np.ptp(window, axis=0) <= 1e-12 * np.abs(window[0])).all()
    return bool(novelty > UNLIKE and len(window) > 1 and is_still)


def note_on_units(classifier: Any, frames: Array, novelties: Array) -> str | None:
    """If most samples are unlike every class."""
    ranges = classifier.usual_ranges()
    unlike = int((novelties > UNLIKE).sum())
    if ranges is None or 2 * unlike <= len(novelties):
        return None
    text = (
        f"{unlike:,} of {len(novelties):,} samples are unlike every class, so their labels are "
        "doubtful. They may be of a new class, or in other units."
    )
    if len(ranges) != frames.shape[1]:
        return text
    found = np.percentile(frames, [2.5, 97.5], axis=0).T
    names = getattr(
        classifier, "feature_names_in_", [f"channel {n + 1}" for n in range(len(found))]
    )
    unlikeness = np.abs(found - ranges).sum(1) / (np.ptp(ranges, axis=1) + 1e-300)
    lines = [
        f"{names[n]} runs from {found[n, 0]:.3g} to {found[n, 1]:.3g}, and in the model from "
        f"{ranges[n, 0]:.3g} to {ranges[n, 1]:.3g}"
        for n in np.argsort(-unlikeness)
    ]
    return "\n  ".join([f"{text} The usual ranges:", some_of(lines, _MOST_CHANNELS, "\n  ")])
