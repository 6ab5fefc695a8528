"""Follows parameters that pruning, a parametrization or an adapter has given another name."""

import itertools
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

_REMEDY = "change the model before its first task, or use a method with a memory"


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
        last = self._last
        if [*last] == [*current] and all(map(operator.is_, last.values(), current.values())):
            return {}
        names = {id(tensor): name for name, tensor in current.items()}
        # Sharding replaces every tensor, and trainers add checkpoint wrappers along with it.
        wrapped = {name.replace("_checkpoint_wrapped_module.", ""): name for name in current}
        now = {old: names.get(id(tensor)) or wrapped.get(old, old) for old, tensor in last.items()}
        moves = {old: new for old, new in now.items() if new != old}
        protected = {name for values in kept for name in values if name in last}
        known = {*last, *now.values()}
        added = [n for n, t in current.items() if isinstance(t, nn.Parameter) and n not in known]
        self._check(protected - moves.keys() - current.keys(), moves, protected, added)

        self._last = current
        for values in kept:
            moved = {new: values.pop(old) for old, new in moves.items() if old in values}
            for name in moves.values():  # What had that name before is no longer in the model.
                values.pop(name, None)
            values |= moved
        return moves

    def _check(
        self, lost: set[str], moves: Mapping[str, str], protected: set[str], added: list[str]
    ) -> None:
        """New weights must not take over the work of protected ones."""
        for old, new in itertools.product(sorted(lost), added):
            if _takes_place_of(new, old):
                raise ValueError(f"{new} has replaced {old}, and has no protection; {_REMEDY}")
        if not self._covers_outputs and (adapters := _adapters(moves, protected, added)):
            raise ValueError(
                f"{adapters[0]} adapts a protected layer, and has no importance to hold it back; "
                f"{_REMEDY}"
            )
        if lost and added:  # A new head may well take the place of an old one.
            message = f"{min(lost)} is gone, and nothing protects the new {added[0]}; {_REMEDY}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)


def _takes_place_of(new: str, old: str) -> bool:
    """Whether it is in the old one's module, under a name that has the old one's in it."""
    module, dot, name = old.rpartition(".")
    return new.startswith(module + dot) and name in new.removeprefix(module + dot)


def _adapters(moves: Mapping[str, str], protected: set[str], added: list[str]) -> list[str]:
    """New parameters in a module that has just been wrapped around a protected one."""
    wrappers = [new.split(".")[:-2] for old, new in moves.items() if old in protected]
    return [n for n in added if any(n.split(".")[: len(path)] == path for path in wrappers)]
