"""Samples drawn from a memory, and the means over them that serve as penalties."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastcl._batches import Batch, Samples
from fastcl._model import device_of, extra_pass, placed, same_mode_pass, trainable
from fastcl._wrappers import distributed_wrapper

if TYPE_CHECKING:
    from fastcl.strategies.base import Strategy


class Draw:
    """What `Reservoir.draw` and `EpisodicStrategy.draw` return.

    The samples may take several passes, and lie on several ranks. Both means weigh those parts, and
    can be added to a penalty as they are. An empty draw gives zero.

    Attributes:
        size: The number of samples, over all ranks.
    """

    def __init__(
        self,
        strategy: "Strategy",
        chunks: list[Samples],
        size: int,
        stale: Collection[torch.dtype],
        notes: Sequence[Tensor] = (),
    ) -> None:
        self.size = size
        self._strategy, self._chunks, self._stale, self._notes = strategy, chunks, stale, notes

    def batches(self) -> list[Batch]:
        """This rank's samples, on the model's device."""
        return [placed(chunk, self._strategy._module, self._stale).batch for chunk in self._chunks]

    def mean_loss(self) -> Tensor:
        """The strategy's loss, in the model's own mode. No BatchNorm statistic moves."""
        with (extra_pass if self._needs_eval() else same_mode_pass)(self._strategy._module):
            return self._total(self._shares_of_loss())

    def mean(self, measure: Callable[[Batch, Tensor | None], Tensor]) -> Tensor:
        """The mean of anything, in eval mode. `measure(batch, notes)` gives it for one batch.

        `notes` has one row per sample from the reservoir's `annotate`, or is None without that.
        """
        module = self._strategy._module
        moved = [own.to(device_of(module)) for own in self._notes]
        notes: Sequence[Tensor | None] = moved if moved else [None] * len(self._chunks)
        with extra_pass(module):
            return self._total(self._shares(map(measure, self.batches(), notes)))

    def _shares_of_loss(self) -> Iterator[Tensor]:
        """Terms that add up, over all ranks, to the mean loss. Each runs when it is asked for."""
        strategy = self._strategy
        batches = (placed(chunk, strategy._module, self._stale).batch for chunk in self._chunks)
        return self._shares(
            strategy._loss_of(strategy._forward(strategy._module, batch), batch)
            for batch in batches
        )

    def _shares(self, means: Iterator[Tensor]) -> Iterator[Tensor]:
        for chunk, mean in zip(self._chunks, means, strict=True):
            yield mean if chunk.size == self.size else mean * (chunk.size / self.size)

    def _total(self, shares: Iterator[Tensor]) -> Tensor:
        zero = torch.zeros((), device=device_of(self._strategy._module))
        return as_penalty(sum(shares, zero), self._strategy)

    def _needs_eval(self) -> bool:
        """BatchNorm cannot train on one sample, and its synchronised form on uneven ranks."""
        kind = _BatchNorm if any(chunk.size == 1 for chunk in self._chunks) else nn.SyncBatchNorm
        return any(isinstance(module, kind) for module in self._strategy._module.modules())


def as_penalty(share: Tensor, strategy: "Strategy") -> Tensor:
    """This rank's share of a sum, in the form whose gradients the wrapper will average."""
    wrapper = distributed_wrapper(strategy.model)
    if wrapper is not None and wrapper.static_graph:
        # Which heads a draw reaches is chance, and a static graph must always use the same.
        share = share + sum(p.flatten()[:0].sum() for p in trainable(strategy._module).values())
    return share * strategy._ranks.size
