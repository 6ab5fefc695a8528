"""Measures of continual learning.

`R[i][j]` is the accuracy on task j after training task i. Papers and libraries use the same words
for different averages, so each variant has its own name. A measure is None where it needs an entry
that is None or NaN, or more tasks than there are.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._checks import check_choice
from fastcl._devices import kept_random_state
from fastcl._model.batch_format import BatchFormat
from fastcl._model.batches import IGNORED_LABEL, LABELS, Batch, Forward, batches_of, copied
from fastcl._model.bound import BoundModel
from fastcl._model.defaults import check_default_format
from fastcl._model.outputs import logits_of
from fastcl._model.runner import WORKS_ALONE
from fastcl._model.sharding import sharding_of
from fastcl._ranks import ALONE, Ranks, process_count
from fastcl._tally import HIGHER_IS_BETTER, Metric, Tally

__all__ = [
    "AccuracyMatrix",
    "evaluate",
    "final_accuracy",
    "forgetting",
    "forward_transfer",
    "last_row_backward_transfer",
    "positive_backward_transfer",
    "remembering",
    "summary",
    "triangle_accuracy",
    "triangle_backward_transfer",
]

Matrix = Any  # Nested lists, an array or a tensor.
Target = Callable[[Batch], Tensor]


def final_accuracy(R: Matrix) -> float | None:
    """The mean of the last row, which GEM's paper calls ACC.

    Args:
        R: The accuracy matrix, as nested lists, an array or a tensor.
    """
    return _mean(_square(R)[-1])


def triangle_accuracy(R: Matrix) -> float | None:
    """The mean of `R[i][j]` over i >= j.

    The embedding-regularization paper calls it Accuracy, and its i > j is a misprint.

    Args:
        R: The accuracy matrix, as nested lists, an array or a tensor.
    """
    return _mean(value for i, row in enumerate(_square(R)) for value in row[: i + 1])


def last_row_backward_transfer(R: Matrix) -> float | None:
    """The mean of `R[-1][j] - R[j][j]` over earlier tasks, which GEM's paper calls BWT.

    Args:
        R: The accuracy matrix, as nested lists, an array or a tensor.
    """
    R = _square(R)
    return _mean(R[-1][j] - R[j][j] for j in range(len(R) - 1))


def triangle_backward_transfer(R: Matrix) -> float | None:
    """The mean of `R[i][j] - R[j][j]` over i > j.

    The embedding-regularization paper calls it backward transfer.

    Args:
        R: The accuracy matrix, as nested lists, an array or a tensor.
    """
    R = _square(R)
    return _mean(R[i][j] - R[j][j] for i in range(len(R)) for j in range(i))


def remembering(R: Matrix) -> float | None:
    """`1 + min(0, triangle_backward_transfer)`, which is 1 if nothing was lost.

    Args:
        R: The accuracy matrix, as nested lists, an array or a tensor.
    """
    transfer = triangle_backward_transfer(R)
    return None if transfer is None else 1 + min(0.0, transfer)


def positive_backward_transfer(R: Matrix) -> float | None:
    """`max(0, triangle_backward_transfer)`, which is what later tasks added to earlier ones.

    Args:
        R: The accuracy matrix, as nested lists, an array or a tensor.
    """
    transfer = triangle_backward_transfer(R)
    return None if transfer is None else max(0.0, transfer)


def forgetting(R: Matrix) -> float | None:
    """The mean, over earlier tasks, of the best accuracy once trained minus the last accuracy.

    Args:
        R: The accuracy matrix, as nested lists, an array or a tensor.
    """
    *earlier, last = _square(R)
    columns = [[row[j] for row in earlier[j:]] for j in range(len(earlier))]
    if any(math.isnan(value) for column in columns for value in column):
        return None
    return _mean(max(column) - last[j] for j, column in enumerate(columns))


def forward_transfer(R: Matrix, untrained: Any) -> float | None:
    """The mean of `R[j-1][j] - untrained[j]` over later tasks, which GEM's paper calls FWT.

    Args:
        R: The accuracy matrix, as nested lists, an array or a tensor.
        untrained: The accuracy before any training, as one number or one for each task.
    """
    R = _square(R)
    untrained = _plain(untrained)
    baseline = _floats(untrained if isinstance(untrained, Sequence) else [untrained] * len(R))
    if len(baseline) < len(R):
        raise ValueError(f"untrained must have {len(R)} accuracies, got {len(baseline)}")
    return _mean(R[j - 1][j] - baseline[j] for j in range(1, len(R)))


def summary(
    R: Matrix, untrained: Any = None, *, higher_is_better: bool = True
) -> dict[str, float | None]:
    """Gives every measure, by its function's name.

    Args:
        R: The accuracy matrix, as nested lists, an array or a tensor.
        untrained: The accuracy before any training, for `forward_transfer`.
        higher_is_better: Pass False for a matrix of errors. The two means are then errors, a
            transfer is still positive for a gain and `forgetting` for a loss, and `remembering` is
            None.
    """
    values = {measure.__name__: measure(R) for measure in (final_accuracy, triangle_accuracy)}
    if not higher_is_better:
        R, untrained = _negated(R), _negated(untrained)
    changes = (
        last_row_backward_transfer,
        triangle_backward_transfer,
        remembering,
        positive_backward_transfer,
        forgetting,
    )
    values |= {measure.__name__: measure(R) for measure in changes}
    values["forward_transfer"] = forward_transfer(R, untrained)
    return values if higher_is_better else values | {"remembering": None}


@torch.no_grad()
def evaluate(
    model: nn.Module,
    loader: Iterable[Batch],
    *,
    forward: Forward | None = None,
    target: Target | None = None,
    metric: str | Metric = "accuracy",
    ignore_index: int = IGNORED_LABEL,
    batch_format: BatchFormat | None = None,
    process_group: Any = None,
) -> float:
    """Gives the mean of a metric, in eval mode. The model and the random state stay as they were.

    For `"accuracy"`, classes are in dimension 1 or the last, and a NaN is never right.
    `"binary_accuracy"` asks whether each logit has the sign of its target.

    Args:
        model: Any module.
        loader: The batches to score.
        forward: `forward(model, batch)` gives logits, labels or predictions. By default a batch is
            `(*inputs, target)`, and this is `model(*inputs)`; or a mapping, and `model(**batch)`.
        target: `target(batch)` gives the targets; by default the batch's last item, or a
            mapping's `labels`, shifted for a causal model.
        metric: `"accuracy"` of softmax logits or labels, `"binary_accuracy"` of each sigmoid logit,
            `"mse"`, `"mae"`, or `metric(output, target)`, which gives the values to average.
        ignore_index: The accuracies leave out targets with this value.
        batch_format: What you know about the batches, as for a strategy.
        process_group: The ranks whose loaders count together, all of which must call this, or
            `"alone"`. Among several processes it must be given, unless the model is sharded.
    """
    bound = BoundModel(model, forward, None, process_group, batch_format)
    tally = Tally(metric, ignore_index)
    ranks = _ranks_of(bound)
    with kept_random_state(bound.device), bound.extra_pass():
        ranks.together(lambda: _add_up(tally, bound, loader, target, callable(metric)))
    tally.pool(ranks)
    return tally.mean()


def _ranks_of(model: BoundModel) -> Ranks:
    """Those whose loaders count together."""
    if model.process_group == WORKS_ALONE:
        return ALONE
    if sharding := sharding_of(model.module):  # It stays closed, so that FSDP itself runs.
        return Ranks(sharding.ranks.group, model.device)
    if model.process_group is None and process_count() > 1:
        # A wrapper does not tell, since one rank may well score a whole loader by itself.
        raise ValueError(
            f"{process_count()} processes are running, and evaluate cannot tell whether its loader "
            "is one rank's shard; call it on all with process_group=torch.distributed.group.WORLD, "
            'or pass process_group="alone" to score this loader by itself'
        )
    return Ranks(model.process_group, model.device)


def _add_up(
    tally: Tally, model: BoundModel, loader: Iterable[Batch], target: Target | None, is_raw: bool
) -> None:
    """The user's own metric may read the whole output, and so gets it raw."""
    model.note_precision(is_training=False)
    for loaded in batches_of(loader):
        batch = model.place(loaded, tries_loss=False)
        target = target or _default_target(model, batch)
        output = model.call(model.forward, copied(batch))  # A state is carried from batch to batch.
        tally.add(output if is_raw else logits_of(output), target(batch))


