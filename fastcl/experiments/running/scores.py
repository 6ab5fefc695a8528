"""Measures a learner on test data, and leaves it as it was."""

from fastcl.data.samples import SampleSet
from fastcl.experiments.methods.learner import Learner, share_of

_CURVE_SAMPLES = 200


def accuracy_row(learner: Learner) -> list[float | None]:
    """On each task, without being told which, unless the scenario is task-incremental."""
    with learner.evaluating():
        return [
            share_of(learner.test_hits(index)) if learner.can_predict(index) else None
            for index in range(len(learner.stream.tasks))
        ]


def known_task_accuracies(learner: Learner) -> list[float]:
    return [_accuracy(learner, task.test, i) for i, task in enumerate(learner.stream.tasks)]


def curve_point(learner: Learner, newest: int, previous: list[float]) -> list[float]:
    """On a few samples of each task so far, with the task known. `previous` is the last point."""
    settled = previous[:newest] if learner.freezes_tasks else []
    return settled + [
        _accuracy(learner, learner.stream.tasks[index].test.at_most(_CURVE_SAMPLES), index)
        for index in range(len(settled), newest + 1)
    ]


def _accuracy(learner: Learner, samples: SampleSet, task: int) -> float:
    with learner.evaluating():
        return share_of(learner.hits(batch, task) for batch in learner.read(samples))
