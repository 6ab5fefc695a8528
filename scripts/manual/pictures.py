"""Draws the guides' pictures of their made-up data, and the chart of their first comparison.

python -m scripts.manual.pictures
"""

import base64
import tempfile
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from examples import make_media, make_recordings
from fastcl.experiments import run_experiment
from fastcl.experiments.report import figures
from fastcl.experiments.report.groups import groups_of

FOLDER = Path(__file__).resolve().parents[2] / "docs/guide/pictures"


def draw_gestures() -> None:
    random = np.random.default_rng(0)
    figure = Figure(figsize=(8, 2), layout="constrained")
    panels = figure.subplots(1, len(make_recordings.GESTURES), sharey=True)
    for axes, gesture in zip(panels, make_recordings.GESTURES, strict=True):
        frames = make_recordings.perform(gesture, 2, random)
        axes.plot(frames, linewidth=0.8, label=["x", "y", "z"])
        axes.set(title=gesture, xlabel="frame")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastcl"}):
        figure.savefig(FOLDER / "gestures.svg", metadata={"Date": None})


def draw_parts() -> None:
    with tempfile.TemporaryDirectory() as folder:
        make_media.main(Path(folder))
        rows = [
            np.hstack([Image.open(path) for path in sorted(Path(folder, part).iterdir())])
            for part in ("parts/nut", "parts/washer", "more-parts/screw")
        ]
    Image.fromarray(np.vstack(rows)).reduce(2).save(FOLDER / "parts.png")


def draw_forgetting() -> None:
    results = run_experiment("digits", ["naive", "ewc", "replay", "analytic"])
    _, _, encoded = figures.accuracy_so_far(groups_of([results])).partition("base64,")
    (FOLDER / "forgetting.svg").write_bytes(base64.b64decode(encoded))


if __name__ == "__main__":
    draw_gestures()
    draw_parts()
    draw_forgetting()
