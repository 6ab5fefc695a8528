"""Averages a metric over batches of outputs and targets."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastcl._checks import check_choice
from fastcl._model.batches import require_samples
from fastcl._precision import widened
from fastcl._ranks import Ranks

Metric = Callable[[Any, Tensor], Tensor]
HIGHER_IS_BETTER = {"accuracy": True, "binary_accuracy": True, "mse": False, "mae": False}


class Tally:
    def __init__(self, metric: str | Metric, ignore_index: int) -> None:
        if not callable(metric):
            check_choice("metric", metric, tuple(HIGHER_IS_BETTER))
        self._metric, self._ignored = metric, ignore_index
        # A batch may have as many tokens as classes, so there is a sum for each dimension that
        # could hold the classes, until some batch rules it out.
        self._sums: dict[int, float] = {1: 0.0, -1: 0.0}
        self._count = 0

    def add(self, output: Any, target: Tensor) -> None:
        values = self._values(output, target)
        self._sums = {
            d: s + float(values[d].cpu().double().sum())
            for d, s in self._sums.items()
            if d in values
        }
        if not self._sums:
            raise ValueError(
                f"forward must return logits [B, C] or integer labels, to match targets of shape "
                f"{list(target.shape)}; got {output.dtype} {list(output.shape)}. For other "
                'outputs, pass metric="binary_accuracy", "mse" or "mae"'
            )
        self._count += values[next(iter(self._sums))].numel()

    def pool(self, ranks: Ranks) -> None:
        """Takes in what the other ranks have added. Collective."""
        sums, counts = zip(*ranks.gather((self._sums, self._count)), strict=True)
        dims = [dim for dim in self._sums if all(dim in other for other in sums)]
        self._sums, self._count = {d: sum(other[d] for other in sums) for d in dims}, sum(counts)

    def mean(self) -> float:
        require_samples(self._count)
        if self._metric == "accuracy" and len(set(self._sums.values())) > 1:
            message = (
                "the logits could have their classes in dimension 1 or in the last, and dimension "
                "1 was taken; let forward return the predicted labels to say which"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return next(iter(self._sums.values())) / self._count

    def _values(self, output: Any, target: Tensor) -> dict[int, Tensor]:
        if callable(self._metric):
            values = self._metric(output, target)
            if not isinstance(values, Tensor) or not values.ndim:  # Batches differ in size.
                raise ValueError("metric must give a tensor with a value per sample, not a mean")
            return dict.fromkeys(self._sums, values)
        if not isinstance(output, Tensor):
            raise TypeError(f"forward must return logits or labels, got {type(output).__name__}")
        target = target.to(output.device)
        counts = target.long() != self._ignored
        if self._metric == "accuracy":
            return {dim: hits[counts] for dim, hits in _hits(output, target).items()}
        # Broadcasting unlike shapes would count every pair of samples.
        if output.squeeze().shape != target.squeeze().shape:
            raise ValueError(
                f"outputs {list(output.shape)} must match targets {list(target.shape)}"
            )
        output = widened(output).reshape(target.shape)
        if self._metric == "binary_accuracy":
            values = torch.where(target > 0.5, output > 0, output <= 0)[counts]
        else:
            values = (output - target).abs() ** (2 if self._metric == "mse" else 1)
        return dict.fromkeys(self._sums, values)


def _hits(output: Tensor, labels: Tensor) -> dict[int, Tensor]:
    """For each dimension that could hold the classes. A NaN is never right."""
    if not output.is_floating_point():
        return dict.fromkeys((1, -1), output == labels) if output.shape == labels.shape else {}
    hits = {}
    for dim in (1, -1) if output.ndim > 1 else ():
        if output.shape[dim] > 1 and output.select(dim, 0).shape == labels.shape:
            best, predicted = output.max(dim)
            hits[dim] = (predicted == labels) & ~best.isnan()
    return hits
