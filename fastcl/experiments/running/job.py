"""Takes one method through a stream of tasks, with a checkpoint after each."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from fastcl import metrics
from fastcl._errors import one_line
from fastcl._installation import kernel_launches
from fastcl.data import DataError
from fastcl.data.storage import load_tensors, save_tensors
from fastcl.estimators.gim.optimizer import check_dropped_steps, scheduled, was_dropped
from fastcl.experiments.methods import Method
from fastcl.experiments.methods.learner import Learner, Setup, bytes_in
from fastcl.experiments.recipe import SettingError
from fastcl.experiments.results import Matrix, Run
from fastcl.experiments.running import scores
from fastcl.experiments.running.randomness import seed_everything

CHECKPOINT_FORMAT = 3

# Receives the task's index, and the share of it that is done.
OnStep = Callable[[int, float], None]


@dataclasses.dataclass(frozen=True)
class Job:
    method: str
    seed: int
    sweep_value: Any

    @property
    def name(self) -> str:
        swept = "" if self.sweep_value is None else f"-{self.sweep_value}"
        return f"{self.method}{swept}-seed{self.seed}"

    def file_in(self, folder: Path, kind: str) -> Path:
        """The user names a method, so it may hold a slash."""
        return folder / f"{kind}-{quote(self.name, safe='+')}.pt"


@dataclasses.dataclass
class _Record:
    """What has been measured so far."""

    untrained: list[float | None]
    matrix: Matrix = dataclasses.field(default_factory=list)
    curve: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    embeddings: list[Tensor] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    dropped_steps: int = 0
    has_used_kernels: bool = False


def run_job(
    job: Job, method: Method, setup: Setup, checkpoint: Path | None, on_step: OnStep
) -> tuple[Run, Learner]:
    """Goes on from `checkpoint` if that file exists."""
    seed_everything(job.seed, setup.device)
    learner, launches = method.make(setup), kernel_launches()
    if checkpoint is not None and checkpoint.exists():
        record = _resume(learner, job, checkpoint)
    else:
        record = _Record(scores.accuracy_row(learner))

    for index in range(len(record.matrix), len(setup.stream.tasks)):
        _learn_task(learner, index, job.seed, record, on_step)
        record.matrix.append(scores.accuracy_row(learner))
        if (embeddings := learner.embeddings()) is not None:
            record.embeddings.append(embeddings)
        record.has_used_kernels |= kernel_launches() > launches
        if checkpoint is not None:
            content = {"job": job.name, "learner": learner.state_dict(), "record": vars(record)}
            save_tensors(checkpoint, "checkpoint", CHECKPOINT_FORMAT, content)
    return _summary(job, learner, record), learner


def _resume(learner: Learner, job: Job, checkpoint: Path) -> _Record:
    saved = load_tensors(checkpoint, "checkpoint", CHECKPOINT_FORMAT)
    try:
        if saved.get("job", job.name) != job.name:
            raise ValueError(f"it is that of {saved['job']}")
        learner.load_state_dict(saved["learner"])
        record = _Record(**saved["record"])
        if record.matrix and not learner.can_predict(len(record.matrix) - 1):
            raise ValueError("it lacks the tasks that it has scored")
        return record
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(
            f"{checkpoint}: is from another method or model ({one_line(error)})"
        ) from None


def _learn_task(learner: Learner, index: int, seed: int, record: _Record, on_step: OnStep) -> None:
    setup, recipe = learner.setup, learner.recipe
    # Each task has its own random streams, so a checkpoint needs no generator's state, and every
    # method sees the same batches.
    model_seed, order_seed = np.random.SeedSequence([seed, index]).generate_state(2).tolist()
    seed_everything(model_seed, setup.device)
    batches = learner.draw(index, torch.Generator().manual_seed(order_seed))
    steps, points = setup.stream.steps_of(index, recipe), recipe.curve_points

    start, losses, dropped = time.perf_counter(), [], 0
    learner.start_task(index)
    for step in scheduled(learner.optimizers, recipe, steps if learner.takes_steps else 0):
        losses.append(float(learner.step(next(batches))))
        dropped += was_dropped(learner.optimizers)
        on_step(index, (step + 1) / steps)
        if (step + 1) * points // steps > step * points // steps:
            record.seconds += time.perf_counter() - start
            point = {"position": index + (step + 1) / steps, "loss": sum(losses) / len(losses)}
            previous = record.curve[-1]["accuracies"] if record.curve else []
            record.curve.append(
                point | {"accuracies": scores.curve_point(learner, index, previous)}
            )
            start, losses = time.perf_counter(), []

    if not all(value.isfinite().all() for value in learner.model.parameters()):
        raise SettingError(
            f"training diverged in task {index}; lower a rate or a strength, or set clip_norm"
        )
    try:
        check_dropped_steps(dropped, steps)
        learner.end_task(index)
    except ValueError as error:
        raise SettingError(f"training failed in task {index}: {one_line(error)}") from error
    record.dropped_steps += dropped
    on_step(index, 1)
    record.seconds += time.perf_counter() - start


def _summary(job: Job, learner: Learner, record: _Record) -> Run:
    setup, known = learner.setup, scores.known_task_accuracies(learner)
    return Run(
        job.method,
        job.seed,
        backend="native" if record.has_used_kernels else "torch",
        accuracy_matrix=record.matrix,
        final_accuracy=fmean(value for value in record.matrix[-1] if value is not None),
        known_task_accuracy=fmean(known),
        train_seconds=record.seconds,
        untrained_accuracies=record.untrained,
        known_task_accuracies=known,
        metrics=metrics.summary(record.matrix, record.untrained),
        settings=learner.recipe.as_dict(),
        model_bytes=bytes_in(learner.model.state_dict()),
        memory_bytes=learner.memory_bytes(),
        curve=record.curve,
        dropped_steps=record.dropped_steps,
        sweep_value=job.sweep_value,
        task_classes=setup.stream.task_classes,
        class_confusion=scores.class_confusion(learner),
        **learner.figures(record.embeddings),
    )
