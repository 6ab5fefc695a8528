"""What every probe needs: to survive the user's code, and to compare its results."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastcl._model.batches import Batch

# Gives the output on a loaded batch, and a function for the loss, which may lack its labels.
Run = Callable[[Batch], tuple[Any, Callable[[], Tensor]]]
_Result = TypeVar("_Result")


class Trials:
    """Runs code that may raise anything. The first exception is the `cause` of any refusal."""

    def __init__(self) -> None:
        self.cause: Exception | None = None

    def attempt(self, run: Callable[..., _Result], *arguments: Any) -> _Result | None:
        try:
            return run(*arguments)
        except Exception as error:
            self.cause = self.cause or error
            return None


def are_close(first: Tensor, second: Tensor) -> bool:
    if not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    tolerance = torch.finfo(first.dtype).eps ** 0.5
    sizes = first.abs().float()
    typical = float(sizes.where(sizes < 1e4, 0).mean())  # Masked logits must not set the scale.
    return torch.allclose(first, second, tolerance, tolerance * typical, equal_nan=True)
