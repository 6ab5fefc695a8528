"""What a scenario is, and the presets from which the families of data start.

A preset called `paper` follows the paper; `tuned` and `quick` are ours.
"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fastcl.data import LabelledData
from fastcl.data.samples import Set
from fastcl.experiments.recipe import Preset, Recipe
from fastcl.experiments.scenarios.stream import Stream


@dataclasses.dataclass(frozen=True)
class Scenario:
    summary: str
    kind: str
    presets: Mapping[str, Preset]  # The first is the default.
    # Gives no part for generated data, one for a data set, or one for each task.
    load: Callable[[Path | None], list[LabelledData[Any]]]
    build: Callable[[list[Any], Recipe, int], Stream]  # from those parts, a recipe and a seed
    splits_classes: bool = True  # If so, their order can be shuffled.


WHOLE_MEMORY = {"sample_size": 0}
PAPERS_GEM = {**WHOLE_MEMORY, "project_step": False}

OWN_DATA = Preset(Recipe(), {"gem": WHOLE_MEMORY, "agem": WHOLE_MEMORY})

# The GIM paper gives no lengths of training, so `steps` is ours throughout.
GIM_PAPER = OWN_DATA.changed(
    scaling="fixed",
    batch_size=4,
    optimizer="rmsprop",
    learning_rate=3e-5,
    schedule="constant",
    momentum=0.9,
    weight_decay=1e-3,
    clip_norm=5.0,
    memory_start="orthogonal",
    stable_memory=False,
    gate_learning_rate=1e-4,
    gate_weight_decay=1e-3,
)

# The embedding paper gives no strength for EWC: 1,000 is the default in its authors' code.
EMBEDDING_PAPER = Preset(
    Recipe(
        scaling="fixed",
        batch_size=64,
        learning_rate=1e-3,
        schedule="constant",
        clip_norm=0.0,
        memory_size=100,
        ridge=1e-3,
        ewc_strength=1e3,
        ewc_decay=1.0,
        si_strength=0.01,
        two_step=True,
    ),
    {"gem": {"memory_size": 200, **PAPERS_GEM}, "agem": PAPERS_GEM},
)


def own_presets(**settings: Any) -> dict[str, Preset]:
    """For data that no paper has a recipe for."""
    default = OWN_DATA.changed(**settings)
    return {"default": default, "quick": default.changed(steps=100, test_samples=500)}


def default_task_count(data: LabelledData[Any]) -> int:
    """Five, or fewer to give each task two classes."""
    return max(1, min(5, len(data.train.labels.unique()) // 2))


def marked(data: LabelledData[Set], published: int) -> LabelledData[Set]:
    """With a note, if it has fewer training samples than the published set."""
    if len(data.train) >= published:
        return data
    note = f"This is a subset: {len(data.train):,} training samples of the published {published:,}."
    return dataclasses.replace(data, notes=(*data.notes, note))
