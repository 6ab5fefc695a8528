"""Reads the input of one layer of the user's model."""

import difflib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._model.batches import Batch, Samples
from fastcl._model.bound import BoundModel
from fastcl._model.chunks import samples_first
from fastcl._model.wrappers import plain_name
from fastcl._precision import widened

_UNSCRIPTED = "use the model's source, or another method"


def layers_named(model: nn.Module, layer: str | None) -> Sequence[nn.Module]:
    """The module called `layer`, or with None every linear layer."""
    modules = {plain_name(name): m for name, m in model.named_modules(remove_duplicate=False)}
    if layer is None:
        if linear := [module for module in model.modules() if isinstance(module, nn.Linear)]:
            return linear
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            raise TypeError(f"TorchScript hides the inputs of its layers; {_UNSCRIPTED}")
        raise ValueError("the model has no nn.Linear; name the module to watch with layer=")
    if not isinstance(layer, str):
        raise TypeError(f"layer must be a module's name or None, got {type(layer).__name__}")
    if layer not in modules:
        nearest = difflib.get_close_matches(layer, list(modules)[1:], n=5, cutoff=0)
        raise ValueError(f"layer {layer!r} is not in model.named_modules(); the nearest: {nearest}")
    return [modules[layer]]


def embed(model: BoundModel, layer: str | None, samples: Samples) -> Tensor:
    """The input of the last call of `layer`, [B, ...]."""
    compute = partial(_input_of, model, layer)
    value = samples_first(compute, samples, compute(samples.batch))
    if value.ndim < 2 or len(value) != samples.size or not value.is_floating_point():
        raise ValueError(
            f"{_described(layer)} must receive floats [B, ...] with B = {samples.size}, got "
            f"{value.dtype} {list(value.shape)}; name another with layer="
        )
    return widened(value)


def _described(layer: str | None) -> str:
    return "the last nn.Linear" if layer is None else f"layer {layer!r}"


def _input_of(model: BoundModel, layer: str | None, batch: Batch) -> Tensor:
    latest: list[Tensor] = []

    def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        latest[:] = [tensor.clone() for tensor in tensors[:1]]  # The layer may work in place.

    layers = layers_named(model.module, layer)
    if any(isinstance(module, torch.jit.ScriptModule) for module in layers):
        raise TypeError(f"{_described(layer)} is TorchScript, which hides its input; {_UNSCRIPTED}")
    hooks = [module.register_forward_pre_hook(record, with_kwargs=True) for module in layers]
    try:
        model.run(batch)
    finally:
        for hook in hooks:
            hook.remove()

    if not latest:
        raise ValueError(
            f"{_described(layer)} was not called with a tensor; name another with layer="
        )
    return latest[0]
