"""Experience replay."""

from typing import Unpack

from torch import Tensor, nn

from fastcl._checks import checked_count
from fastcl._model.batches import Batch
from fastcl.strategies.episodic import MemoryOptions, PooledStrategy


class Replay(PooledStrategy):
    """Adds the mean loss on a random batch from all memories, drawn once per optimizer step.

    That batch runs in the model's own mode, but moves no BatchNorm statistic.

    Args:
        model: The network to protect.
        memory_size: Samples kept per task.
        sample_size: Samples in the random batch.
        options: `collate` and `chunk_size`, as for `EpisodicStrategy`, and those of `Strategy`.

    Example:
        >>> import torch
        >>> model, batch = torch.nn.Linear(4, 3), (torch.randn(8, 4), torch.arange(8) % 3)
        >>> strategy = Replay(model, memory_size=5)
        >>> loss = strategy.step(batch, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> strategy.end_task([batch])
        >>> strategy.memory_counts
        [5]
    """

    def __init__(
        self,
        model: nn.Module,
        memory_size: int = 256,
        sample_size: int = 32,
        **options: Unpack[MemoryOptions],
    ) -> None:
        super().__init__(model, memory_size, **options)
        self.sample_size = checked_count("sample_size", sample_size)

    def penalty(self, batch: Batch) -> Tensor:
        zero = super().penalty(batch)
        return self.draw(self.sample_size).mean_loss() if self._memories else zero
