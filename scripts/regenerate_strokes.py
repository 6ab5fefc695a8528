"""Traces MNIST's digits as pen strokes, after de Jong's Sequential Stroke MNIST.

    python scripts/regenerate_strokes.py MNIST_DIR regenerated.npz

For use where his archive cannot be had. Ties between equally near pixels fall at random, so some
digits take another path than his.
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from fastcl.data import read_mnist

Mask = NDArray[np.bool_]
Integers = NDArray[np.int64]

DIAGONALS_TOO = np.ones((3, 3), int)
CLOCKWISE = [(-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)]  # from north
TOURS = 10
PEN_LIFT, DIGIT_END = (0, 0, 1, 0), (0, 0, 1, 1)


def threshold(image: NDArray[np.uint8]) -> Mask:
    """The ink above the highest level that keeps its pieces, and half of its pixels."""

    def pieces(ink: Mask) -> tuple[int, int]:
        return ndimage.label(ink)[1], ndimage.label(ink, DIAGONALS_TOO)[1]

    kept = image > 0
    expected, area = pieces(kept), kept.sum()
    for level in range(25, 250, 25):
        ink = image > level
        if pieces(ink) != expected or 2 * ink.sum() < area:
            break
        kept = ink
    return kept


def thin(ink: Mask) -> Mask:
    """Two rounds of Zhang and Suen's thinning, without pieces of one or two pixels."""
    ink, (height, width) = ink.copy(), ink.shape
    for is_second_half in (False, True, False, True):
        ring = np.stack([ink[1 + r : height - 1 + r, 1 + c : width - 1 + c] for r, c in CLOCKWISE])
        north, east, south, west = ring[::2]
        count, crossings = ring.sum(0), (~ring & np.roll(ring, -1, 0)).sum(0)
        is_inside = (
            north & west & (east | south) if is_second_half else east & south & (north | west)
        )
        ink[1:-1, 1:-1] &= ~((count >= 2) & (count <= 6) & (crossings == 1) & ~is_inside)
    labels, _ = ndimage.label(ink, DIAGONALS_TOO)
    kept = ink & (np.bincount(labels.ravel())[labels] > 2)
    return kept if kept.any() else ink


def tour(ink: Mask, random: np.random.Generator) -> Integers:
    """Every pixel as (column, row), along the cheapest of several greedy closed tours."""
    points = np.argwhere(ink.T)
    offsets = np.abs(points[:, None] - points)
    costs = (offsets**3).sum(2)
    is_end = (offsets.max(2) == 1).sum(1) <= 1
    starts = np.flatnonzero(is_end) if is_end.any() else np.arange(len(points))

    paths = np.full((TOURS, len(points)), starts[points[starts].sum(1).argmin()])
    visited = np.zeros(paths.shape)
    for step in range(1, len(points)):
        visited[np.arange(TOURS), paths[:, step - 1]] = np.inf
        # Costs are whole numbers, so the noise only breaks ties.
        paths[:, step] = (costs[paths[:, step - 1]] + visited + random.random(paths.shape)).argmin(
            1
        )
    return points[paths[costs[paths, np.roll(paths, 1, 1)].sum(1).argmin()]]


def strokes(image: NDArray[np.uint8], random: np.random.Generator) -> Integers:
    """Rows of `dx dy eos eod`. The first is the start's column and row, counted from 1."""
    points = tour(thin(threshold(image)), random)
    rows = [(*points[0] + 1, 0, 0)]
    for index, move in enumerate(np.diff(points, axis=0), 1):
        if np.abs(move).max() > 1 and index < len(points) - 1:
            rows.append(PEN_LIFT)
        rows.append((*move, 0, 0))
    return np.array([*rows, DIGIT_END])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mnist", type=Path, help="the folder of MNIST's four files")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists already")

    data, random, arrays = read_mnist(arguments.mnist), np.random.default_rng(0), {}
    for name, split in (("train", data.train), ("test", data.test)):
        digits = [strokes(image, random) for image in split.pixels[:, 0].numpy()]
        arrays[f"x_{name}"] = np.concatenate(digits).astype(np.int8)
        arrays[f"len_{name}"] = np.array([len(digit) for digit in digits])
        arrays[f"y_{name}"] = split.labels.numpy()
    with arguments.out.open("xb") as file:
        np.savez_compressed(file, **arrays)


if __name__ == "__main__":
    main()
