"""The base of modules that gain parameters with each task."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_Module = TypeVar("_Module", bound=nn.Module)


class GrowingModule(nn.Module):
    """Follows `.to()` while still empty, and grows to fit a state before loading it."""

    _placement: Tensor
    checks_own_state = False  # If so, a parent leaves the names and shapes of that state to it.

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_placement", torch.empty(0), persistent=False)

    def _placed(self, module: _Module) -> _Module:
        """`module` with this one's device, dtype and mode."""
        return module.to(self._placement).train(self.training)

    def _empty_copy(self) -> "GrowingModule":
        """A module with the same settings and no tasks."""
        raise NotImplementedError

    def _grow_to(self, state: Mapping[str, Any]) -> None:
        """Adds the tasks that `state` has and this module lacks."""
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        # Torch calls this on a parent before its children, so new children are loaded too.
        self._make_room_for(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _make_room_for(self, state_dict: Any, prefix: str) -> dict[str, Any]:
        """Returns this module's own part of the state."""
        state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        # Initial values are about to be overwritten, and must not disturb a resumed run.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            self._check_fits(state)
            self._grow_to(state)
        return state

    def _check_fits(self, state: Mapping[str, Any]) -> None:
        """Tries the growth on a copy, so that a foreign state leaves this module as it was."""
        trial = self._empty_copy()
        from_the_start = {*trial.state_dict()}
        trial._grow_to(state)
        name, grown = type(self).__name__, _required(trial)
        for key, value in grown.items():
            if key not in state or state[key].shape != value.shape:
                found = list(state[key].shape) if key in state else "nothing"
                raise ValueError(
                    f"the state is from a {name} with other settings: "
                    f"{key} must have shape {list(value.shape)}, got {found}"
                )
        for key, value in _required(self).items():
            is_of_a_task = key not in from_the_start
            if grown and is_of_a_task and (key not in grown or grown[key].shape != value.shape):
                raise ValueError(
                    f"the state has fewer or other tasks than this {name} ({key} differs); "
                    f"load it into a fresh {name}"
                )


def _required(module: nn.Module) -> dict[str, Any]:
    """Its state without what marks an LMN's form, since either form can load the other."""
    modules = module.named_modules()
    checked = tuple(
        f"{name}." for name, part in modules if getattr(part, "checks_own_state", False)
    )
    return {
        name: value
        for name, value in module.state_dict().items()
        if not name.endswith(".scales") and not name.startswith(checked)
    }


def freeze(module: nn.Module) -> None:
    for parameter in module.parameters():
        parameter.requires_grad_(False)
        parameter.grad = None  # Optimizers go on decaying a parameter that has any gradient.
