"""PEFT's adapters, whose switching and merging change what the same weights compute."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

_REMEDY = (
    "keep one adapter for all tasks, or build a new strategy after the change and call its "
    "end_task first; the methods with a memory allow any change, as does GeneratedReplay "
    "after its sample()"
)


class Adapters:
    """Those that acted at one moment. The layers are kept, since they show any later merge."""

    def __init__(self, model: nn.Module, names: list[str] | None = None) -> None:
        self._merged = {layer: _merged_in(layer) for layer in _layers_of(model)}
        self.names = _acting_in(model) if names is None else list.copy(names)
        self._holders = [layer for layer in self._merged if self._held_in(layer)]

    def require_unchanged(self, model: nn.Module, method: str) -> None:
        """For a method whose knowledge is of the weights, and not of what they compute."""
        now = {layer: _merged_in(layer) for layer in _layers_of(model)}
        if (now, _acting_in(model)) != (self._merged, self.names):
            raise ValueError(
                f"an adapter was added, switched or merged since end_task, and {method}'s "
                f"importances do not carry over to other weights; {_REMEDY}"
            )

    def merged_since(self, model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
        """If exactly these have been merged since: their weights, and those that took them in."""
        changed = [layer for layer, then in self._merged.items() if _merged_in(layer) != then]
        if not changed:
            present = set(_layers_of(model))
            if not all(layer in present and self._held_in(layer) for layer in self._holders):
                raise self.lost("removed")
            return [], []
        for layer in {*changed, *self._holders}:
            if self._merged[layer] or _merged_in(layer) != self._held_in(layer):
                raise self.lost("merged with another, or unmerged,")
        bases = [p for layer in changed for p in layer.get_base_layer().parameters()]
        return list({p for layer in changed for p in layer.parameters()} - {*bases}), bases

    def lost(self, how: str) -> ValueError:
        return ValueError(
            f"an adapter was {how} since end_task, so the old model is gone; {_REMEDY}"
        )

    @contextlib.contextmanager
    def acting(self, model: nn.Module) -> Iterator[None]:
        """Only these act meanwhile. PEFT's own switch would also change which weights train."""
        with contextlib.ExitStack() as undo:

            def assign(module: nn.Module, name: str, value: Any) -> None:
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, value)

            for layer in _layers_of(model):
                assign(layer, "_active_adapter", self.names)
                assign(layer, "_disable_adapters", False)
            for prompted in _prompted_in(model) if self.names else ():
                assign(prompted, "active_adapter", self.names[0])
            yield

    def _held_in(self, layer: Any) -> list[str]:
        held = getattr(layer, "adapter_layer_names", ()) if hasattr(layer, "merged") else ()
        return sorted(
            {name for name in self.names for part in held if name in getattr(layer, part)}
        )


def _layers_of(model: nn.Module) -> list[Any]:
    modules = model.modules() if "peft" in sys.modules else ()
    return [module for module in modules if "_active_adapter" in vars(module)]


def _prompted_in(model: nn.Module) -> list[Any]:
    modules = model.modules() if "peft" in sys.modules else ()
    return [m for m in modules if "prompt_encoder" in m._modules and "active_adapter" in vars(m)]


def _merged_in(layer: Any) -> list[str]:
    return sorted(getattr(layer, "merged_adapters", ()))


def _acting_in(model: nn.Module) -> list[str]:
    layers = [layer for layer in _layers_of(model) if not layer.disable_adapters]
    names = {name for layer in layers for name in layer.active_adapters}
    return sorted(names | {prompted.active_adapter for prompted in _prompted_in(model)})
