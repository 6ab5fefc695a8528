"""Sees through what torch wraps around a model for compiling and for several devices."""

import sys

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

# Matched by name, since importing them is slow or needs another package.
_SHARDING_WRAPPERS = {
    "FullyShardedDataParallel": "FullyShardedDataParallel (FSDP1)",
    "DeepSpeedEngine": "DeepSpeed",
}


def layers_of(model: nn.Module) -> list[nn.Module]:
    """`model`, then whatever each wrapper holds, down to the user's own module."""
    if isinstance(model, (DistributedDataParallel, DataParallel)):
        return [model, *layers_of(model.module)]
    is_compiled = "_orig_mod" in model._modules
    return [model, *layers_of(model.get_submodule("_orig_mod"))] if is_compiled else [model]


def unwrapped(model: nn.Module) -> nn.Module:
    return layers_of(model)[-1]


def distributed_wrapper(model: nn.Module) -> DistributedDataParallel | None:
    return next((m for m in layers_of(model) if isinstance(m, DistributedDataParallel)), None)


def plain_name(name: str) -> str:
    """The name that a module or tensor would have if no submodule were compiled."""
    if "_orig_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def parameters_by_name(module: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): value for name, value in module.named_parameters()}


def may_be_compiled() -> bool:
    return "torch._dynamo" in sys.modules


def check_supported(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    for kind in set(map(type, model.modules())):
        for base in kind.__mro__:
            if base.__name__ in _SHARDING_WRAPPERS:
                raise TypeError(
                    f"{_SHARDING_WRAPPERS[base.__name__]} is not supported; use "
                    "DistributedDataParallel or fully_shard"
                )
    if any(isinstance(part, DistributedDataParallel) for part in unwrapped(model).modules()):
        raise TypeError("DistributedDataParallel must wrap the whole model, not a part of it")
