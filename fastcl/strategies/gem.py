"""Gradient Episodic Memory (Lopez-Paz and Ranzato, 2017)."""

import math
from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from fastcl._checks import count_or_none
from fastcl._model.batches import Samples, copied
from fastcl._model.gradients import FlatLayout
from fastcl._model.passes import start_run
from fastcl.strategies._memory.draw import Draw
from fastcl.strategies._memory.task import TaskMemory
from fastcl.strategies._perceptron import Layer, fill_rows, layers_behind
from fastcl.strategies._projecting import Projector
from fastcl.strategies.episodic import EpisodicStrategy, MemoryOptions

_TASKS_AT_ONCE = 12


class GEM(EpisodicStrategy):
    """Projects each gradient and each step, so that to first order no task's memory loss rises.

    From "Gradient Episodic Memory for Continual Learning" (Lopez-Paz and Ranzato, 2017).

    Args:
        model: The network to protect.
        memory_size: Samples kept per task.
        margin, ridge: See `fastcl.ops.gem_project`. A margin also pushes the memory's loss down,
            and 0 gives the exact projection. The paper's runs use 0.5 and 1e-3.
        sample_size: Takes each task's gradient on this many random samples of its memory, not on
            all. That makes a large memory affordable, and the guarantee approximate.
        refresh_every: Recomputes each task's gradient only every so many steps, the tasks taking
            turns. That also makes the guarantee approximate.
        project_step: Also projects the step that the optimizer took, as momentum and Adam leave the
            gradient's direction. The paper does not.
        options: `collate` and `chunk_size`, as for `EpisodicStrategy`, and those of `Strategy`.

    Example:
        >>> import torch
        >>> model, batch = torch.nn.Linear(4, 3), (torch.randn(8, 4), torch.arange(8) % 3)
        >>> strategy = GEM(model, memory_size=5)
        >>> loss = strategy.step(batch, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> strategy.end_task([batch])
        >>> strategy.memory_counts
        [5]
    """

    def __init__(
        self,
        model: nn.Module,
        memory_size: int = 256,
        margin: float = 0.5,
        ridge: float = 0.0,
        sample_size: int | None = None,
        refresh_every: int = 1,
        *,
        project_step: bool = True,
        **options: Unpack[MemoryOptions],
    ) -> None:
        super().__init__(model, memory_size, **options)
        self._projector = Projector(margin, ridge, refresh_every, project_step)
        self.sample_size = count_or_none("sample_size", sample_size)
        self._whole: dict[TaskMemory, Draw] = {}
        self._whole_size = 0  # of a pass in those draws
        self._is_perceptron: bool | None = None  # found out anew for each task
        self._joined: dict[range, Samples] = {}

    def before_step(self) -> None:
        super().before_step()
        if self._memories:
            count, mode = len(self._memories), self._memory_mode()
            self._projector.project(self.bound_model, count, self._fill, mode)

    def after_step(self) -> None:
        super().after_step()
        self._projector.project_step(self.bound_model.shards, self._generator)

    def _pass_size(self) -> int:
        """A perceptron's activations are small beside the gradients that GEM holds."""
        return self.memory_size if self._is_perceptron else self.chunk_size

    def _fill(self, layout: FlatLayout, tasks: range, rows: Tensor) -> None:
        # Any other model must never see a larger batch, or one that mixes tasks.
        if self._is_perceptron is None:
            self._is_perceptron = self._shows_perceptron(layout)
        if self._whole_size != self._pass_size():
            self._whole_size = self._pass_size()  # Ranks may see larger batches at other steps.
            for memory, draw in self._whole.items():
                draw.rechunk(self._in_chunks(memory.groups))
        references = [
            self._draw_from([self._memories[task]], self.sample_size)
            if self.sample_size
            else self._all_of(self._memories[task])
            for task in tasks
        ]
        for first in range(0, len(rows), _TASKS_AT_ONCE):
            part = slice(first, first + _TASKS_AT_ONCE)
            if not self._fill_at_once(layout, tasks[part], references[part], rows[part]):
                for row, reference in zip(rows[part], references[part], strict=True):
                    reference.write_gradient(layout, row)

    def _shows_perceptron(self, layout: FlatLayout) -> bool:
        is_limited = (self._chunk_size.given or math.inf) < (self.sample_size or self.memory_size)
        if is_limited or not self.bound_model.loss.is_default:
            return False
        first = self._in_chunks(self._memories[0].groups)[:1]
        if not _are_alike(first):
            return False
        trial = Samples(copied(first[0].batch), first[0].dims, first[0].size)
        trial = self._placed(trial)
        before = trial.batch[0].clone()
        is_chain = self._layers(layout, trial)[2] is not None
        # Its passes get no copy of the memory, so it must leave its input alone.
        return is_chain and torch.equal(trial.batch[0], before)

    def _all_of(self, memory: TaskMemory) -> Draw:
        if memory not in self._whole:
            self._whole[memory] = Draw(
                self.bound_model, self._in_chunks(memory.groups), memory.sample_count, self._dtypes
            )
        return self._whole[memory]

    def _fill_at_once(
        self, layout: FlatLayout, tasks: range, references: list[Draw], rows: Tensor
    ) -> bool:
        """Takes one pass for all rows if the model is a plain perceptron, and says if it did."""
        if not self._is_perceptron or len(rows) < 2:
            return False
        chunks = [chunk for draw in references for chunk in draw.chunks]
        if any(len(draw.chunks) != 1 for draw in references) or not _are_alike(chunks):
            return False
        logits, y, layers = self._layers(layout, self._join(tasks, chunks))
        self._is_perceptron = layers is not None
        if layers is not None:
            zero = logits.new_zeros(())
            counts = torch.stack([zero + draw.total_count for draw in references])
            fill_rows(rows, layout, layers, logits, y, 1 / counts.clamp(min=1))
        return layers is not None

    def _layers(
        self, layout: FlatLayout, samples: Samples
    ) -> tuple[Any, Tensor, list[Layer] | None]:
        """With the logits and the labels."""
        batch = self._placed(samples).batch
        start_run()
        logits = self.bound_model.call(self.bound_model.forward, batch)
        return logits, batch[-1], layers_behind(logits, batch[0], layout)

    def _join(self, tasks: range, chunks: list[Samples]) -> Samples:
        """Exact GEM joins the same samples at every step, so it keeps them joined."""
        if self.sample_size or self._projector.refresh_every > 1:
            return Samples.join(chunks)
        if tasks not in self._joined:
            self._joined[tasks] = Samples.join(chunks)
        return self._joined[tasks]

    def _set_memories(self, memories: list[TaskMemory]) -> None:
        self._is_perceptron, self._whole, self._joined = None, {}, {}
        super()._set_memories(memories)

    def _state(self) -> dict[str, Any]:
        return {**super()._state(), "projector": self._projector.state()}

    def _load_state(self, state: Mapping[str, Any]) -> None:
        projector = self._projector.resumed(state["projector"])
        super()._load_state(state)
        self._projector = projector


def _are_alike(chunks: list[Samples]) -> bool:
    """Whether all are `(x, ..., labels)`, of tensors with the same shapes and dtypes."""
    for chunk in chunks:
        if not isinstance(chunk.batch, (tuple, list)) or len(chunk.batch) < 2:
            return False
        is_flat = chunk.dims == {(index,): 0 for index in range(len(chunk.batch))}
        if not is_flat or not all(map(torch.is_tensor, chunk.batch)):
            return False
    kinds = {tuple((v.shape, v.dtype, v.device) for v in chunk.batch) for chunk in chunks}
    return len(kinds) == 1 and chunks[0].batch[-1].ndim == 1
