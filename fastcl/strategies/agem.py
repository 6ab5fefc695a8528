"""Averaged Gradient Episodic Memory (Chaudhry et al., 2019)."""

from typing import Unpack

from torch import Tensor, nn

from fastcl._checks import checked_count
from fastcl._model.gradients import FlatLayout
from fastcl.strategies._projecting import Projector
from fastcl.strategies.episodic import MemoryOptions, PooledStrategy


class AGEM(PooledStrategy):
    """GEM with one constraint: the gradient r on a random batch from all memories.

    If the gradient g opposes r, the step follows g - (g.r / r.r) r.

    From "Efficient Lifelong Learning with A-GEM" (Chaudhry et al., 2019).

    Args:
        model: The network to protect.
        memory_size: Samples kept per task.
        sample_size: Samples in the random batch.
        project_step: Also projects the step that the optimizer took, as `GEM` does.
        options: `collate` and `chunk_size`, as for `EpisodicStrategy`, and those of `Strategy`.

    Example:
        >>> import torch
        >>> model, batch = torch.nn.Linear(4, 3), (torch.randn(8, 4), torch.arange(8) % 3)
        >>> strategy = AGEM(model, memory_size=5)
        >>> loss = strategy.step(batch, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> strategy.end_task([batch])
        >>> strategy.memory_counts
        [5]
    """

    def __init__(
        self,
        model: nn.Module,
        memory_size: int = 256,
        sample_size: int = 256,
        *,
        project_step: bool = True,
        **options: Unpack[MemoryOptions],
    ) -> None:
        super().__init__(model, memory_size, **options)
        self.sample_size = checked_count("sample_size", sample_size)
        self._projector = Projector(0, 0, 1, project_step)

    def before_step(self) -> None:
        super().before_step()
        if self._memories:
            self._projector.project(self.bound_model, 1, self._fill, self._memory_mode())

    def after_step(self) -> None:
        super().after_step()
        self._projector.project_step(self.bound_model.shards, self._generator)

    def _fill(self, layout: FlatLayout, _: range, rows: Tensor) -> None:
        drawn = self._draw_from(self._memories, self.sample_size)
        drawn.write_gradient(layout, rows[0])
