"""One random draw per optimizer step, so that accumulating micro-batches changes no result."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from fastcl._model import outside_inference_mode

if TYPE_CHECKING:
    from fastcl.strategies.base import Strategy

_Value = TypeVar("_Value")


class OncePerStep(Generic[_Value]):
    def __init__(self) -> None:
        self.value: _Value | None = None
        self._version = 0

    def get(self, strategy: "Strategy", make: Callable[[], _Value]) -> _Value:
        if strategy._is_repeating and self.value is not None:
            return self.value
        # A loop that leaves out after_step() must not be stuck with one draw, so cleared gradients
        # and changed weights also start a new step.
        parameters = list(strategy._module.parameters())
        version = sum(parameter._version for parameter in parameters)
        is_accumulating = any(parameter.grad is not None for parameter in parameters)
        if self.value is None or version != self._version or not is_accumulating:
            with outside_inference_mode():
                self.value, self._version = make(), version
        return self.value

    def clear(self) -> None:
        self.value = None
