"""Gathers the runs that differ only in their seed."""

import dataclasses
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from fastcl.experiments.results import Results, Run


@dataclasses.dataclass(frozen=True)
class Spread:
    mean: float
    deviation: float | None  # between seeds, if there are several

    @staticmethod
    def of(values: Iterable[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        return Spread(fmean(known), stdev(known) if len(known) > 1 else None) if known else None

    def text(self, scale: float = 100, digits: int = 1) -> str:
        mean = f"{scale * self.mean:,.{digits}f}"
        return mean if self.deviation is None else f"{mean} ({scale * self.deviation:,.{digits}f})"


@dataclasses.dataclass(frozen=True)
class Group:
    source: Results
    series: str  # The method, after the experiment's name if there are several.
    runs: list[Run]

    @property
    def sweep_value(self) -> Any:
        return self.runs[0].sweep_value

    @property
    def name(self) -> str:
        if self.sweep_value is None:
            return self.series
        return f"{self.series}, {self.source.settings.get('sweep')}={self.sweep_value}"

    @property
    def task_names(self) -> list[str]:
        """Numbered; and just numbers if the seeds have different classes."""
        count, settings = len(self.runs[0].accuracy_matrix), self.source.settings
        classes = classes_of(self.runs[0], self.source)
        if classes is None or any(classes_of(run, self.source) != classes for run in self.runs):
            return [f"task {index}" for index in range(count)]
        is_usual = classes == settings["tasks"][:count] and "task_names" in settings
        names = settings["task_names"][:count] if is_usual else [", ".join(t) for t in classes]
        short = (name if len(name) <= 32 else f"{name[:31]}…" for name in names)
        return [f"task {index}: {name}" for index, name in enumerate(short)]

    def spread(self, figure: str) -> Spread | None:
        return Spread.of(run.figure(figure) for run in self.runs)

    def matrix(self, field: str) -> list[list[Spread | None]]:
        """Cell by cell over the seeds; empty if the method has no such matrix."""
        matrices = [matrix for run in self.runs if (matrix := getattr(run, field))]
        rows = zip(*matrices, strict=True)
        return [[Spread.of(cell) for cell in zip(*row, strict=True)] for row in rows]


def classes_of(run: Run, results: Results) -> list[list[str]] | None:
    """Those of each task. The first release stored only the experiment's, which may not fit."""
    classes = run.task_classes or results.settings["tasks"]
    return classes if len(classes) == len(run.accuracy_matrix) else None


def experiment_names(experiments: Sequence[Results]) -> list[str]:
    """Each one's folder, by its last part if that tells them apart."""
    names = [results.folder.resolve().name if results.folder else "" for results in experiments]
    if len(set(names)) == len(names):
        return names
    return [str(results.folder or number) for number, results in enumerate(experiments)]


def groups_of(experiments: Sequence[Results]) -> list[Group]:
    groups = []
    for results, name in zip(experiments, experiment_names(experiments), strict=True):
        by_key: dict[tuple[str, Any], list[Run]] = {}
        for run in results.runs:
            by_key.setdefault((run.method, run.sweep_value), []).append(run)
        prefix = f"{name}: " if len(experiments) > 1 else ""
        groups += [Group(results, prefix + method, runs) for (method, _), runs in by_key.items()]
    return groups
