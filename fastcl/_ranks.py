"""The processes that train one model together. Alone, every collective does nothing."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

_Value = TypeVar("_Value")


class Ranks:
    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sums in place. Every rank gets the same bits."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self._group)
        return tensor

    def count(self, own: int, device: torch.device) -> int:
        """The sum of each rank's number. It travels on `device`, as NCCL demands."""
        return own if self.size == 1 else int(self.add_up(torch.tensor(own, device=device)))

    def gather(self, value: _Value) -> list[_Value]:
        """Each rank's small, plain value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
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
