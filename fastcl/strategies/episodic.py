"""The base of strategies that keep samples of past tasks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from fastcl._checks import checked_callable, checked_count, checked_index
from fastcl._model.batches import Batch, Collate, Samples, batches_of
from fastcl._model.chunks import join_neighbours
from fastcl._model.keeping import items_in
from fastcl._model.parameters import dtype_of
from fastcl._model.passes import Mode
from fastcl.strategies._memory.draw import Draw, total_size, warn_if_scattered
from fastcl.strategies._memory.packing import FLOATS_BY_NAME, dtype_names
from fastcl.strategies._memory.pieces import ChunkSize, measured
from fastcl.strategies._memory.task import TaskMemory, distinct_positions
from fastcl.strategies._stepping import OncePerStep
from fastcl.strategies.base import Options, Strategy


class MemoryOptions(Options, total=False):
    """The keyword arguments that every strategy with a memory accepts."""

    collate: Collate | None
    chunk_size: int | None


class EpisodicStrategy(Strategy):
    """The base of methods that keep a uniform sample of each task, where its loader had it.

    `end_task` fills the memory, `state_dict` saves it, and `draw` reads it. Where samples are not
    sure to stand alone, it keeps whole batches, and each counts for as many as it has targets.

    Args:
        model: The network to protect.
        memory_size: Samples kept per task, over all ranks.
        collate: Makes one batch from a list of samples, as for a `DataLoader`. Without it,
            samples of unlike shape go through the model in separate batches.
        chunk_size: The most samples that go through the model at once; by default as many as in
            a training batch.
        options: The keywords of `Strategy`, such as `forward`, `loss` and `seed`.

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
        chunk_size: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, **options)
        self.bound_model.replays_loss = True
        self.memory_size = checked_count("memory_size", memory_size)
        self._chunk_size = ChunkSize(chunk_size)
        self._given_collate = checked_callable("collate", collate)
        self._memories: list[TaskMemory] = []
        self._counts: list[int] = []
        self._dtypes: set[torch.dtype] = set()  # The model's, when it stored samples.
        self._draws: dict[Any, OncePerStep[Draw]] = defaultdict(OncePerStep)

    @property
    def memory_counts(self) -> list[int]:
        """How many samples are kept of each finished task, over all ranks."""
        return list(self._counts)

    @property
    def chunk_size(self) -> int:
        """The most remembered samples that go through the model at once."""
        return self._chunk_size.value

    def step(self, batch: Batch, optimizer: torch.optim.Optimizer) -> Tensor:
        self._see(batch)  # A subclass's penalty may not.
        return super().step(batch, optimizer)

    def penalty(self, batch: Batch) -> Tensor:
        self._see(batch)
        return super().penalty(batch)

    def draw(self, count: int, task: int | None = None) -> Draw:
        """Gives a `Draw` of remembered samples, chosen at random.

        The same arguments give the same draw until the next optimizer step, so accumulating
        micro-batches changes no result.

        Args:
            count: The most samples to draw. No sample is drawn twice.
            task: The finished task to draw from, counted from 0. By default it is all of them.
        """
        count = checked_count("count", count)
        memories = self._memories if task is None else [self._memory_of(task)]
        return self._draws[count, task].get(
            self.bound_model, lambda: self._draw_from(memories, count)
        )

    def after_step(self) -> None:
        self._draws.clear()

    def _see(self, batch: Batch) -> None:
        self._chunk_size.see_batch(self.bound_model.size_of(batch))

    def _memory_of(self, task: int) -> TaskMemory:
        return self._memories[checked_index("task", task, len(self._memories))]

    @property
    def _collate(self) -> Collate | None:
        return self._given_collate or self.bound_model.collate

    def _consolidate(self, loader: Iterable[Batch], generator: torch.Generator) -> None:
        sizes: list[int] = []
        batches = measured(self._items_in(loader), sizes)
        memory = TaskMemory.sample(batches, self.memory_size, generator, self.bound_model.ranks)
        before, self._chunk_size = self._chunk_size, self._chunk_size.after_task(sizes)
        try:  # A bad collate fails here, before anything is kept.
            chunks = self.bound_model.ranks.together(lambda: self._in_chunks(memory.groups))
            warn_if_scattered(self.bound_model, chunks, self.chunk_size)
            self._add_memory(memory)
        except BaseException:
            self._chunk_size = before
            raise
        self._counts.append(memory.sample_count)
        if (dtype := dtype_of(self.bound_model.module)) is not None:
            self._dtypes.add(dtype)

    def _items_in(self, loader: Iterable[Batch]) -> Iterator[Samples]:
        for batch in batches_of(loader):
            yield from items_in(self.bound_model, batch, self._collate)

    def _memory_mode(self) -> Mode:
        """For gradients on the memory. Nothing shows that a whole batch has a loss in eval mode."""
        return "own" if any(memory.has_whole_batches for memory in self._memories) else "eval"

    def _add_memory(self, memory: TaskMemory) -> None:
        self._set_memories([*self._memories, memory])

    def _set_memories(self, memories: list[TaskMemory]) -> None:
        self._memories = memories
        self._draws.clear()

    def _in_chunks(self, groups: list[Samples]) -> list[Samples]:
        return self.bound_model.in_chunks(groups, self._pass_size(), self._collate)

    def _pass_size(self) -> int:
        return self.chunk_size

    def _draw_from(self, memories: list[TaskMemory], count: int) -> Draw:
        items, samples = sum(m.size for m in memories), sum(m.sample_count for m in memories)
        wanted = -(-count * items // max(samples, 1))  # Every item has the same chance.
        positions = distinct_positions(items, wanted, self._generator)
        parts, start = [], 0
        for memory in memories:
            here = positions - start
            here = here if len(memories) == 1 else here[(here >= 0) & (here < memory.size)]
            parts += memory.take(memory.locate(here)[1])
            start += memory.size
        chunks = self._in_chunks(join_neighbours(parts) if len(memories) > 1 else parts)
        size = len(positions) if items == samples else total_size(chunks, self.bound_model.ranks)
        return Draw(self.bound_model, chunks, size, self._dtypes)

    def _placed(self, samples: Samples) -> Samples:
        return self.bound_model.place_samples(samples, self._dtypes)

    def _state(self) -> dict[str, Any]:
        return {
            "memories": [memory.state() for memory in self._memories],
            "counts": self.memory_counts,
            "dtypes": dtype_names(self._dtypes),
            "batch_sizes": self._chunk_size.state(),
        }

    def _load_state(self, state: Mapping[str, Any]) -> None:
        counts = [checked_count("counts", count) for count in state["counts"]]
        dtypes = {FLOATS_BY_NAME[name] for name in state["dtypes"]}
        chunk_size = self._chunk_size.resumed(state["batch_sizes"] if state["format"] > 2 else None)
        self._set_memories([TaskMemory.from_state(memory) for memory in state["memories"]])
        self._counts, self._chunk_size = counts, chunk_size
        self._dtypes.clear()  # In place, since lasting draws share this set.
        self._dtypes.update(dtypes)


class PooledStrategy(EpisodicStrategy):
    """Keeps the samples of all tasks in one memory, so that one batch can mix them."""

    def _add_memory(self, memory: TaskMemory) -> None:
        self._set_memories([TaskMemory.of(memory.groups, self.bound_model.ranks, *self._memories)])

    def _memory_of(self, task: int) -> TaskMemory:
        raise ValueError(f"{type(self).__name__} pools its tasks, so task must be None")
