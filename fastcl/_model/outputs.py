"""A model's outputs: where its logits are, and what distribution they describe."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastcl._model.batches import Batch, leaves

CATEGORICAL, BERNOULLI, GAUSSIAN = LIKELIHOODS = "categorical", "bernoulli", "gaussian"
UNKNOWN = "unknown"


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """All dimensions but `dim` count positions: samples, tokens or pixels."""

    kind: str
    dim: int | None  # of the classes or outputs; None if a position has one value

    def rows(self, output: Tensor) -> Tensor:
        """[..., C]."""
        return output[..., None] if self.dim is None else output.movedim(self.dim, -1)


def field_of(output: Any, name: str) -> Any:
    """An entry or attribute of a model's output, or None."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def logits_of(output: Any) -> Any:
    """The output's `logits` if it has them, and else itself."""
    logits = None if isinstance(output, Tensor) else field_of(output, "logits")
    return output if logits is None else logits


def checked_outputs(output: Any, method: str) -> Tensor:
    output = logits_of(output)
    if not isinstance(output, Tensor) or not output.ndim or not output.is_floating_point():
        found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"{method} needs forward to return logits or predictions, got {found}")
    return output


def is_distribution(target: Tensor, dim: int) -> bool:
    is_float = target.is_floating_point()
    return is_float and bool((target >= 0).all() and (target.sum(dim) - 1).abs().max() < 1e-2)


def labels_for(output: Tensor, batch: Batch, dim: int | None) -> Tensor | None:
    """Integers with one entry for each position, in the positions' shape."""
    shape = output.select(dim or 0, 0).shape
    found = [
        target.reshape(shape)
        for target in targets_in(batch)
        if not target.is_floating_point() and target.shape in (shape, (*shape, 1))
    ]
    # Of a mapping's tokens, masks and labels, only the labels can be negative.
    return functools.reduce(torch.minimum, map(Tensor.long, found)) if found else None


def targets_in(batch: Batch) -> list[Tensor]:
    """The last item of `(*inputs, target)`. In another format, any tensor may be the target."""
    if isinstance(batch, Tensor):
        return []
    candidates = batch[1:][-1:] if isinstance(batch, (tuple, list)) else batch
    return [leaf for _, leaf in leaves(candidates) if isinstance(leaf, Tensor)]
