"""The base of strategies that keep samples of past tasks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import torch
from torch import nn

from fastcl._batches import Batch, Forward, Loss, Samples
from fastcl._checks import checked_callable, checked_count, checked_index
from fastcl._model import dtype_of
from fastcl.strategies._memory import (
    FLOATS_BY_NAME,
    Collate,
    TaskMemory,
    distinct_positions,
    dtype_names,
    join_neighbours,
)
from fastcl.strategies._once import OncePerStep
from fastcl.strategies.base import Options, Strategy
from fastcl.strategies.draw import Draw, warn_if_scattered


class MemoryOptions(Options, total=False):
    """The keyword arguments that every strategy with a memory accepts."""

    collate: Collate | None
    chunk_size: int


class EpisodicStrategy(Strategy):
    """The base of methods that keep a uniform sample of each task, where its loader had it.

    `end_task` fills the memory, `state_dict` saves it, and `draw` reads it.

    Args:
        model: The network to protect.
        memory_size: Samples kept per task, over all ranks.
        collate: Makes one batch from a list of samples, as for a `DataLoader`. Without it,
            samples of unlike shape go through the model in separate batches.
        chunk_size: The most samples that go through the model at once.
        options: `forward`, `loss`, `seed`, `process_group` and `batch_dim`, as for `Strategy`.

    Example:
        >>> import torch
        >>> model, batch = torch.nn.Linear(4, 3), (torch.randn(8, 4), torch.arange(8) % 3)
        >>> strategy = EpisodicStrategy(model, memory_size=5)
        >>> strategy.end_task([batch])
        >>> strategy.draw(3).size
        3
    """

    def __init__(
        self,
        model: nn.Module,
        memory_size: int,
        *,
        collate: Collate | None = None,
        chunk_size: int = 256,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, **options)
        self.memory_size = checked_count("memory_size", memory_size)
        self.chunk_size = checked_count("chunk_size", chunk_size)
        self._collate = checked_callable("collate", collate)
        self._memories: list[TaskMemory] = []
        self._counts: list[int] = []
        self._dtypes: set[torch.dtype] = set()  # The model's, when it stored samples.
        self._draws: dict[Any, OncePerStep[Draw]] = defaultdict(OncePerStep)

    @property
    def memory_counts(self) -> list[int]:
        """How many samples are kept of each finished task, over all ranks."""
        return list(self._counts)

    def draw(self, count: int, task: int | None = None) -> Draw:
        """Up to `count` different samples of one finished task, or by default of them all.

        The same arguments give the same draw until the next optimizer step, so accumulating
        micro-batches changes no result.
        """
        count = checked_count("count", count)
        memories = self._memories if task is None else [self._memory_of(task)]
        return self._draws[count, task].get(self, lambda: self._draw_from(memories, count))

    def after_step(self) -> None:
        self._draws.clear()

    def _memory_of(self, task: int) -> TaskMemory:
        return self._memories[checked_index("task", task, len(self._memories))]

    def _fill_in_defaults(self, forward: Forward, loss: Loss, collate: Collate | None) -> None:
        super()._fill_in_defaults(forward, loss, collate)
        self._collate = self._collate or collate

    def _consolidate(self, loader: Iterable[Batch], generator: torch.Generator) -> None:
        memory = TaskMemory.sample(self._cut.each(loader), self.memory_size, generator, self._ranks)
        # A bad collate fails here, before anything is kept.
        chunks = self._ranks.together(lambda: self._in_chunks(memory.groups))
        warn_if_scattered(self, chunks, self.chunk_size)
        self._add_memory(memory)
        self._counts.append(memory.size)
        if (dtype := dtype_of(self._module)) is not None:
            self._dtypes.add(dtype)

    def _add_memory(self, memory: TaskMemory) -> None:
        self._set_memories([*self._memories, memory])

    def _set_memories(self, memories: list[TaskMemory]) -> None:
        self._memories = memories
        self._draws.clear()

    def _in_chunks(self, groups: list[Samples]) -> list[Samples]:
        return self._batched(groups, self.chunk_size, self._collate)

    def _draw_from(self, memories: list[TaskMemory], count: int) -> Draw:
        positions = distinct_positions(sum(m.size for m in memories), count, self._generator)
        parts, start = [], 0
        for memory in memories:
            own = positions - start
            own = own if len(memories) == 1 else own[(own >= 0) & (own < memory.size)]
            parts += memory.take(memory.locate(own)[1])
            start += memory.size
        chunks = self._in_chunks(join_neighbours(parts) if len(memories) > 1 else parts)
        return Draw(self, chunks, len(positions), self._dtypes)

    def _placed(self, samples: Samples) -> Samples:
        return Samples(self._place(samples.batch, self._dtypes), samples.dims, samples.size)

    def _state(self) -> dict[str, Any]:
        return {
            "memories": [memory.state() for memory in self._memories],
            "counts": self.memory_counts,
            "dtypes": dtype_names(self._dtypes),
        }

    def _load_state(self, state: Mapping[str, Any]) -> None:
        counts = [checked_count("counts", count) for count in state["counts"]]
        dtypes = {FLOATS_BY_NAME[name] for name in state["dtypes"]}
        self._set_memories([TaskMemory.from_state(memory) for memory in state["memories"]])
        self._counts = counts
        self._dtypes.clear()  # In place, since lasting draws share this set.
        self._dtypes.update(dtypes)


class PooledStrategy(EpisodicStrategy):
    """Keeps the samples of all tasks in one memory, so that one batch can mix them."""

    def _add_memory(self, memory: TaskMemory) -> None:
        self._set_memories([TaskMemory.of(memory.groups, self._ranks, *self._memories)])

    def _memory_of(self, task: int) -> TaskMemory:
        raise ValueError(f"{type(self).__name__} pools its tasks, so task must be None")
