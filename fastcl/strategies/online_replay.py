"""Experience replay on a stream with no task boundary (Chaudhry et al., 2019)."""

from collections.abc import Callable
from typing import Any, Unpack

from torch import Tensor, nn

from fastcl.strategies._memory.reservoir import Reservoir
from fastcl.strategies.base import Options, Strategy


class OnlineReplay(Strategy):
    """Adds the mean loss on a draw from a uniform sample of every batch so far.

    It needs no `end_task`. From "On Tiny Episodic Memories in Continual Learning",
    https://arxiv.org/abs/1902.10486.

    Args:
        model: The network to protect.
        capacity: Samples kept, over all time and all ranks.
        sample_size: Samples drawn per optimizer step.
        collate, chunk_size: As for `Reservoir`.
        options: The keywords of `Strategy`, such as `forward`, `loss` and `seed`.

    Attributes:
        memory: The `Reservoir` that holds its samples.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(4, 3)
        >>> strategy = OnlineReplay(model, capacity=5)
        >>> batch = torch.randn(8, 4), torch.arange(8) % 3
        >>> loss = strategy.step(batch, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> len(strategy.memory), strategy.memory.seen
        (5, 8)
    """

    _penalty_reads_batch = True

    def __init__(
        self,
        model: nn.Module,
        capacity: int = 500,
        sample_size: int = 32,
        *,
        collate: Callable[[list[Any]], Any] | None = None,
        chunk_size: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, **options)
        if sample_size < 1:
            raise ValueError(f"sample_size must be at least 1, got {sample_size}")
        self.sample_size = sample_size
        self.memory = Reservoir(self, capacity, collate=collate, chunk_size=chunk_size)

    @property
    def is_protecting(self) -> bool:
        return len(self.memory) > 0

    def penalty(self, batch: Any) -> Tensor:
        self.memory.offer(batch)
        return self.memory.draw(self.sample_size).mean_loss()

    def after_step(self) -> None:
        self.memory.commit()
