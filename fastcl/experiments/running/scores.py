"""Measures a learner on test data, and leaves it as it was."""

import contextlib
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastcl._batches import Samples, leaves
from fastcl.data.samples import SampleSet
from fastcl.experiments.methods.learner import GimLearner, JointLearner, Learner, NetworkLearner
from fastcl.strategies._layer_inputs import embed

_CURVE_SAMPLES = 200
_DRIFT_SAMPLES = 100


@contextlib.contextmanager
def _evaluating(learner: Learner) -> Iterator[None]:
    learner.model.eval()
    with torch.no_grad():
        yield
    learner.model.train()


def accuracy(learner: Learner, samples: SampleSet, task: int | None = None) -> float:
    with _evaluating(learner):
        return _share(learner.hits(batch, task) for batch in learner.setup.read(samples))


def accuracy_row(learner: Learner) -> list[float | None]:
    """On each task, without being told which, unless the scenario is task-incremental."""
    return [
        accuracy(learner, task.test) if learner.can_predict(index) else None
        for index, task in enumerate(learner.setup.stream.tasks)
    ]


def known_task_accuracies(learner: Learner) -> list[float]:
    return [accuracy(learner, task.test, i) for i, task in enumerate(learner.setup.stream.tasks)]


def curve_point(learner: Learner, newest: int) -> list[float]:
    """On a few samples of each task so far, with the task known."""
    tasks = learner.setup.stream.tasks[: newest + 1]
    return [accuracy(learner, task.test.at_most(_CURVE_SAMPLES), i) for i, task in enumerate(tasks)]


def routing(learner: GimLearner) -> dict[str, Any]:
    """The fields of a `Run` that only GIM has."""
    gim, read, tasks = learner.model, learner.setup.read, learner.setup.stream.tasks
    confusion, group_routing, group_accuracy, relatedness = [], [], [], []
    with _evaluating(learner):
        for index, task in enumerate(tasks):
            chosen = torch.cat([gim.route(x, lengths) for x, lengths, _ in read(task.test)])
            confusion.append(
                (chosen.bincount(minlength=len(tasks)).double() / len(chosen)).tolist()
            )
            relatedness.append(gim.relatedness(read(task.test), index).tolist())

            # The paper's protocol: each batch comes from one task, and votes as one group.
            routed, right = [], []
            for x, lengths, y in read(task.test, learner.recipe.group_size):
                voted = gim.route(x, lengths, groups=0 * y)
                routed.append(voted == index)
                right.append(gim.predict(x, lengths, task=voted) == y)
            group_routing.append(_share(routed))
            group_accuracy.append(_share(right))
    return {
        "routing_accuracy": fmean(row[index] for index, row in enumerate(confusion)),
        "routing_confusion": confusion,
        "group_routing_accuracy": fmean(group_routing),
        "group_accuracy": fmean(group_accuracy),
        "relatedness": relatedness,
    }


def first_task_embeddings(learner: NetworkLearner) -> Tensor:
    """The directions of the last layer's input, for a few samples of the first task."""
    (batch,) = learner.setup.read(_drift_samples(learner), _DRIFT_SAMPLES)
    with _evaluating(learner):
        return normalize(embed(learner.model, None, learner.forward, Samples.of(batch))).cpu()


def drift(learner: NetworkLearner, embeddings: list[Tensor]) -> dict[str, Any]:
    """The embeddings after each task, on the two principal axes of them all."""
    stacked = torch.cat(embeddings).double().nan_to_num()
    left, sizes, _ = torch.linalg.svd(stacked - stacked.mean(0), full_matrices=False)
    points = torch.nn.functional.pad(left * sizes, (0, 2))[:, :2].round(decimals=3)
    names = learner.setup.stream.class_names
    return {
        "labels": [names[label] for label in _drift_samples(learner).labels],
        "points": points.view(len(embeddings), -1, 2).tolist(),
    }


def kept_bytes(learner: Learner) -> tuple[int, int]:
    """Of the model, and of whatever else the method keeps from task to task."""
    state = learner.state_dict()
    beside = _bytes_in({k: v for k, v in state.get("strategy", {}).items() if k != "generator"})
    if isinstance(learner, JointLearner):
        for task in learner.setup.stream.tasks:
            beside += sum(_input_bytes(x, side) for x, side, _ in task.train.batches(1024))
    return _bytes_in(state["model"]), beside


def _input_bytes(x: Tensor, side: Tensor) -> int:
    is_padded = x.ndim == 3
    return int(side.sum()) * x[0, 0].nbytes if is_padded else x.nbytes


def _bytes_in(state: Any) -> int:
    return sum(leaf.nbytes for _, leaf in leaves(state) if isinstance(leaf, Tensor))


def _drift_samples(learner: Learner) -> SampleSet:
    return learner.setup.stream.tasks[0].test.at_most(_DRIFT_SAMPLES)


def _share(hits: Iterable[Tensor]) -> float:
    every = torch.cat(list(hits))
    return int(every.sum()) / len(every)
