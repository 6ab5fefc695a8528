"""A model's parameters, and values kept for each, which must follow it as it grows or moves."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._model.sharding import is_shard
from fastcl._model.wrappers import parameters_by_name
from fastcl._precision import as_real, at_least_float32

ByName = dict[str, Tensor]


def trainable(model: nn.Module) -> dict[str, Tensor]:
    """Looked up on every use, since users freeze, grow and replace parameters between tasks."""
    return {name: value for name, value in parameters_by_name(model).items() if value.requires_grad}


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in _parameters_in(model)), torch.device("cpu"))


def dtype_of(model: nn.Module) -> torch.dtype | None:
    """The dtype of its parameters, if they share one."""
    dtypes = {parameter.dtype for parameter in _parameters_in(model)}
    return dtypes.pop() if len(dtypes) == 1 else None


def _parameters_in(module: nn.Module) -> Iterator[Tensor]:
    """With any repeats. `parameters()` builds each one's name, and takes three times as long."""
    for parameter in module._parameters.values():
        if parameter is not None:
            yield parameter
    for child in module._modules.values():
        if child is not None:
            yield from _parameters_in(child)


def fits_within(old: Sequence[int], new: Sequence[int]) -> bool:
    """Whether a parameter kept its shape or grew."""
    return len(old) == len(new) and all(a <= b for a, b in zip(old, new, strict=True))


def wide_dtype(parameter: Tensor) -> torch.dtype:
    """Importances and small changes vanish in half precision."""
    return at_least_float32(parameter.dtype)


def copy_of(parameter: Tensor) -> Tensor:
    return parameter.detach().to(wide_dtype(parameter), copy=True)


def following(
    name: str, kept: Tensor, current: Tensor, *, from_current: bool = False, exact: bool = False
) -> Tensor:
    """`kept` with the shape and device of `current`, and its dtype: widened, unless `exact`.

    Where `current` has grown, the new entries are zero, or with `from_current` its own.
    """
    dtype = current.dtype if exact else wide_dtype(current)
    if kept.shape == current.shape:
        # What a validation step made in inference mode cannot join a graph.
        return kept.to(current.device, dtype, copy=kept.is_inference())
    if is_shard(current):
        raise ValueError(f"{name} has changed its shape, which a sharded parameter's state cannot")
    if not fits_within(kept.shape, current.shape):
        raise ValueError(
            f"{name} shrank from {list(kept.shape)} to {list(current.shape)}; a parameter may only "
            "grow, with its old entries first. Give a replacement a new name."
        )
    grown = current.detach().to(dtype, copy=True)
    if not from_current:
        grown.zero_()
    grown[tuple(map(slice, kept.shape))] = kept
    return grown


class Watched:
    """A weight that is not copied, and enough to notice that it has changed."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self._version = weight, weight._version
        self._kind = weight.dtype, weight.device
        self._sum = as_real(weight.detach()).sum(dtype=torch.float32)

    def has_changed(self) -> bool:
        """Since it was last asked. Loading the same values again is no change."""
        if self.weight._version == self._version:
            return False
        now = Watched(self.weight)
        has_changed = now._kind == self._kind and not torch.equal(now._sum, self._sum)
        vars(self).update(vars(now))
        return has_changed


def cloned(values: Mapping[str, Any]) -> ByName:
    """Copies, so that a saved state and a live strategy never share a tensor."""
    return {name: value.detach().clone() for name, value in values.items()}
