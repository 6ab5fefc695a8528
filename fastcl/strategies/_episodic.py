"""The base of strategies that keep samples of past tasks."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from fastcl._batches import Batch, Samples
from fastcl._checks import checked_count
from fastcl._model import dtype_of, placed, trainable
from fastcl._precision import FLOATS
from fastcl._wrappers import distributed_wrapper
from fastcl.strategies._memory import Collate, TaskMemory, in_chunks
from fastcl.strategies.base import Options, Strategy, checked_callable

_FLOATS_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}


class MemoryOptions(Options, total=False):
    """The keyword arguments that every strategy with a memory accepts."""

    collate: Collate | None
    chunk_size: int


class EpisodicStrategy(Strategy):
    """Keeps a uniform sample of each task, on the device where its loader had it.

    Args:
        memory_size: Samples kept per task, over all ranks.
        collate: Makes one batch from a list of samples, as for a `DataLoader`. Without it,
            samples of unlike shape go through the model in separate batches.
        chunk_size: The most samples that go through the model at once.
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

    @property
    def memory_counts(self) -> list[int]:
        """How many samples are kept of each finished task, over all ranks."""
        return list(self._counts)

    def _consolidate(self, loader: Iterable[Batch], generator: torch.Generator) -> None:
        memory = TaskMemory.sample(loader, self.memory_size, generator, self._ranks)
        self._ranks.together(lambda: self._in_chunks(memory.groups))  # A bad collate fails here.
        self._add_memory(memory)
        self._counts.append(memory.size)
        if (dtype := dtype_of(self._module)) is not None:
            self._dtypes.add(dtype)

    def _add_memory(self, memory: TaskMemory) -> None:
        self._set_memories([*self._memories, memory])

    def _set_memories(self, memories: list[TaskMemory]) -> None:
        self._memories = memories

    def _in_chunks(self, groups: list[Samples]) -> list[Samples]:
        return in_chunks(groups, self.chunk_size, self._collate)

    def _draw_from(self, memory: TaskMemory, count: int) -> tuple[list[Samples], int]:
        """This rank's part of up to `count` different samples, and how many there are in all."""
        positions = torch.randperm(memory.size, generator=self._generator, device="cpu")[:count]
        return self._in_chunks(memory.take(memory.locate(positions)[1])), len(positions)

    def _placed(self, samples: Samples) -> Samples:
        return placed(samples, self._module, self._dtypes)

    def _shares_of_loss(self, chunks: list[Samples], total: int) -> Iterator[Tensor]:
        """Terms that add up, over all ranks, to the mean loss on `total` samples."""
        for chunk in chunks:
            batch = self._placed(chunk).batch
            loss = self._loss_of(self._forward(self._module, batch), batch)
            yield loss if chunk.size == total else loss * (chunk.size / total)

    def _as_penalty(self, share: Tensor) -> Tensor:
        """This rank's share of a sum, in the form whose gradients the wrapper will average."""
        wrapper = distributed_wrapper(self.model)
        if wrapper is not None and wrapper.static_graph:
            # Which heads a draw reaches is chance, and a static graph must always use the same.
            share = share + sum(p.flatten()[:0].sum() for p in trainable(self._module).values())
        return share * self._ranks.size

    def _state(self) -> dict[str, Any]:
        return {
            "memories": [memory.state() for memory in self._memories],
            "counts": self.memory_counts,
            "dtypes": [name for name, dtype in _FLOATS_BY_NAME.items() if dtype in self._dtypes],
        }

    def _load_state(self, state: Mapping[str, Any]) -> None:
        counts = [checked_count("counts", count) for count in state["counts"]]
        dtypes = {_FLOATS_BY_NAME[name] for name in state["dtypes"]}
        self._set_memories([TaskMemory.from_state(memory) for memory in state["memories"]])
        self._counts, self._dtypes = counts, dtypes


class PooledStrategy(EpisodicStrategy):
    """Keeps the samples of all tasks in one memory, so that one batch can mix them."""

    def _add_memory(self, memory: TaskMemory) -> None:
        groups = [group for old in (*self._memories, memory) for group in old.groups]
        self._set_memories([TaskMemory.of(groups, self._ranks)])
