"""Follows parameters that pruning, a parametrization or an adapter has given another name."""

import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn


class Names:
    """Those steps keep the tensor itself, so it is known by its identity.

    Args:
        covers_outputs: Whether the method holds the model's outputs, and so any adapter's effect.
    """

    def __init__(self, covers_outputs: bool = False) -> None:
        self._covers_outputs = covers_outputs
        self._last: dict[str, Tensor] = {}

    def of(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """Those of them that were last seen, by the names that they had then."""
        wanted = set(map(id, tensors))
        return {name: tensor for name, tensor in self._last.items() if id(tensor) in wanted}

    def follow(self, current: dict[str, Tensor], kept: Sequence[dict[str, Any]]) -> dict[str, str]:
        """Renames the entries of each of `kept` in place, and returns the new name of each old."""
        last, self._last = self._last, current
        if [*last] == [*current] and all(map(operator.is_, last.values(), current.values())):
            return {}
        names = {id(tensor): name for name, tensor in current.items()}
        # Sharding replaces every tensor, and trainers add checkpoint wrappers along with it.
        wrapped = {name.replace("_checkpoint_wrapped_module.", ""): name for name in current}
        now = {old: names.get(id(tensor)) or wrapped.get(old, old) for old, tensor in last.items()}
        moves = {old: new for old, new in now.items() if new != old}
        protected = {name for values in kept for name in values if name in last}
        for values in kept:
            moved = {new: values.pop(old) for old, new in moves.items() if old in values}
            for name in moves.values():  # What had that name before is no longer in the model.
                values.pop(name, None)
            values |= moved

        known = {*last, *now.values()}
        added = [n for n, t in current.items() if isinstance(t, nn.Parameter) and n not in known]
        if added and (lost := protected - moves.keys() - current.keys()):
            _warn(f"{min(lost)} is gone, and nothing protects the new {added[0]}")
        elif not self._covers_outputs and (adapters := _adapters(moves, protected, added)):
            _warn(f"{adapters[0]} adapts a protected layer, and has no importance to hold it back")
        return moves


def _adapters(moves: Mapping[str, str], protected: set[str], added: list[str]) -> list[str]:
    """New parameters in a module that has just been wrapped around a protected one."""
    wrappers = [new.split(".")[:-2] for old, new in moves.items() if old in protected]
    return [n for n in added if any(n.split(".")[: len(path)] == path for path in wrappers)]


def _warn(cause: str) -> None:
    message = f"{cause}; change the model before its first task, or use a method with a memory"
    warnings.warn(message, RuntimeWarning, stacklevel=4)
