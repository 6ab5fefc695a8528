"""The processes that train one model together. Alone, every collective does nothing."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastcl._devices import Count, as_count

_Value = TypeVar("_Value")


class Ranks:
    """`device` is this rank's own, through which NCCL sends everything."""

    def __init__(self, group: Any, device: torch.device | None = None) -> None:
        self._group, self._device = group, device or torch.device("cpu")
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sums in place. Every rank gets the same bits."""
        if self.size > 1:
            dense = tensor.contiguous()  # A collective reads raw memory, and ignores strides.
            dist.all_reduce(dense, group=self._group)
            if dense is not tensor:
                tensor.copy_(dense)
        return tensor

    def count(self, own: Count) -> Count:
        """The sum of each rank's number."""
        if self.size == 1:
            return own
        zero = torch.zeros((), dtype=torch.int64, device=self._device)
        return as_count(self.add_up(zero + own))

    def gather(self, value: _Value) -> list[_Value]:
        """Each rank's small, plain value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            with self._as_current():
                dist.all_gather_object(values, value, group=self._group)
        return values

    def gather_on_first(self, value: _Value) -> list[_Value]:
        """For large values: the first rank gets all, and the others keep their own alone."""
        values = [value] * (1 if self.rank else self.size)
        if self.size > 1:
            first = dist.get_global_rank(self._group, 0)
            with self._as_current():
                dist.gather_object(value, None if self.rank else values, first, self._group)
        return values

    def together(self, work: Callable[[], _Value]) -> _Value:
        """Runs this rank's `work`. If it fails on one rank, all raise, and none is left waiting."""
        try:
            result = work()
        except Exception as error:
            self.gather(repr(error))
            raise
        for rank, failure in enumerate(self.gather("")):
            if failure:
                raise RuntimeError(f"rank {rank} failed: {failure}")
        return result

    def _as_current(self) -> contextlib.AbstractContextManager[Any]:
        """Objects travel through the current GPU, which is the first on every rank until set."""
        is_cuda = self._device.type == "cuda"
        return torch.cuda.device(self._device) if is_cuda else contextlib.nullcontext()
