"""Makes up what a wristband's accelerometer would log, for the README and the guides.

python examples/make_recordings.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np

RATE = 50  # rows in a second
GRAVITY = np.array([0, 0, 9.81])

# The cycles that each gesture makes in a second, and its x, y and z at each phase of a cycle.
GESTURES = {
    "circle": (1.2, lambda phase: [3 * np.sin(phase), 3 * np.cos(phase), 0 * phase]),
    "wave": (1.5, lambda phase: [4 * np.sin(phase), 1.5 * np.cos(phase), 0 * phase]),
    "shake": (4.0, lambda phase: [2 * np.sin(phase), 0 * phase, 6 * np.sin(phase)]),
    "knock": (2.0, lambda phase: [0 * phase, 9 * np.sin(phase / 2) ** 16, 0 * phase]),
    "twist": (0.8, lambda phase: [0 * phase, 7 * np.sin(phase), -5 * np.sin(phase) ** 2]),
}


def perform(gesture: str, seconds: int, random: np.random.Generator) -> np.ndarray:
    """Frames [T, 3]. Each performance has its own speed, size and tilt of the wrist."""
    cycles, motion = GESTURES[gesture]
    count = seconds * RATE
    speed = random.uniform(0.85, 1.15) + random.normal(0, 0.3, count)
    phase = np.cumsum(2 * np.pi * cycles * speed / RATE)
    size = random.uniform(0.8, 1.2)
    tilt = np.eye(3) + random.normal(0, 0.08, (3, 3))
    noise = random.normal(0, 0.8, (count, 3))
    return (size * np.stack(motion(phase), 1) + GRAVITY) @ tilt + noise


def write(path: Path, frames: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    table = np.column_stack([np.arange(len(frames)) / RATE, frames])
    np.savetxt(path, table, fmt="%.2f", delimiter=",", header="time,x,y,z", comments="")


def main(folder: Path) -> None:
    random = np.random.default_rng(0)

    def record(name: str, *gestures: str, takes: int = 5) -> None:
        parts = [perform(gesture, 4, random) for gesture in gestures for _ in range(takes)]
        write(folder / name, np.concatenate(parts))

    for gesture in ("circle", "shake", "wave"):
        for person in range(1, 5):
            record(f"recordings/{gesture}/person{person}.csv", gesture)
    for gesture in ("circle", "knock", "shake", "wave"):
        record(f"check/{gesture}/person5.csv", gesture, takes=10)
    record("knock.csv", "knock")
    record("twist.csv", "twist")
    record("today.csv", "wave", "knock", "twist", takes=1)

    # Three wristbands, each of which has met only some gestures.
    bands = {"red": ("circle", "wave"), "green": ("shake", "wave"), "blue": ("knock",)}
    for band, gestures in bands.items():
        for gesture in gestures:
            record(f"bands/{band}/{gesture}/monday.csv", gesture, takes=10)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
