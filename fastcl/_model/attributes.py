"""What a model's `forward` may change on its modules, and how to keep that from lasting."""

from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from fastcl._model.packed import weights_among_buffers

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CONTAINERS = list, dict, set
_MAY_CHANGE = Tensor, tuple, *_CONTAINERS


class Attributes:
    """The attributes and buffers that some modules have at one moment. It copies no tensor."""

    def __init__(self, modules: list[nn.Module]) -> None:
        # A lazy module becomes another in its first call, and there is no way back.
        self._modules = [module for module in modules if not isinstance(module, LazyModuleMixin)]
        self._attributes = [vars(module).copy() for module in self._modules]
        self._buffers = [
            (module, dict(module._buffers.items())) for module in self._modules if module._buffers
        ]

    def restore(self) -> None:
        for module, attributes in zip(self._modules, self._attributes, strict=True):
            current = vars(module)
            current.update(attributes)
            for name in (
                current.keys() - attributes.keys() if len(current) > len(attributes) else ()
            ):
                del current[name]
        for module, buffers in self._buffers:
            for name, buffer in buffers.items():
                module._buffers[name] = buffer

    def lend_copies(self) -> None:
        """Gives the modules a copy of whatever they could change in place, but for weights.

        Restoring such values in place instead would break a backward pass that has yet to run.
        """
        for module, name, value in self._changeable:
            vars(module)[name] = _copied(value)
        for module, buffers in self._buffers:
            for name in buffers.keys() - weights_among_buffers(module):
                module._buffers[name] = _copied(buffers[name])

    @cached_property
    def _changeable(self) -> list[tuple[nn.Module, str, Any]]:
        # Pruning and weight normalisation keep the `weight` that they compute among these.
        return [
            (module, name, attributes[name])
            for module, attributes in zip(self._modules, self._attributes, strict=True)
            if len(attributes) > len(_OF_EVERY_MODULE)
            for name in attributes.keys() - _OF_EVERY_MODULE
            if isinstance(attributes[name], _MAY_CHANGE) and name != "weight"
        ]


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if value.requires_grad or isinstance(value, nn.Parameter) else value.clone()
    if type(value) is tuple and value and isinstance(value[0], Tensor):
        return tuple(map(_copied, value))
    return value.copy() if type(value) in _CONTAINERS else value
