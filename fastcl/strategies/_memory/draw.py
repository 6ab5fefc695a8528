"""Samples drawn from a memory, and the means over them that serve as penalties."""

from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor

from fastcl._devices import Count
from fastcl._model.batches import Batch, Samples, copied
from fastcl._model.bound import BoundModel, Replayed
from fastcl._model.gradients import FlatLayout
from fastcl._model.parameters import trainable, wide_dtype
from fastcl._model.passes import start_run
from fastcl._model.probes.loss_weights import ChunkWeights
from fastcl._model.wrappers import distributed_wrapper
from fastcl._ranks import Ranks
from fastcl.strategies._memory.pieces import piecewise


class Draw:
    """Some remembered samples, as `Reservoir.draw` and `EpisodicStrategy.draw` give them.

    The samples may take several passes, and lie on several ranks. Both means weigh those parts, and
    can be added to a penalty as they are. An empty draw gives zero.

    Attributes:
        size: The number of samples, over all ranks.

    Example:
        >>> from fastcl.strategies import Replay
        >>> replay = Replay(torch.nn.Linear(4, 3), memory_size=8)
        >>> replay.end_task([(torch.randn(8, 4), torch.arange(8) % 3)])
        >>> draw = replay.draw(5)
        >>> draw.size, draw.mean_loss().requires_grad
        (5, True)
    """

    def __init__(
        self,
        model: BoundModel,
        chunks: list[Samples],
        size: int,
        stale: Collection[torch.dtype],
        notes: Sequence[Tensor] = (),
    ) -> None:
        self.size, self.chunks = size, chunks
        self._model, self._stale, self._notes = model, stale, notes
        # The default losses are means over labels. How another weighs them shows as it runs.
        self._counts = counts = self._label_counts()
        self.total_count: Count = size if counts is None else model.ranks.count(sum(counts))

    def rechunk(self, chunks: list[Samples]) -> None:
        """Takes the same samples in other chunks. Unlike a new draw, that needs no other rank."""
        self.chunks = chunks
        self._counts = None if self._counts is None else self._label_counts()

    def batches(self) -> list[Batch]:
        """Gives this rank's samples as a list of batches, on the model's device."""
        return [*map(self._batch, range(len(self.chunks)))]

    def mean_loss(self) -> Tensor:
        """Gives the strategy's loss, in the model's own mode. No BatchNorm statistic moves."""
        # BatchNorm cannot train on one sample that was cut from its batch.
        is_any_alone = any(chunk.size == 1 and chunk.dims for chunk in self.chunks)
        with self._model.extra_pass("own with running statistics" if is_any_alone else "own"):
            return as_penalty(self._share_of_loss(), self._model)

    def mean(self, measure: Callable[[Batch, Tensor | None], Tensor]) -> Tensor:
        """Gives the mean of any measure over the samples, in eval mode.

        Args:
            measure: `measure(batch, notes)` gives the mean for one batch. `notes` has a row for
                each sample from the reservoir's `annotate`, or is None without that. With several
                batches, it may be called again during backward, so that only one graph is held.
        """
        notes: Sequence[Tensor | None] = self._notes or [None] * len(self.chunks)

        def measured(index: int) -> Tensor:
            start_run()
            return measure(self._batch(index), notes[index])

        with self._model.extra_pass():
            means = piecewise(measured, len(self.chunks), self._model.module)
            pairs = zip(means, self.chunks, strict=True)
            shares = (mean * (chunk.size / self.size) for mean, chunk in pairs)
            return as_penalty(self._sum(shares), self._model)

    def write_gradient(self, layout: FlatLayout, row: Tensor) -> None:
        """This rank's part of the mean loss's gradient, holding one graph at a time.

        That is the part of its samples; or of a sharded model, its shard of the whole.
        """
        weights: list[float] = []
        collected: dict[Tensor, Tensor] = {}
        scale = self._model.precision.loss_scale(self._model.module)
        with self._model.collecting(collected):
            shares = self._shares_of_loss(map(self._run, range(len(self.chunks))), weights)
            if self._model.sharding and self._counts is None:
                shares = iter([self._share_of_loss()])  # Once summed, it cannot be corrected.
            layout.fill_with_gradient(row, shares if scale == 1 else (scale * s for s in shares))
        if collected:
            layout.add(row, collected)
        if (factor := self._correction(weights) / scale) != 1:
            row *= factor

    def _label_counts(self) -> list[Count] | None:
        if not self._model.loss.is_default:
            return None
        return [*map(self._label_count, self.chunks)]

    def _label_count(self, chunk: Samples) -> Count:
        """A whole batch counts by its samples, but for a model's own mean over its tokens."""
        if self._model.trainer_loss is not None:  # The model itself may not take its batches.
            return chunk.size
        count = self._model.loss_for(chunk.batch).label_count(chunk)
        is_by_labels = chunk.dims or self._model.takes_model_loss(chunk.batch)
        return count if is_by_labels else chunk.size * (count > 0)

    def _share_of_loss(self) -> Tensor:
        weights: list[float] = []
        runs = piecewise(self._run, len(self.chunks), self._model.module)
        total = self._sum(self._shares_of_loss(runs, weights))
        return total if (factor := self._correction(weights)) == 1 else factor * total

    def _shares_of_loss(self, runs: Iterator[Replayed], weights: list[float]) -> Iterator[Tensor]:
        """Each chunk's loss by its weight. Any that `_correction` needs is added to `weights`."""
        if self._counts is not None:
            return self._shares_by_labels(runs, self._counts)
        if len(self.chunks) > 1:
            return self._weighted_shares(runs, weights)
        return (
            self._share(self._model.loss.unless_empty(*run), self.chunks[0].size) for run in runs
        )

    def _batch(self, index: int) -> Batch:
        return copied(self._model.place(self.chunks[index].batch, self._stale))

    def _run(self, index: int) -> Replayed:
        return self._model.replayed(self._model.place(self.chunks[index].batch, self._stale))

    def _shares_by_labels(self, runs: Iterator[Replayed], counts: list[Count]) -> Iterator[Tensor]:
        for count in counts:
            value = next(runs)[0]
            if isinstance(count, Tensor):  # With no label, the loss is NaN and its gradient zero.
                yield self._share(value.where(count > 0, 0), count)
            elif count:
                yield self._share(value, count)

    def _share(self, value: Tensor, weight: Tensor | float) -> Tensor:
        total = self.total_count
        if isinstance(total, Tensor):
            return value * (weight / total.clamp(min=1).to(wide_dtype(value)))
        return value if weight == total else value * (weight / total)

    def _weighted_shares(self, runs: Iterator[Replayed], weights: list[float]) -> Iterator[Tensor]:
        weighing = ChunkWeights(self._model.loss)
        for chunk, (value, output, batch) in zip(self.chunks, runs, strict=True):
            if not self._model.loss.is_empty(value, output, batch):
                samples = Samples(batch, chunk.dims, chunk.size)
                weights.append(weighing.weight_of(samples, output) if chunk.dims else chunk.size)
                yield self._share(value, weights[-1])

    def _correction(self, weights: list[float]) -> float:
        return sum(chunk.size for chunk in self.chunks) / sum(weights) if weights else 1

    def _sum(self, shares: Iterator[Tensor]) -> Tensor:
        return sum(shares, torch.zeros((), device=self._model.device))


def total_size(chunks: list[Samples], ranks: Ranks) -> int:
    return sum(ranks.gather(sum(chunk.size for chunk in chunks)))


def as_penalty(share: Tensor, model: BoundModel) -> Tensor:
    """This rank's share of a sum, in the form whose gradients the wrapper will average."""
    wrapper = distributed_wrapper(model.model)
    if wrapper is not None and wrapper.static_graph:
        # Which heads a draw reaches is chance, and a static graph must always use the same.
        share = share + sum(p.flatten()[:0].sum() for p in trainable(model.module).values())
    return share * model.ranks.size


def warn_if_scattered(model: BoundModel, chunks: list[Samples], chunk_size: int) -> None:
    chunks = [chunk for chunk in chunks if chunk.dims]  # Nothing could join whole batches.
    count = sum(chunk.size for chunk in chunks)
    if len(chunks) >= 16 * -(-max(count, 1) // chunk_size):
        model.warn_once(
            "passes",
            f"{count} remembered samples take {len(chunks)} passes, since their shapes or "
            "constants differ; pass collate= to pad them into one batch",
        )
