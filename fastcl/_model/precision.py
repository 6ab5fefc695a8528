"""The autocast that a model trains under, so that its extra passes can run under the same."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._model.batches import map_leaves
from fastcl._model.parameters import device_of
from fastcl._precision import autocast_in_force

# It lifts a gradient above float16's underflow, as a scaler does, and leaves ample room above.
_LOSS_SCALE = 1024
_DTYPES = {
    "off": None,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
}


class Precision:
    """That of the latest training step. Until there is one, that of the hook's caller."""

    def __init__(self) -> None:
        self.dtype: torch.dtype | None = None  # of the autocast, if there is any
        self.has_seen_training = False

    def note(self, model: nn.Module, is_training: bool) -> None:
        if is_training or not self.has_seen_training:
            self.dtype, self.has_seen_training = _autocast_on(model), is_training

    def state(self) -> str | None:
        """The dtype's name, "off", or None before any training."""
        if not self.has_seen_training:
            return None
        return "off" if self.dtype is None else str(self.dtype).removeprefix("torch.")

    @staticmethod
    def from_state(state: str | None) -> "Precision":
        precision = Precision()
        if state is not None:
            precision.dtype, precision.has_seen_training = _DTYPES[state], True
        return precision

    def in_force(self, model: nn.Module) -> AbstractContextManager[Any]:
        if _autocast_on(model) == self.dtype:
            return contextlib.nullcontext()
        return torch.autocast(device_of(model).type, self.dtype, enabled=self.dtype is not None)

    def loss_scale(self, model: nn.Module) -> int:
        return _LOSS_SCALE if self.dtype == torch.float16 or _casts_itself(model) else 1

    def rounded(self, output: Any, model: nn.Module) -> Any:
        """In the dtype that it was computed in, which says how closely it can be compared."""
        dtype = self.dtype or (torch.bfloat16 if _casts_itself(model) else None)

        def narrowed(leaf: Any) -> Any:
            is_widened = isinstance(leaf, Tensor) and leaf.dtype == torch.float32
            return leaf.to(dtype) if is_widened else leaf

        return output if dtype is None else map_leaves(narrowed, output)


def _autocast_on(model: nn.Module) -> torch.dtype | None:
    is_any_on = torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")
    return autocast_in_force(device_of(model).type) if is_any_on else None  # The device takes time.


def _casts_itself(model: nn.Module) -> bool:
    """Accelerate wraps `forward` in an autocast of its own, and widens the output."""
    return "_original_forward" in vars(model)
