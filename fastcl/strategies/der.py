"""Dark Experience Replay with labels, DER++ (Buzzega et al., 2020)."""

import math
from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from fastcl.strategies._memory.reservoir import Reservoir
from fastcl.strategies.base import Options, Strategy

_LOGITS_PER_TOKEN = 64


class DERPlusPlus(Strategy):
    """Replays samples from a reservoir, and also holds their logits where they were on entry.

    The penalty is `alpha` times the mean squared error to the stored logits on one draw, plus
    `beta` times the loss on another. It needs no `end_task`. From "Dark Experience for General
    Continual Learning: a Strong, Simple Baseline", https://arxiv.org/abs/2004.07211.

    Args:
        model: The network to protect.
        capacity: Samples kept, over all time and all ranks.
        sample_size: Samples in each of the two draws of an optimizer step.
        alpha, beta: The weights of the two terms. With `beta=0` this is plain DER.
        collate, chunk_size: As for `Reservoir`.
        options: The keywords of `Strategy`, such as `forward`, `loss` and `seed`.

    Attributes:
        memory: The `Reservoir` that holds its samples.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(4, 3)
        >>> strategy = DERPlusPlus(model, capacity=5, beta=0)
        >>> batch = torch.randn(8, 4), torch.arange(8) % 3
        >>> loss = strategy.step(batch, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> round(strategy.penalty(batch).item(), 6)  # The logits have not moved since.
        0.0
    """

    _penalty_reads_batch = True

    def __init__(
        self,
        model: nn.Module,
        capacity: int = 500,
        sample_size: int = 32,
        alpha: float = 0.5,
        beta: float = 0.5,
        *,
        collate: Callable[[list[Any]], Any] | None = None,
        chunk_size: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, **options)
        if sample_size < 1:
            raise ValueError(f"sample_size must be at least 1, got {sample_size}")
        if not (0 <= alpha < math.inf and 0 <= beta < math.inf):
            raise ValueError(f"alpha and beta must be finite and at least 0, got {alpha}, {beta}")
        self.sample_size, self.alpha, self.beta = sample_size, alpha, beta
        self.memory = Reservoir(
            self, capacity, annotate=self.logits_to_keep, collate=collate, chunk_size=chunk_size
        )

    @property
    def is_protecting(self) -> bool:
        return len(self.memory) > 0

    def penalty(self, batch: Any) -> Tensor:
        self.memory.offer(batch)
        total = super().penalty(batch)
        if self.alpha:
            drift = self.memory.draw(self.sample_size, "logits").mean(self.drift)
            total = total + self.alpha * drift
        if self.beta:
            total = total + self.beta * self.memory.draw(self.sample_size, "labels").mean_loss()
        return total

    def after_step(self) -> None:
        self.memory.commit()

    def drift(self, batch: Any, stored: Any) -> Tensor:
        """The mean squared error, over the logits that a sample had then and has now."""
        current = self.scored_outputs(batch)
        if stored.ndim > current.ndim:
            stored, classes = stored[tuple(map(slice, current.shape[:-1]))].unbind(-1)
            current = current[tuple(map(slice, stored.shape[:-1]))]
            current = current.gather(-1, classes.nan_to_num().long())
        shared = tuple(map(slice, map(min, current.shape, stored.shape)))
        errors = (current[shared] - stored[shared].to(current)).reshape(len(current), -1)
        counts = errors.isfinite()
        return (errors.where(counts, 0).square().sum(1) / counts.sum(1).clamp(min=1)).mean()

    def logits_to_keep(self, batch: Any) -> Tensor:
        """All of them, or of a vocabulary each token's largest, beside their classes."""
        logits, known = self.scored_outputs(batch), self.batch_format
        is_on_tokens = logits.ndim > 2 and (known.likelihood, known.class_dim) == (
            "categorical",
            -1,
        )
        if not is_on_tokens or logits.shape[-1] <= 2 * _LOGITS_PER_TOKEN:
            return logits
        classes = logits.nan_to_num(-math.inf).topk(_LOGITS_PER_TOKEN).indices
        return torch.stack([logits.gather(-1, classes), classes.to(logits.dtype)], -1)
