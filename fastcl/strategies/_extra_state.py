"""The state of a method that was written outside fastcl: copying it, and noticing its absence."""

import types
import warnings
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from fastcl._model.batches import storable
from fastcl.strategies._memory.reservoir import Reservoir


def copied(state: Any) -> Any:
    return storable(state, "get_extra_state must give", copy=True)


def unsaved_attributes(attributes: Mapping[str, Any], model: nn.Module, owner: Any) -> list[str]:
    """The names of those that hold data other than the model's own."""
    known = {id(part) for part in (owner, *model.modules(), *model.parameters(), *model.buffers())}
    return [name for name, value in attributes.items() if _holds_data(value, set(known))]


def warn_of_unsaved(method: str, names: list[str]) -> None:
    message = (
        f"the state of {method} leaves out {', '.join(names)}, so a resumed run would start that "
        "afresh; define get_extra_state and set_extra_state, or keep samples in a Reservoir"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _holds_data(value: Any, seen: set[int]) -> bool:
    if id(value) in seen or isinstance(value, (type, types.ModuleType)):
        return False
    seen.add(id(value))
    if isinstance(value, (Tensor, np.ndarray, Reservoir)):
        return True
    if isinstance(value, (tuple, list, set, deque)):
        return any(_holds_data(part, seen) for part in value)
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return any(_holds_data(part, seen) for part in fields.values())
