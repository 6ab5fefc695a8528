"""A frozen version of a model, kept as tensors: not every model can be copied, or saved."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._model.adapters import Adapters
from fastcl._model.names import Names
from fastcl._model.packed import weights_among_buffers
from fastcl._model.parameters import ByName, Watched, cloned, following
from fastcl._model.passes import extra_pass
from fastcl._model.sharding import is_shard
from fastcl._model.wrappers import plain_name
from fastcl._ranks import Ranks


class Snapshot:
    """Trainable parameters and saved buffers by name, which can stand in for the model's own.

    A frozen parameter is the model's own. It is copied when it is first seen to be trainable, which
    is before any step has moved it, and kept if the model replaces it.
    """

    def __init__(self, tensors: ByName, model: nn.Module) -> None:
        self.tensors, self._names = tensors, Names(covers_outputs=True)
        self._shared: dict[str, Watched] = {}
        self._follow(model)

    @staticmethod
    def of(model: nn.Module) -> "Snapshot":
        named = {plain_name(path): tensor for path, tensor in _tensors_of(model).items()}
        snapshot = Snapshot(cloned({k: v for k, v in named.items() if _can_change(v)}), model)
        snapshot._shared = {k: Watched(v) for k, v in named.items() if not _can_change(v)}
        return snapshot

    def state(self, model: nn.Module) -> ByName:
        self._follow(model)
        return cloned(self.tensors)

    def follow_merge(self, adapters: Adapters, model: nn.Module) -> Adapters:
        """`adapters` acted in the snapshot. Returns those that still must, after any merge."""
        weights, bases = map(self._names.of, adapters.merged_since(model))
        if not weights:
            return adapters
        copied = [
            (self.tensors[name], now) for name, now in weights.items() if name in self.tensors
        ]
        is_alike = all(torch.equal(kept.to(now), now) for kept, now in copied)
        if not is_alike or bases.keys() & self.tensors.keys():
            raise adapters.lost("trained and merged")
        for name in weights:
            self.tensors.pop(name, None)
            self._shared.pop(name, None)
        return Adapters(model, [])

    @torch.no_grad()
    def run(self, model: nn.Module, call: Callable[[], Any], shards: Ranks) -> Any:
        """Runs `call` as an extra pass, while `model` holds the frozen tensors on all `shards`.

        A tensor that is new since the snapshot is frozen when first seen. One that grew is padded:
        a parameter with zeros, which leaves the old outputs as they were.
        """
        frozen = {}
        for path, current in self._follow(model).items():
            name = plain_name(path)
            if name not in self.tensors and not _can_change(current):
                self._shared[name] = self._shared.get(name) or Watched(current)
                continue
            kept = self.tensors[name] if name in self.tensors else current.detach().clone()
            is_buffer = not isinstance(current, nn.Parameter)
            self.tensors[name] = following(name, kept, current, from_current=is_buffer, exact=True)
            frozen[f"model.{path}"] = self.tensors[name]
        shards.meet()
        return torch.func.functional_call(_Caller(model, call, shards), frozen)

    def _follow(self, model: nn.Module) -> ByName:
        tensors = _tensors_of(model)
        named = {plain_name(path): tensor for path, tensor in tensors.items()}
        for old, new in self._names.follow(named, [self.tensors, self._shared]).items():
            is_kept = new in self.tensors or new in self._shared
            if new == f"{old}_orig" and is_kept and f"{old}_mask" in named:
                # It has been pruned, and the frozen model has not.
                self.tensors[f"{old}_mask"] = torch.ones_like(named[f"{old}_mask"])
        for name, shared in list(self._shared.items()):
            if name in named and is_shard(named[name]) and not is_shard(shared.weight):
                shared = self._shared[name] = Watched(named[name])  # It is still the model's own.
            if shared.has_changed():
                message = (
                    f"{name} was frozen, so the strategy kept no copy, and its change now counts "
                    "as part of the old model; to have it copied, unfreeze it for end_task"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            if named.get(name) is not shared.weight or shared.weight.requires_grad:
                self.tensors[name] = self._shared.pop(name).weight.detach().clone()
        return tensors


class _Caller(nn.Module):
    """Lets `functional_call` cover a user's function that takes the model, not just `forward`."""

    def __init__(self, model: nn.Module, call: Callable[[], Any], shards: Ranks) -> None:
        super().__init__()
        self.model, self.call, self.shards = model, call, shards

    def forward(self) -> Any:
        with extra_pass(self.model):
            result = self.call()
        self.shards.meet()
        return result


def _can_change(tensor: Tensor) -> bool:
    return tensor.requires_grad or not isinstance(tensor, nn.Parameter)


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters and saved buffers. Packed weights are left out, since no step moves them."""
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    modules = dict(model.named_modules())
    for name, buffer in model.named_buffers():
        path, _, last = name.rpartition(".")
        left_out = modules[path]._non_persistent_buffers_set | weights_among_buffers(modules[path])
        if last not in left_out:
            tensors[name] = buffer
    return tensors
