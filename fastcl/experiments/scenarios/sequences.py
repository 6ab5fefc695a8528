"""Labelled sequences: their scaling and their tasks, and scikit-learn's digits."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from fastcl.data import LabelledData, Scaling, Sequences, load_digits
from fastcl.experiments.recipe import SEQUENCES, Recipe
from fastcl.experiments.scenarios.scenario import Scenario, own_presets
from fastcl.experiments.scenarios.stream import Stream, for_scoring, split_into_tasks


def sequence_stream(
    parts: list[LabelledData[Sequences]],
    recipe: Recipe,
    seed: int,
    order: list[int] | None = None,
    **fixed: float,
) -> Stream:
    unscaled = split_into_tasks(parts, recipe, seed, order)
    every = (for_scoring(part, recipe).train for part in parts)
    scaling = scaling_for(unscaled[0].train, every, recipe, **fixed)
    tasks = [task.mapped(lambda samples: scaled(samples, scaling)) for task in unscaled]
    return Stream(SEQUENCES, tasks, parts[0].class_names, scaling, unscaled=unscaled)


def scaling_for(
    first: Any, every: Iterable[Sequences], recipe: Recipe, centre: float = 0, spread: float = 1
) -> Scaling:
    """From the first task's samples. `centre` and `spread` are the scenario's fixed scaling."""
    frames = first.frames
    if recipe.scaling == "fitted" and recipe.scale_on == "all-tasks":
        return Scaling.fit(torch.cat([own.frames for own in every]), robust=False)
    if recipe.scaling == "fitted":
        return Scaling.fit(frames)
    ones = torch.ones(frames.shape[1], dtype=torch.float64)
    return Scaling(centre * ones, spread * ones, compress=False)


def scaled(samples: Sequences, scaling: Scaling) -> Sequences:
    return dataclasses.replace(samples, frames=scaling(samples.frames))


DIGITS = Scenario(
    "scikit-learn's 8 x 8 digits, row by row; no download",
    SEQUENCES,
    own_presets(),
    lambda _: [load_digits()],
    sequence_stream,
)
