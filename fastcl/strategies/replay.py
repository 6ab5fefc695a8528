"""Experience replay."""

from typing import Unpack

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastcl._batches import Batch, Samples
from fastcl._checks import checked_count
from fastcl._model import extra_pass, same_mode_pass
from fastcl.strategies._episodic import MemoryOptions, PooledStrategy
from fastcl.strategies._memory import TaskMemory
from fastcl.strategies._once import OncePerStep


class Replay(PooledStrategy):
    """Adds the mean loss on a random batch from all memories, drawn once per optimizer step.

    That batch runs in the model's own mode, but moves no BatchNorm statistic.

    Args:
        memory_size: Samples kept per task.
        sample_size: Samples in the random batch.
    """

    def __init__(
        self,
        model: nn.Module,
        memory_size: int = 256,
        *,
        sample_size: int = 32,
        **options: Unpack[MemoryOptions],
    ) -> None:
        super().__init__(model, memory_size, **options)
        self.sample_size = checked_count("sample_size", sample_size)
        self._drawn: OncePerStep[tuple[list[Samples], int]] = OncePerStep()

    def penalty(self, batch: Batch) -> Tensor:
        zero = super().penalty(batch)
        if not self._memories:
            return zero
        (pool,) = self._memories
        chunks, total = self._drawn.get(
            self._module, lambda: self._draw_from(pool, self.sample_size)
        )
        with (extra_pass if self._needs_eval(chunks) else same_mode_pass)(self._module):
            return self._as_penalty(sum(self._shares_of_loss(chunks, total), zero))

    def after_step(self) -> None:
        self._drawn.clear()

    def _set_memories(self, memories: list[TaskMemory]) -> None:
        super()._set_memories(memories)
        self._drawn.clear()

    def _needs_eval(self, chunks: list[Samples]) -> bool:
        """BatchNorm cannot train on one sample, and its synchronised form on uneven ranks."""
        kind = _BatchNorm if any(chunk.size == 1 for chunk in chunks) else nn.SyncBatchNorm
        return any(isinstance(module, kind) for module in self._module.modules())