def _default_target(model: BoundModel, batch: Batch) -> Target:
    if isinstance(batch, Mapping):
        if LABELS not in batch:
            raise TypeError(
                f'the batch has no "{LABELS}"; pass forward= and target= for its format'
            )
        return model.model_loss(batch).targets
    check_default_format(batch, "forward= and target=lambda batch: labels")
    return itemgetter(-1)


class AccuracyMatrix:
    """Builds R from one test loader per task: call `record` after training each task.

    Args:
        loaders: The test batches of each task.
        forward, target, metric, ignore_index, batch_format, process_group: As for `evaluate`.
        higher_is_better: Needed if the metric is a function.

    Attributes:
        rows: The matrix R so far, with a row for each call of `record`.
        untrained: What `record_untrained` found, or None.

    Example:
        >>> loaders = [[(torch.eye(2), torch.tensor(labels))] for labels in ([0, 1], [0, 0])]
        >>> AccuracyMatrix(loaders).record(torch.nn.Identity())
        [1.0, 0.5]
    """

    def __init__(
        self,
        loaders: Sequence[Iterable[Batch]],
        *,
        forward: Forward | None = None,
        target: Target | None = None,
        metric: str | Metric = "accuracy",
        ignore_index: int = IGNORED_LABEL,
        higher_is_better: bool | None = None,
        batch_format: BatchFormat | None = None,
        process_group: Any = None,
    ) -> None:
        if not callable(metric):
            check_choice("metric", metric, tuple(HIGHER_IS_BETTER))
            higher_is_better = (
                HIGHER_IS_BETTER[metric] if higher_is_better is None else higher_is_better
            )
        if higher_is_better is None:
            raise ValueError("a function as the metric needs higher_is_better=True or False")
        self.higher_is_better = higher_is_better
        self.loaders = list(loaders)
        self.rows: list[list[float | None]] = []
        self.untrained: list[float | None] | None = None
        self._evaluate = partial(
            evaluate,
            forward=forward,
            target=target,
            metric=metric,
            ignore_index=ignore_index,
            batch_format=batch_format,
            process_group=process_group,
        )

    def record_untrained(self, model: nn.Module) -> None:
        """Scores the model before any training, for `forward_transfer`.

        Args:
            model: The untrained model.
        """
        self.untrained = self._row(model, len(self.loaders))

    def record(self, model: nn.Module, *, future: bool = True) -> list[float | None]:
        """Scores the model on each task, and adds and returns that row.

        Args:
            model: The model, as its latest task has left it.
            future: Whether to score the later tasks too. Pass False if they have no outputs yet.
        """
        if len(self.rows) == len(self.loaders):
            raise RuntimeError(f"all {len(self.loaders)} tasks have their row already")
        self.rows.append(self._row(model, len(self.loaders) if future else len(self.rows) + 1))
        return self.rows[-1]

    def summary(self) -> dict[str, float | None]:
        """Gives every measure, over the tasks trained so far."""
        return summary(self.rows, self.untrained, higher_is_better=self.higher_is_better)

    def _row(self, model: nn.Module, count: int) -> list[float | None]:
        return [
            self._evaluate(model, loader) if j < count else None
            for j, loader in enumerate(self.loaders)
        ]


def _negated(values: Any) -> Any:
    values = _plain(values)
    return [*map(_negated, values)] if isinstance(values, Iterable) else values and -values


def _plain(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _floats(values: Iterable[Any]) -> list[float]:
    return [math.nan if value is None else float(value) for value in values]


def _square(R: Matrix) -> list[list[float]]:
    """One column per trained task. Rows may stop at the diagonal, or go on to untrained tasks."""
    rows = [_floats(row) for row in _plain(R)]
    if not rows or any(len(row) <= i for i, row in enumerate(rows)):
        lengths = [len(row) for row in rows]
        raise ValueError(f"R must have rows that reach the diagonal, got lengths {lengths}")
    return [(row + [math.nan] * len(rows))[: len(rows)] for row in rows]


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values and not any(map(math.isnan, values)) else None
