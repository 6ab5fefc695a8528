"""One optimizer step: how to take it, and what lasts for it."""

import inspect
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from fastcl._model.bound import BoundModel
from fastcl._model.passes import outside_inference_mode

_Value = TypeVar("_Value")


def searches(optimizer: Optimizer) -> bool:
    """Whether it cannot step without a closure, by which it evaluates the loss, as L-BFGS does."""
    inner: Any = getattr(optimizer, "optimizer", optimizer)  # Accelerate and Lightning wrap it.
    return _requires_closure(type(inner).step)


@cache
def _requires_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def step_with(optimizer: Optimizer, closure: Callable[[], Tensor]) -> None:
    """Only an optimizer that asks gets the closure. The others find their gradients ready."""
    try:
        optimizer.step()
        return
    except Exception as error:  # Each library asks with another type of error.
        if "closure" not in str(error).lower():
            raise
    optimizer.step(closure)  # type: ignore[arg-type]


def follows_gradient(optimizer: Optimizer, parameters: list[nn.Parameter]) -> bool:
    """Whether it is plain SGD, at one rate for all the parameters that learn."""
    groups = optimizer.param_groups
    if type(optimizer) is not SGD or any(g["momentum"] or g["weight_decay"] for g in groups):
        return False
    if any(group["lr"] != groups[0]["lr"] for group in groups[1:]):
        return False
    held = {id(parameter) for group in groups for parameter in group["params"]}
    return all(id(parameter) in held for parameter in parameters if parameter.requires_grad)


def accelerated_backward(loss: Tensor, optimizer: Any) -> bool:
    """For an optimizer that Accelerate prepared. Says whether the gradients are now complete."""
    state, scaler = optimizer.gradient_state, optimizer.scaler
    share = loss / state.num_steps
    (share if scaler is None else scaler.scale(share)).backward()
    if state.sync_gradients and scaler is not None:
        scaler.unscale_(optimizer.optimizer)
    return state.sync_gradients


class OptimizerCheck:
    """Notices an optimizer that was built before the parameters that now get gradients.

    Leaving out some of those that the model started with is a choice, and draws no warning.
    """

    def __init__(self, model: nn.Module) -> None:
        self._settled = {parameter for parameter in model.parameters() if parameter.requires_grad}
        self._optimizer_id = 0

    def check(self, model: nn.Module, parameters: list[nn.Parameter], optimizer: Optimizer) -> None:
        new = [p for p in parameters if p not in self._settled and p.grad is not None]
        if not new and id(optimizer) == self._optimizer_id:
            return
        held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        learning = {parameter for parameter in parameters if parameter.grad is not None}
        missed = (set(new) if learning & held else learning) - held
        self._settled = (self._settled & set(parameters)) | learning
        self._optimizer_id = id(optimizer)
        if missed:
            name = next(name for name, value in model.named_parameters() if value in missed)
            message = (
                f"{name} gets a gradient, but the optimizer does not hold it, so it cannot learn; "
                "build the optimizer after changing the model, or call add_param_group"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=5)


class OncePerStep(Generic[_Value]):
    """One random draw per optimizer step, so that accumulating micro-batches changes no result."""

    def __init__(self) -> None:
        self.value: _Value | None = None
        self._version = 0

    def get(self, model: BoundModel, make: Callable[[], _Value]) -> _Value:
        if model.is_repeating and self.value is not None:
            return self.value
        # A loop that leaves out after_step() must not be stuck with one draw. So before_step(),
        # cleared gradients and changed weights also start a new step; a fused step shows no change.
        parameters = list(model.module.parameters())
        version = model.steps_begun + sum(parameter._version for parameter in parameters)
        is_accumulating = any(parameter.grad is not None for parameter in parameters)
        if self.value is None or version != self._version or not is_accumulating:
            with outside_inference_mode():
                self.value, self._version = make(), version
        return self.value

    def clear(self) -> None:
        self.value = None
