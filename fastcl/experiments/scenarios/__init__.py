"""The built-in scenarios, and those that the user's own data makes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastcl.data import DataError
from fastcl.experiments.recipe import IMAGES, SEQUENCES, SettingError
from fastcl.experiments.scenarios import audioset, cifar, copy_task, mnist, sequences, strokes
from fastcl.experiments.scenarios.own_datasets import Collate, dataset_scenario
from fastcl.experiments.scenarios.own_files import file_scenario
from fastcl.experiments.scenarios.scenario import Scenario

SCENARIOS = {
    "digits": sequences.DIGITS,
    "copy": copy_task.COPY_TASK,
    "stroke-digits": strokes.STROKE_DIGITS,
    "stroke-sequences": strokes.STROKE_SEQUENCES,
    "audioset": audioset.AUDIOSET,
    "permuted-mnist": mnist.PERMUTED_MNIST,
    "split-mnist": mnist.SPLIT_MNIST,
    "split-cifar10": cifar.SPLIT_CIFAR10,
    "split-cifar100": cifar.SPLIT_CIFAR100,
}
OWN_KINDS = SEQUENCES, IMAGES


def find_scenario(
    source: Any,
    kind: str | None,
    collate: Collate | None,
    has_model: bool,
    table: Mapping[str, Any],
) -> tuple[str, Scenario]:
    """Its name in the results, and the scenario. The arguments are those of `run_experiment`."""
    if kind is not None and kind not in OWN_KINDS:
        raise SettingError(f"kind must be one of {', '.join(OWN_KINDS)}, got {kind!r}")
    is_named = isinstance(source, (str, os.PathLike))
    if table and (not is_named or source in SCENARIOS):
        raise SettingError(f"{min(table)} applies to your own tables")
    if not is_named:
        return "datasets", dataset_scenario(source, kind, collate, has_model)
    name, path = os.fspath(source), Path(source)
    if collate is not None:
        raise SettingError(f"collate applies to your own Datasets, not to {name}")
    if name in SCENARIOS:
        if kind not in (None, SCENARIOS[name].kind):
            raise SettingError(f"kind applies to your own data, and {name} is built in")
        return name, SCENARIOS[name]
    if not path.suffix and not path.exists():
        raise DataError(f"{name}: no such file, and not one of {', '.join(SCENARIOS)}")
    return name, file_scenario(path, kind, table)
