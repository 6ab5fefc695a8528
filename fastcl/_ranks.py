"""The processes that train one model together. Alone, every collective does nothing."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastcl._devices import Count, as_count

_Value = TypeVar("_Value")
_FAILED, _WAITING = -1, 2**62  # below and above every request


def process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class Ranks:
    """`device` is this rank's own, through which NCCL sends everything."""

    def __init__(self, group: Any, device: torch.device | None = None) -> None:
        self.group, self._device = group, device or torch.device("cpu")
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)

    def meet(self) -> None:
        """Comes before every collective. Ranks that all run the same passes need nothing here."""

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sums in place. Every rank gets the same bits."""
        return tensor if self.size == 1 else self._reduce(tensor, dist.ReduceOp.SUM)

    def largest(self, tensor: Tensor) -> Tensor:
        """In place."""
        return tensor if self.size == 1 else self._reduce(tensor, dist.ReduceOp.MAX)

    def total(self, part: Tensor) -> Tensor:
        """The sum of each rank's `part`, with the gradient of this one's."""
        if self.size == 1:
            return part
        return self.add_up(part.detach().clone()) + (part - part.detach()).nan_to_num()

    def any(self, flags: Tensor) -> Tensor:
        """For each flag, whether some rank has set it."""
        return flags if self.size == 1 else self.add_up(flags.int()) > 0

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
            self.meet()
            with self.on_own_device():
                dist.all_gather_object(values, value, group=self.group)
        return values

    def from_first(self, value: _Value) -> _Value:
        """The first rank's plain value."""
        values = [value]
        if self.size > 1:
            self.meet()
            with self.on_own_device():
                dist.broadcast_object_list(values, dist.get_global_rank(self.group, 0), self.group)
        return values[0]

    def gather_on_first(self, value: _Value) -> list[_Value]:
        """For large values: the first rank gets all, and the others keep their own alone."""
        values = [value] * (1 if self.rank else self.size)
        if self.size > 1:
            self.meet()
            first = dist.get_global_rank(self.group, 0)
            with self.on_own_device():
                dist.gather_object(value, None if self.rank else values, first, self.group)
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

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        self.meet()
        dense = tensor.contiguous()  # A collective reads raw memory, and ignores strides.
        dist.all_reduce(dense, operation, self.group)
        return tensor if dense is tensor else tensor.copy_(dense)

    def on_own_device(self) -> contextlib.AbstractContextManager[Any]:
        """Objects travel through the current GPU, which is the first on every rank until set."""
        is_cuda = self._device.type == "cuda"
        return torch.cuda.device(self._device) if is_cuda else contextlib.nullcontext()


ALONE = Ranks(None)


class Exchange(Ranks):
    """Ranks that run different code, and need each other for it.

    A request is a number that stands for a collective. In each round the lowest is taken, and the
    ranks that did not ask for it `serve` it. So ranks that run the same code share every round,
    and one that has less to do serves the others until they `meet`.
    """

    def __init__(
        self,
        group: Any,
        device: torch.device,
        serve: Callable[[int], None],
        on_meeting: Callable[[], None],
    ) -> None:
        super().__init__(group, device)
        self._serve, self._on_meeting, self._failure = serve, on_meeting, ""

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Ends with a meeting. If one rank fails in it, the others raise in their next round."""
        try:
            yield
        except Exception as error:
            if not self._failure:
                self._round(_FAILED, repr(error))
            raise
        self.meet()

    def ask(self, request: int) -> None:
        """Returns when every rank is about to run this collective."""
        while not self._failure and (taken := self._round(request)) != request:
            if not self._failure:
                self._serve(taken)
        if self._failure:  # It lasts, since a probe may swallow the error.
            raise RuntimeError(self._failure)

    def meet(self) -> None:
        self.ask(_WAITING)
        self._on_meeting()

    def together(self, work: Callable[[], _Value]) -> _Value:
        result = work()
        self.meet()
        return result

    def _round(self, request: int, error: str = "") -> int:
        lowest = torch.tensor(request, device=self._device)
        dist.all_reduce(lowest, dist.ReduceOp.MIN, self.group)
        if (taken := int(lowest)) == _FAILED:
            errors = enumerate(Ranks(self.group, self._device).gather(error))
            self._failure = next(f"rank {rank} failed: {text}" for rank, text in errors if text)
        return taken
