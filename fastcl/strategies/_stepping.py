"""One optimizer step, for any optimizer."""

import warnings
from collections.abc import Callable

from torch import Tensor, nn
from torch.optim import Optimizer


def step_with(optimizer: Optimizer, closure: Callable[[], Tensor]) -> None:
    """The gradients are ready. Only an optimizer that asks, such as L-BFGS, gets the closure."""
    try:
        optimizer.step()
        return
    except Exception as error:  # Each library asks with another type of error.
        if "closure" not in str(error).lower():
            raise
    optimizer.step(closure)  # type: ignore[arg-type]


class Coverage:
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
            warnings.warn(message, RuntimeWarning, stacklevel=4)
