"""Checks all that an experiment asks for, and loads its data, before anything is trained."""

import dataclasses
import functools
import numbers
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastcl._checks import checked_device
from fastcl._errors import one_line
from fastcl.data import DataError, LabelledData
from fastcl.experiments.methods import METHODS, Method, methods_for, strategy_method
from fastcl.experiments.methods.learner import Setup
from fastcl.experiments.methods.network import JointLearner
from fastcl.experiments.recipe import (
    DATASETS,
    SETTINGS,
    Preset,
    Recipe,
    SettingError,
    checked_setting,
)
from fastcl.experiments.running.job import Job
from fastcl.experiments.running.own_model import describe_model, model_factory
from fastcl.experiments.scenarios import SCENARIOS, find_scenario
from fastcl.experiments.scenarios.scenario import Scenario
from fastcl.experiments.scenarios.stream import Stream

_NETWORK_SETTINGS = {
    "hidden_size",
    "memory_start",
    "orthogonality",
    "init",
    "activation",
    "kaf_kernel",
}
_GATE_OF_SETTING = {
    "gate_size": "autoencoder",
    "gate_learning_rate": "autoencoder",
    "gate_weight_decay": "autoencoder",
    "gate_features": "analytic",
}


class Plan:
    """The arguments are those of `run_experiment`."""

    def __init__(
        self,
        scenario: Any,
        methods: Any = None,
        *,
        seeds: Iterable[int] = (0,),
        preset: str | None = None,
        data: Path | None = None,
        device: str | torch.device = "cpu",
        sweep: tuple[str, Iterable[Any]] | None = None,
        model: Any = None,
        kind: str | None = None,
        collate: Any = None,
        table: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        self.name, self._scenario = find_scenario(
            scenario, kind, collate, model is not None, table or {}
        )
        kind = self._scenario.kind
        self._overrides = {k: checked_setting(k, v, kind) for k, v in sorted(settings.items())}
        self._swept, values = self._checked_sweep(sweep)
        self._check_combination(data, values)
        self._preset_name, self._preset = _find_preset(self._scenario, preset)
        self._device = checked_device(device)
        self._methods, seeds = _checked_methods(methods, kind), _checked_seeds(seeds)
        self.jobs = [
            Job(name, s, value) for name in self._methods for value in values for s in seeds
        ]

        self._make_model = None if model is None else model_factory(model)
        self._parts = self._scenario.load(data)
        self.notes = [*(self._parts[0].notes if self._parts else ()), *self._notes_on_model()]
        if self._parts and self.name not in SCENARIOS:
            self.notes += self._parts[0].train.doubts()
        # Each stream holds a copy of the data, so only the latest is kept.
        self._stream_at = functools.lru_cache(1)(self._build)
        self._description = self._describe(values, seeds)
        self._try_each_method(seeds[0])

    def method_of(self, job: Job) -> Method:
        return self._methods[job.method][1]

    def setup_of(self, job: Job) -> Setup:
        known_as, method = self._methods[job.method]
        recipe = self._recipe(known_as, job.sweep_value)
        stream = self._stream(job.sweep_value, job.seed)
        return Setup(stream, recipe, self._device, self._make_model if method.takes_model else None)

    def check_gate_settings(self) -> None:
        """Refuses a setting of one gate where the runs have only the other."""
        gates = {"analytic" for job in self.jobs if self._methods[job.method][0] == "analytic"}
        for job in self.jobs:
            if (known_as := self._methods[job.method][0]) in ("gim-lmn", "gim-lstm"):
                gates.add(self._recipe(known_as, job.sweep_value).gate)
        for name, gate in _GATE_OF_SETTING.items():
            if name in {*self._overrides, self._swept} and gates and gate not in gates:
                raise SettingError(f"{name} applies to the {gate} gate, which no run here has")

    def follow(self, earlier: Mapping[str, Any]) -> None:
        """Goes on as the stored experiment with these settings began, under its defaults."""
        kept = {name: earlier[name] for name in (SETTINGS.keys() & earlier.keys()) - {"tasks"}}
        self._preset = Preset(self._preset.recipe.with_settings(kept), self._preset.by_method)
        self._stream_at.cache_clear()

    def describe(self) -> dict[str, Any]:
        """The `settings` of `results.json`."""
        return dict(self._description)

    def summary(self) -> str:
        """What was read, so that a user can see that it is what they meant."""
        if len(self._parts) != 1:
            return ""
        data = self._parts[0]
        read = f"Read {data.train.describe()} for training"
        if self._description["validation"]:
            return f"{read}.\nA part of those is held out and scored, in place of the test data."
        return f"{read}, and {len(data.test):,} for testing."

    def _describe(self, values: list[Any], seeds: list[int]) -> dict[str, Any]:
        """Builds every stream, since any may fail. The tasks are those of the first longest one."""
        streams = (self._stream(value, seed) for value in values for seed in seeds)
        stream = max(streams, key=lambda stream: len(stream.tasks))
        return {
            "scenario": self.name,
            "methods": list(self._methods),
            "preset": self._preset_name,
            "overrides": self._overrides,
            "sweep": self._swept,
            "data_checksum": _checksum(self._parts),
            "device": str(self._device),
            "threads": torch.get_num_threads(),
            **self._preset.recipe_for(None, self._overrides).as_dict(),
            "tasks": stream.task_classes,
            "task_names": [task.name for task in stream.tasks],
        }

    def _try_each_method(self, seed: int) -> None:
        """A fault in the user's own method or model must not wait for the runs before it."""
        jobs = [job for job in self.jobs if job.seed == seed and self.method_of(job).takes_model]
        if self._make_model:
            self._description["model"] = describe_model(JointLearner(self.setup_of(jobs[0])))
        for job in jobs:
            try:
                self.method_of(job).make(self.setup_of(job))
            except (TypeError, ValueError) as error:
                raise SettingError(f"{job.method}: {one_line(error)}") from error

    def _notes_on_model(self) -> list[str]:
        if self._make_model is None:
            return []
        others = [name for name, (_, method) in self._methods.items() if not method.takes_model]
        if len(others) == len(self._methods):
            raise SettingError(f"model is for strategies, and {others[0]} builds its own network")
        if others:
            return [f"These methods train their own network, not yours: {', '.join(others)}."]
        if unused := _NETWORK_SETTINGS & {*self._overrides, self._swept}:
            raise SettingError(f"{min(unused)} shapes the built-in networks, not your own model")
        return []

    def _recipe(self, method: str | None, value: Any) -> Recipe:
        swept = {self._swept: value} if self._swept else {}
        return self._preset.recipe_for(method, self._overrides | swept)

    def _stream(self, value: Any, seed: int) -> Stream:
        return self._stream_at(value, seed if self._recipe(None, value).shuffle_classes else 0)

    def _build(self, value: Any, seed: int) -> Stream:
        recipe = self._recipe(None, value)
        try:
            return self._scenario.build(self._parts, recipe, seed).limited(recipe)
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

    def _check_combination(self, data: Path | None, values: list[Any]) -> None:
        named = {*self._overrides, self._swept}
        if {"steps", "epochs"} <= named:
            raise SettingError("give steps or epochs, not both")
        if "suffix" in named and self.name != "stroke-sequences":
            raise SettingError("suffix applies to stroke-sequences alone")
        if data is not None and self.name not in SCENARIOS:
            raise SettingError(f"data applies to built-in scenarios, and {self.name} is your own")
        is_swept = self._swept == "shuffle_classes" and any(values)
        is_shuffled = is_swept or self._overrides.get("shuffle_classes")
        if is_shuffled and not self._scenario.splits_classes:
            raise SettingError(f"the tasks of {self.name} are fixed, so no classes can be shuffled")


def _find_preset(scenario: Scenario, name: str | None) -> tuple[str, Preset]:
    name = next(iter(scenario.presets)) if name is None else name
    if name not in scenario.presets:
        raise SettingError(f"preset must be one of {', '.join(scenario.presets)}, got {name!r}")
    return name, scenario.presets[name]


def _checked_methods(methods: Any, kind: str) -> dict[str, tuple[str | None, Method]]:
    """By its name in the results: each method, after the name by which presets know it."""
    legal = methods_for(kind)
    if not isinstance(methods, Mapping):
        is_one = isinstance(methods, str) or callable(methods)
        names = [methods] if is_one else legal[:1] if methods is None else [*methods]
        if any(map(callable, names)):
            raise SettingError('give your own method a name, as in {"mine": Mine, "gem": "gem"}')
        methods = {name: name for name in names}
    checked: dict[str, tuple[str | None, Method]] = {}
    for name in _distinct("methods", list(methods)):
        source = methods[name]
        if not isinstance(name, str) or not name:
            raise SettingError(f"a method's name must be a text, got {name!r}")
        if callable(source) and "naive" in legal:
            checked[name] = None, strategy_method(name, functools.partial(_built_by, source))
        elif source in legal:
            checked[name] = source, METHODS[source]
        else:
            hint = '; for sequences, pass kind="sequences"' if kind == DATASETS else ""
            raise SettingError(
                f"this scenario takes the methods {', '.join(legal)}; got {source!r}{hint}"
            )
    return checked


def _built_by(make: Any, learner: Any) -> Any:
    return make(learner.model)


def _checked_seeds(seeds: Iterable[int]) -> list[int]:
    seeds = list(seeds) if isinstance(seeds, Iterable) else [seeds]
    if not all(isinstance(seed, numbers.Integral) and 0 <= seed < 2**32 for seed in seeds):
        raise SettingError(f"seeds must be whole numbers below 2^32, got {seeds}")
    return _distinct("seeds", [int(seed) for seed in seeds])


def _distinct(name: str, values: list[Any]) -> list[Any]:
    if not values:
        raise SettingError(f"{name} must have at least one value")
    return list(dict.fromkeys(values))


def _checksum(parts: list[LabelledData[Any]]) -> int:
    """Shows whether a resumed run has the same data."""
    total = 0
    for split in (split for part in parts for split in (part.train, part.test)):
        for field in dataclasses.fields(split):
            if isinstance(values := getattr(split, field.name), Tensor):
                total = zlib.crc32(values.contiguous().numpy().data, total)
    return total
