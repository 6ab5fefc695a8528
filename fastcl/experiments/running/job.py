"""Takes one method through a stream of tasks, with a checkpoint after each."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcl import metrics
from fastcl._installation import runs_natively
from fastcl.data.storage import load_tensors, save_tensors
from fastcl.experiments.methods import METHODS
from fastcl.experiments.methods.learner import GimLearner, Learner, NetworkLearner, Setup
from fastcl.experiments.methods.optimizer import set_rate
from fastcl.experiments.recipe import COPY, IMAGES, SettingError
from fastcl.experiments.results import Matrix, Run
from fastcl.experiments.running import scores

CHECKPOINT_FORMAT = 1

OnStep = Callable[
    [int, float], None
]  # Receives the task's index, and the share of it that is done.


@dataclasses.dataclass
class _Record:
    """What has been measured so far."""

    untrained: list[float | None]
    matrix: Matrix = dataclasses.field(default_factory=list)
    curve: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    embeddings: list[Tensor] = dataclasses.field(default_factory=list)
    seconds: float = 0.0


def run_method(
    method: str, setup: Setup, seed: int, checkpoint: Path | None, on_step: OnStep
) -> tuple[Run, Learner]:
    """Goes on from `checkpoint` if that file exists."""
    torch.manual_seed(seed)
    learner = METHODS[method].make(setup)
    if checkpoint is not None and checkpoint.exists():
        saved = load_tensors(checkpoint, "checkpoint", CHECKPOINT_FORMAT)
        learner.load_state_dict(saved["learner"])
        record = _Record(**saved["record"])
    else:
        record = _Record(scores.accuracy_row(learner))

    for index in range(len(record.matrix), len(setup.stream.tasks)):
        _learn_task(learner, index, seed, record, on_step)
        record.matrix.append(scores.accuracy_row(learner))
        if isinstance(learner, NetworkLearner) and setup.stream.kind != COPY:
            record.embeddings.append(scores.first_task_embeddings(learner))
        if checkpoint is not None:
            content = {"learner": learner.state_dict(), "record": vars(record)}
            save_tensors(checkpoint, "checkpoint", CHECKPOINT_FORMAT, content)
    return _summary(method, seed, learner, record), learner


def _learn_task(learner: Learner, index: int, seed: int, record: _Record, on_step: OnStep) -> None:
    setup, recipe = learner.setup, learner.recipe
    # Each task has its own random streams, so a checkpoint needs no generator's state, and every
    # method sees the same batches.
    model_seed, order_seed = np.random.SeedSequence([seed, index]).generate_state(2).tolist()
    torch.manual_seed(model_seed)
    batches = setup.draw(index, torch.Generator().manual_seed(order_seed))
    steps, points = setup.stream.steps_of(index, recipe), recipe.curve_points

    start, losses = time.perf_counter(), []
    learner.start_task(index)
    for step in range(steps if learner.takes_steps else 0):
        for optimizer in learner.optimizers:
            set_rate(optimizer, recipe, step / steps)
        losses.append(float(learner.step(next(batches))))
        on_step(index, (step + 1) / steps)
        if (step + 1) * points // steps > step * points // steps:
            record.seconds += time.perf_counter() - start
            point = {"position": index + (step + 1) / steps, "loss": sum(losses) / len(losses)}
            record.curve.append(point | {"accuracies": scores.curve_point(learner, index)})
            start, losses = time.perf_counter(), []

    if not all(value.isfinite().all() for value in learner.model.parameters()):
        raise SettingError(
            f"training diverged in task {index}; lower a rate or a strength, or set clip_norm"
        )
    learner.end_task(index)
    on_step(index, 1)
    record.seconds += time.perf_counter() - start


def _summary(method: str, seed: int, learner: Learner, record: _Record) -> Run:
    setup, known = learner.setup, scores.known_task_accuracies(learner)
    model_bytes, memory_bytes = scores.kept_bytes(learner)
    op = "project" if setup.stream.kind == IMAGES else "lmn"
    run = Run(
        method,
        seed,
        backend="native" if runs_natively(op, setup.device) else "torch",
        accuracy_matrix=record.matrix,
        final_accuracy=fmean(value for value in record.matrix[-1] if value is not None),
        known_task_accuracy=fmean(known),
        train_seconds=record.seconds,
        untrained_accuracies=record.untrained,
        known_task_accuracies=known,
        metrics=metrics.summary(record.matrix, record.untrained),
        settings=dataclasses.asdict(learner.recipe),
        model_bytes=model_bytes,
        memory_bytes=memory_bytes,
        curve=record.curve,
    )
    if isinstance(learner, GimLearner):
        return dataclasses.replace(run, **scores.routing(learner))
    if isinstance(learner, NetworkLearner) and record.embeddings:
        run.drift = scores.drift(learner, record.embeddings)
    return run
