"""The outcome of an experiment, and its `results.json`."""

import dataclasses
import json
import math
import os
from pathlib import Path
from statistics import fmean
from typing import Any

from fastcl._errors import one_line
from fastcl.data import DataError
from fastcl.data._files import LARGEST_MEMBER, check_size, reading
from fastcl.data.storage import check_format, write_text

RESULTS_FORMAT = 1
RESULTS_FILE = "results.json"

Matrix = list[list[float | None]]


@dataclasses.dataclass
class Run:
    """One method with one seed. Accuracies lie in 0..1, and a figure that it cannot give is None.

    Attributes:
        method, seed, sweep_value, settings, task_classes: What ran.
        backend: `"native"` if the run called any kernel, or else `"torch"`.
        train_seconds, dropped_steps: The time without evaluation, and the steps whose gradient was
            not finite.
        accuracy_matrix, untrained_accuracies: On each task, after each task and before any.
        final_accuracy: The mean of the matrix's last row.
        known_task_accuracy, known_task_accuracies: With the task given, as a mean and by task.
        metrics: Every measure of `fastcl.metrics.summary`.
        model_bytes, memory_bytes: The size of the model, and of what else the method keeps.
        routing_accuracy, routing_confusion, relatedness: Where GIM's gate sent single samples, and
            how alike it finds the tasks.
        group_routing_accuracy, group_accuracy: GIM's figures when a group of samples votes.
        curve, drift, class_confusion: The data of the report's charts.

    Example:
        >>> from fastcl.experiments import run_experiment
        >>> (run,) = run_experiment("digits", "naive", tasks=2, steps=20).runs
        >>> len(run.accuracy_matrix), run.figure("routing_accuracy")
        (2, None)
    """

    method: str
    seed: int
    backend: str
    accuracy_matrix: Matrix
    final_accuracy: float
    known_task_accuracy: float
    train_seconds: float
    untrained_accuracies: list[float | None] | None = None
    known_task_accuracies: list[float] | None = None
    metrics: dict[str, float | None] = dataclasses.field(default_factory=dict)
    sweep_value: Any = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    model_bytes: int | None = None
    memory_bytes: int | None = None
    routing_accuracy: float | None = None
    group_routing_accuracy: float | None = None
    group_accuracy: float | None = None
    routing_confusion: Matrix | None = None
    relatedness: Matrix | None = None
    curve: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    drift: dict[str, Any] | None = None
    dropped_steps: int | None = None
    task_classes: list[list[str]] | None = None  # A seed or a swept value may have its own.
    class_confusion: dict[str, Any] | None = None

    def figure(self, name: str) -> float | None:
        """Gives one figure of the run, or None if it has none of that name.

        Args:
            name: A field, or an entry of `metrics`.
        """
        return self.metrics[name] if name in self.metrics else getattr(self, name, None)


@dataclasses.dataclass
class Results:
    """What `run_experiment` and `load_results` return.

    Attributes:
        settings: The experiment's, before any method's own.
        versions: Of fastcl, Python, torch and NumPy.
        runs: One for each method, seed and swept value.
        notes: What was decided or went wrong, for the user to know.
        folder: Where it is written, if anywhere.

    Example:
        >>> from fastcl.experiments import run_experiment
        >>> results = run_experiment("digits", ["naive", "replay"], tasks=2, steps=50)
        >>> results.mean("replay") > results.mean("naive")
        True
    """

    settings: dict[str, Any]
    versions: dict[str, str]
    runs: list[Run]
    notes: list[str] = dataclasses.field(default_factory=list)
    folder: Path | None = None

    def mean(self, method: str, figure: str = "final_accuracy", sweep_value: Any = None) -> float:
        """Gives the mean of one figure over the seeds of one method.

        Args:
            method: The method's name.
            figure: A field of `Run`, or an entry of its `metrics`.
            sweep_value: In an experiment with a sweep, the value whose runs count.
        """
        own = [r for r in self.runs if (r.method, r.sweep_value) == (method, sweep_value)]
        values = [value for run in own if (value := run.figure(figure)) is not None]
        if not values:
            raise KeyError(f"no run of {method!r} with sweep_value={sweep_value!r} has {figure!r}")
        return fmean(values)

    def write(self, folder: Path) -> None:
        content = {
            "format": RESULTS_FORMAT,
            "settings": self.settings,
            "versions": self.versions,
            "notes": self.notes,
            "runs": [dataclasses.asdict(run) for run in self.runs],
        }
        write_text(folder / RESULTS_FILE, _as_json(content) + "\n")


def load_results(path: str | os.PathLike[str]) -> Results:
    """Reads the results of an experiment.

    Args:
        path: A `results.json`, or its folder.
    """
    path = Path(path, RESULTS_FILE) if Path(path).is_dir() else Path(path)
    with reading(path):
        check_size("the file", path.stat().st_size, LARGEST_MEMBER)
        try:
            content = json.loads(path.read_bytes())
            check_format(content, RESULTS_FORMAT)
            fields = {field.name for field in dataclasses.fields(Run)}
            runs = [Run(**{k: run[k] for k in fields & run.keys()}) for run in content["runs"]]
            settings, versions = dict(content["settings"]), dict(content["versions"])
            return Results(settings, versions, runs, list(content.get("notes", [])), path.parent)
        except DataError:
            raise
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise DataError(f"is not a results file of fastcl ({one_line(error)})") from None


def _as_json(value: Any, indent: str = "") -> str:
    """Strict JSON with one line per field, where `json.dumps` would give one per number."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        fields = (f"{inner}{json.dumps(k)}: {_as_json(v, inner)}" for k, v in value.items())
        return "{\n" + ",\n".join(fields) + f"\n{indent}}}"
    if isinstance(value, list):
        return "[" + ", ".join(_as_json(item, indent) for item in value) + "]"
    return "null" if isinstance(value, float) and not math.isfinite(value) else json.dumps(value)
