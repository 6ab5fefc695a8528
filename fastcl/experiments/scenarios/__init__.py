"""The built-in scenarios, and the one that the path of a file makes."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fastcl.data import DataError, LabelledData, load_digits
from fastcl.experiments.recipe import COPY, IMAGES, SEQUENCES, Preset, Recipe
from fastcl.experiments.scenarios import presets, sources
from fastcl.experiments.scenarios.copy_task import copy_stream
from fastcl.experiments.scenarios.stream import (
    Stream,
    permuted_images,
    split_images,
    split_sequences,
)
from fastcl.experiments.scenarios.strokes import stroke_sequence_stream


@dataclasses.dataclass(frozen=True)
class Scenario:
    summary: str
    kind: str
    presets: Mapping[str, Preset]  # The first is the default.
    load: Callable[[Path | None], LabelledData[Any] | None]
    build: Callable[[Any, Recipe], Stream]


SCENARIOS = {
    "digits": Scenario(
        "scikit-learn's 8 x 8 digits, row by row; no download",
        SEQUENCES,
        presets.SEQUENCES,
        lambda _: load_digits(),
        split_sequences,
    ),
    "copy": Scenario(
        "repeat 5, 12, ..., 40 rows of random bits; no download",
        COPY,
        presets.COPY,
        lambda _: None,
        lambda _, recipe: copy_stream(recipe),
    ),
    "stroke-digits": Scenario(
        "MNIST as pen strokes, two digits to a task",
        SEQUENCES,
        presets.STROKE_DIGITS,
        sources.strokes,
        partial(split_sequences, order=[2, 3, 0, 1, 4, 5, 6, 7, 8, 9]),
    ),
    "stroke-sequences": Scenario(
        "100 words of five stroke digits; --suffix N adds a common ending",
        SEQUENCES,
        presets.STROKE_SEQUENCES,
        sources.strokes,
        stroke_sequence_stream,
    ),
    "audioset": Scenario(
        "40 sound classes in four tasks",
        SEQUENCES,
        presets.AUDIOSET,
        sources.audioset,
        partial(split_sequences, centre=128, spread=128),
    ),
    "permuted-mnist": Scenario(
        "MNIST under four orders of its pixels",
        IMAGES,
        presets.PERMUTED_MNIST,
        sources.mnist,
        permuted_images,
    ),
    "split-mnist": Scenario(
        "MNIST, two digits to a task, with one head",
        IMAGES,
        presets.SPLIT_MNIST,
        sources.mnist,
        partial(split_images, is_convolutional=False),
    ),
    "split-cifar10": Scenario(
        "CIFAR-10 in five tasks, with the task given",
        IMAGES,
        presets.CIFAR10,
        partial(sources.cifar, 10),
        partial(split_images, is_convolutional=True),
    ),
    "split-cifar100": Scenario(
        "CIFAR-100 in ten tasks, with the task given",
        IMAGES,
        presets.CIFAR100,
        partial(sources.cifar, 100),
        partial(split_images, is_convolutional=True),
    ),
}


def find_scenario(name: str) -> Scenario:
    if name in SCENARIOS:
        return SCENARIOS[name]
    path = Path(name)
    if not path.suffix and not path.exists():
        raise DataError(f"{name}: no such file, and not one of {', '.join(SCENARIOS)}")
    return Scenario(
        name, SEQUENCES, presets.SEQUENCES, lambda _: sources.own_sequences(path), split_sequences
    )
