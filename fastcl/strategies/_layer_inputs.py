"""Reads the input of one layer of the user's model, and compares directions."""

import difflib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._batches import Batch, Forward, Samples
from fastcl._precision import widened
from fastcl._wrappers import plain_name
from fastcl.strategies._cutting import samples_first

# Below this share of its stored length, an embedding counts as having collapsed to zero.
_COLLAPSED = 1e-3


def layers_named(model: nn.Module, layer: str | None) -> Sequence[nn.Module]:
    """The module called `layer`, or with None every linear layer."""
    modules = {plain_name(name): m for name, m in model.named_modules(remove_duplicate=False)}
    if layer is None:
        if linear := [module for module in model.modules() if isinstance(module, nn.Linear)]:
            return linear
        raise ValueError("the model has no nn.Linear; name the module to watch with layer=")
    if not isinstance(layer, str):
        raise TypeError(f"layer must be a module's name or None, got {type(layer).__name__}")
    if layer not in modules:
        nearest = difflib.get_close_matches(layer, list(modules)[1:], n=5, cutoff=0)
        raise ValueError(f"layer {layer!r} is not in model.named_modules(); the nearest: {nearest}")
    return [modules[layer]]


def embed(model: nn.Module, layer: str | None, forward: Forward, samples: Samples) -> Tensor:
    """The input of the last call of `layer`, [B, ...]."""
    compute = partial(_input_of, model, layer, forward)
    value = samples_first(compute, samples, compute(samples.batch))
    if value.ndim < 2 or len(value) != samples.size or not value.is_floating_point():
        raise ValueError(
            f"{_described(layer)} must receive floats [B, ...] with B = {samples.size}, got "
            f"{value.dtype} {list(value.shape)}; name another with layer="
        )
    return widened(value)


def _described(layer: str | None) -> str:
    return "the last nn.Linear" if layer is None else f"layer {layer!r}"


def _input_of(model: nn.Module, layer: str | None, forward: Forward, batch: Batch) -> Tensor:
    latest: list[Tensor] = []

    def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        latest[:] = [tensor.clone() for tensor in tensors[:1]]  # The layer may work in place.

    layers = layers_named(model, layer)
    hooks = [module.register_forward_pre_hook(record, with_kwargs=True) for module in layers]
    try:
        forward(model, batch)
    finally:
        for hook in hooks:
            hook.remove()

    if not latest:
        raise ValueError(
            f"{_described(layer)} was not called with a tensor; name another with layer="
        )
    return latest[0]


def cosine_distances(current: Tensor, stored: Tensor) -> Tensor:
    """1 - cosine for each sample, [B]. A stored zero has no direction to keep, and gives 0.

    What is stored as NaN does not count.
    """
    if stored.ndim > 2:
        counts = ~stored.isnan()
        current, stored = current.where(counts, 0).flatten(1), stored.where(counts, 0).flatten(1)
    length, stored_length = current.norm(dim=1), stored.norm(dim=1)
    has_direction = stored_length > 0
    stored_length = torch.where(has_direction, stored_length, 1)
    # The true gradient grows as 1 / length. This one stays modest, and leads back.
    length = torch.where(length > _COLLAPSED * stored_length, length, stored_length)
    cosines = (current * stored).sum(1) / (length * stored_length)
    return torch.where(has_direction, 1 - cosines, 0)
