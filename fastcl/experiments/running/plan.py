"""Checks all that an experiment asks for, and loads its data, before anything is trained."""

import dataclasses
import numbers
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from fastcl.data import DataError, LabelledData
from fastcl.data._files import one_line
from fastcl.experiments.methods import methods_for
from fastcl.experiments.methods.learner import Setup
from fastcl.experiments.recipe import Preset, SettingError, checked_setting
from fastcl.experiments.scenarios import SCENARIOS, Scenario, find_scenario
from fastcl.experiments.scenarios.stream import Stream


@dataclasses.dataclass(frozen=True)
class Job:
    method: str
    seed: int
    sweep_value: Any

    @property
    def name(self) -> str:
        """Also the stem of its files."""
        swept = "" if self.sweep_value is None else f"-{self.sweep_value}"
        return f"{self.method}{swept}-seed{self.seed}"


class Plan:
    """The arguments are those of `run_experiment`."""

    def __init__(
        self,
        scenario: str,
        methods: Iterable[str] | None,
        seeds: Iterable[int],
        preset: str | None,
        data: Path | None,
        device: str | torch.device,
        sweep: tuple[str, Iterable[Any]] | None,
        settings: Mapping[str, Any],
    ) -> None:
        self.name, self._scenario = scenario, find_scenario(scenario)
        kind = self._scenario.kind
        self._overrides = {k: checked_setting(k, v, kind) for k, v in sorted(settings.items())}
        self._swept, values = self._checked_sweep(sweep)
        self._check_combination(data)
        self._preset_name, self._preset = _find_preset(self._scenario, preset)
        self._device = checked_device(device)
        seeds = _checked_seeds(seeds)
        self.jobs = [
            Job(method, seed, value)
            for method in _checked_methods(methods, kind)
            for value in values
            for seed in seeds
        ]

        self._data = self._scenario.load(data)
        self.notes = list(self._data.notes if self._data else ())
        if self._data and scenario not in SCENARIOS:
            self._preset = self._preset.changed(
                tasks=max(1, min(5, len(self._data.class_names) // 2))
            )
        self._streams = {value: self._build(value) for value in values}

    def setup_of(self, job: Job) -> Setup:
        recipe = self._preset.recipe_for(job.method, self._settings_at(job.sweep_value))
        return Setup(self._streams[job.sweep_value], recipe, self._device)

    def describe(self) -> dict[str, Any]:
        """The `settings` of `results.json`."""
        stream = max(self._streams.values(), key=lambda stream: len(stream.tasks))
        return {
            "scenario": self.name,
            "preset": self._preset_name,
            "overrides": self._overrides,
            "sweep": self._swept,
            "data_checksum": _checksum(self._data),
            "device": str(self._device),
            "threads": torch.get_num_threads(),
            **dataclasses.asdict(self._preset.recipe_for(None, self._overrides)),
            "tasks": [[stream.class_names[c] for c in task.classes] for task in stream.tasks],
            "task_names": [task.name for task in stream.tasks],
        }

    def _settings_at(self, value: Any) -> dict[str, Any]:
        return self._overrides | ({self._swept: value} if self._swept else {})

    def _build(self, value: Any) -> Stream:
        recipe = self._preset.recipe_for(None, self._settings_at(value))
        try:
            return self._scenario.build(self._data, recipe).limited(recipe)
        except DataError as error:
            raise DataError(f"{self.name}: {error}") from None

    def _checked_sweep(
        self, sweep: tuple[str, Iterable[Any]] | None
    ) -> tuple[str | None, list[Any]]:
        if sweep is None:
            return None, [None]
        name, values = sweep
        values = _distinct(name, [checked_setting(name, v, self._scenario.kind) for v in values])
        if name in self._overrides:
            raise SettingError(f"{name} is both set and swept")
        return name, values

    def _check_combination(self, data: Path | None) -> None:
        named = {*self._overrides, self._swept}
        if {"steps", "epochs"} <= named:
            raise SettingError("give steps or epochs, not both")
        if "suffix" in named and self.name != "stroke-sequences":
            raise SettingError("suffix applies to stroke-sequences alone")
        if data is not None and self.name not in SCENARIOS:
            raise SettingError(f"data applies to built-in scenarios, and {self.name} is a path")


def _find_preset(scenario: Scenario, name: str | None) -> tuple[str, Preset]:
    name = next(iter(scenario.presets)) if name is None else name
    if name not in scenario.presets:
        raise SettingError(f"preset must be one of {', '.join(scenario.presets)}, got {name!r}")
    return name, scenario.presets[name]


def _checked_methods(methods: Iterable[str] | None, kind: str) -> list[str]:
    legal = methods_for(kind)
    names = [methods] if isinstance(methods, str) else legal[:1] if methods is None else [*methods]
    for name in names:
        if name not in legal:
            raise SettingError(f"this scenario takes the methods {', '.join(legal)}; got {name!r}")
    return _distinct("methods", names)


def _checked_seeds(seeds: Iterable[int]) -> list[int]:
    seeds = list(seeds) if isinstance(seeds, Iterable) else [seeds]
    if not all(isinstance(seed, numbers.Integral) and 0 <= seed < 2**32 for seed in seeds):
        raise SettingError(f"seeds must be whole numbers below 2^32, got {seeds}")
    return _distinct("seeds", [int(seed) for seed in seeds])


def _distinct(name: str, values: list[Any]) -> list[Any]:
    if not values:
        raise SettingError(f"{name} must have at least one value")
    return list(dict.fromkeys(values))


def checked_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except Exception as error:  # Each missing backend fails in its own way.
        raise SettingError(f"the device {str(name)!r} cannot be used: {one_line(error)}") from None
    return device


def _checksum(data: LabelledData[Any] | None) -> int:
    """Shows whether a resumed run has the same data."""
    total = 0
    for split in (data.train, data.test) if data else ():
        for field in dataclasses.fields(split):
            total = zlib.crc32(getattr(split, field.name).contiguous().numpy(), total)
    return total
