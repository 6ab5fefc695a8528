"""Recordings of two channels at 50 Hz, as a logger writes them."""

from pathlib import Path

import numpy as np
import pandas as pd

PACES = {"walk": 0.3, "run": 0.9, "jump": 1.7}


def log(name, rows=200, seed=0, hertz=50):
    random, times = np.random.default_rng(seed), np.arange(rows) / hertz
    angles = 50 * PACES[name] * times[:, None] + random.uniform(0, 6, 2)
    values = (np.sin(angles) + random.normal(0, 0.1, angles.shape)).round(4)
    return pd.DataFrame({"time": times.round(6), "x": values[:, 0], "y": values[:, 1]})


def written(path, content, **options):
    """Of a frame, or of text."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    is_text = isinstance(content, str)
    Path(path).write_text(content if is_text else content.to_csv(index=False, **options))
    return Path(path)


def classes_in(folder, takes=1, seed=0):
    for place, name in enumerate(["walk", "run"]):
        for take in range(takes):
            written(f"{folder}/{name}/{take}.csv", log(name, seed=[seed, place, take]))
    return Path(folder)
