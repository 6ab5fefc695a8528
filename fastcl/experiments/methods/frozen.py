"""Keeps what frozen experts made of each test batch, so that scoring does not run them again."""

import dataclasses
from collections.abc import Hashable

from torch import Tensor

from fastcl.nn import ProgressiveRNN

_MOST_BYTES = 2**29


@dataclasses.dataclass
class _Pass:
    outputs: list[Tensor] = dataclasses.field(default_factory=list)
    lateral: list[Tensor] = dataclasses.field(default_factory=list)  # what the next expert reads


class FrozenOutputs:
    """For use between tasks, when no expert of the stack will change again."""

    def __init__(self, stack: ProgressiveRNN) -> None:
        self._stack, self._bytes = stack, 0
        self._passes: dict[Hashable, _Pass] = {}

    def every_output(self, key: Hashable, x: Tensor, lengths: Tensor) -> list[Tensor]:
        """Those of each expert on the batch that `key` names, with NaN where one has diverged."""
        stack, known = self._stack, self._passes.get(key, _Pass())
        for index in range(len(known.outputs), stack.task_count):
            known.lateral, last = stack._run_cell(index, x, known.lateral, lengths)
            known.outputs.append(stack._sound(stack.heads[index](last), x, lengths))
        size = sum(states.nbytes for states in known.lateral)
        if key not in self._passes and self._bytes + size <= _MOST_BYTES:
            self._passes[key], self._bytes = known, self._bytes + size
        return known.outputs
