"""Measures a learner on test data, and leaves it as it was."""

from fastcl.data.samples import SampleSet
from fastcl.experiments.methods.learner import Learner, share_of

_CURVE_SAMPLES = 200


def accuracy(learner: Learner, samples: SampleSet, task: int | None = None) -> float:
    with learner.evaluating():
        return share_of(learner.hits(batch, task) for batch in learner.read(samples))


def accuracy_row(learner: Learner) -> list[float | None]:
    """On each task, without being told which, unless the scenario is task-incremental."""
    return [
        accuracy(learner, task.test) if learner.can_predict(index) else None
        for index, task in enumerate(learner.stream.tasks)
    ]


def known_task_accuracies(learner: Learner) -> list[float]:
    return [accuracy(learner, task.test, i) for i, task in enumerate(learner.stream.tasks)]


def curve_point(learner: Learner, newest: int) -> list[float]:
    """On a few samples of each task so far, with the task known."""
    tasks = learner.stream.tasks[: newest + 1]
    return [accuracy(learner, task.test.at_most(_CURVE_SAMPLES), i) for i, task in enumerate(tasks)]
