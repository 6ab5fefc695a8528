"""Saves and restores all that a strategy holds, and checks whose state it is given."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from fastcl._batches import Batch
from fastcl._checks import checked_integer
from fastcl.strategies._extra_state import copied, unsaved_attributes
from fastcl.strategies._parameters import fits_within
from fastcl.strategies.reservoir import Reservoir

if TYPE_CHECKING:
    from fastcl.strategies.base import Strategy

STATE_FORMAT = 2  # Format 1 lacks some entries, and is read as it is.

_OWN_ATTRIBUTES = "_forward", "_loss", "_names", "_coverage"


def remember_or_roll_back(
    strategy: "Strategy", loader: Iterable[Batch], generator: torch.Generator
) -> None:
    if not overrides(strategy, "remember_task"):
        strategy._consolidate(loader, generator)
        return
    if isinstance(loader, Iterator) and overrides(strategy, "_consolidate"):
        loader = list(loader)  # Both hooks read it.
    before = whole_state(strategy)
    try:
        strategy._consolidate(loader, generator)
        strategy._ranks.together(lambda: strategy.remember_task(loader))
    except BaseException:
        load_whole_state(strategy, before)
        raise


def whole_state(strategy: "Strategy") -> dict[str, Any]:
    shapes = {name: list(value.shape) for name, value in strategy._parameters().items()}
    state = {
        "format": STATE_FORMAT,
        "strategy": type(strategy).__name__,
        "rank": [strategy._ranks.rank, strategy._ranks.size],
        "tasks_done": strategy.tasks_done,
        "generator": strategy._generator.get_state(),
        "shapes": shapes,
        **strategy._state(),
    }
    if not _is_built_in(type(strategy)):
        state["extends"] = built_in_name(strategy)
    if reservoirs := reservoirs_of(strategy):
        state["reservoirs"] = {name: own.state_dict() for name, own in reservoirs.items()}
    if overrides(strategy, "get_extra_state"):
        state["extra"] = copied(strategy.get_extra_state())
    return state


def load_whole_state(strategy: "Strategy", state: Mapping[str, Any]) -> None:
    try:
        with contextlib.ExitStack() as undo:
            _check_rank(strategy, *state["rank"])
            _check_shapes(strategy, state["shapes"])
            generator = torch.Generator().set_state(state["generator"].cpu())
            tasks_done = checked_integer("tasks_done", state["tasks_done"])
            for name, reservoir in reservoirs_of(strategy).items():
                undo.callback(reservoir.load_state_dict, reservoir.state_dict())
                reservoir.load_state_dict(state["reservoirs"][name])
            if overrides(strategy, "get_extra_state"):
                undo.callback(strategy.set_extra_state, copied(strategy.get_extra_state()))
                strategy.set_extra_state(copied(state["extra"]))
            strategy._load_state(state)
            undo.pop_all()
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"state is damaged: {error!r}") from error
    strategy._generator.set_state(generator.get_state())
    strategy.tasks_done = tasks_done


def reservoirs_of(strategy: "Strategy") -> dict[str, Reservoir]:
    return {name: value for name, value in vars(strategy).items() if isinstance(value, Reservoir)}


def unsaved_in(strategy: "Strategy") -> list[str]:
    """Attributes that hold tensors, if the user's subclass makes no attempt to save any."""
    own_classes = [cls for cls in type(strategy).__mro__[:-1] if not _is_built_in(cls)]
    hooks = {"get_extra_state", "state_dict", "_state"}
    if not own_classes or any(hooks & vars(cls).keys() for cls in own_classes):
        return []
    # A built-in method that the class extends saves the private attributes.
    skipped = ("_",) if overrides(strategy, "_state") else ()
    attributes = {
        name: value
        for name, value in vars(strategy).items()
        if not (name.startswith(skipped) or name in {*_OWN_ATTRIBUTES, *reservoirs_of(strategy)})
    }
    return unsaved_attributes(attributes, strategy.model, strategy)


def overrides(strategy: "Strategy", hook: str) -> bool:
    return sum(hook in vars(cls) for cls in type(strategy).__mro__) > 1


def built_in_name(strategy: "Strategy") -> str:
    return next(cls.__name__ for cls in type(strategy).__mro__ if _is_built_in(cls))


def check_state(strategy: "Strategy", state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or not {"format", "strategy"} <= state.keys():
        raise ValueError("state must come from a strategy's state_dict()")
    if state["format"] not in range(1, STATE_FORMAT + 1):
        raise ValueError(
            f"state has format {state['format']}, and this fastcl reads up to {STATE_FORMAT}; "
            "upgrade fastcl"
        )
    # A subclass and the built-in method that it extends can take each other's state: 0.1.0
    # stored the former under the latter's name.
    source, name = state["strategy"], type(strategy).__name__
    are_both_outside = "extends" in state and not _is_built_in(type(strategy))
    if state.get("extends", source) != built_in_name(strategy) or (
        are_both_outside and source != name
    ):
        raise ValueError(f"state is from {source}, not from {name}")
    if ("extra" in state) != overrides(strategy, "get_extra_state"):
        raise ValueError(f"state is from {source}, whose extra state is not that of {name}")


def _check_rank(strategy: "Strategy", rank: int, size: int) -> None:
    if (rank, size) != (strategy._ranks.rank, strategy._ranks.size):
        raise ValueError(
            f"state is from rank {rank} of {size}, and this is rank {strategy._ranks.rank} of "
            f"{strategy._ranks.size}; save and load one state per rank, with the model wrapped"
        )


def _check_shapes(strategy: "Strategy", shapes: Mapping[str, list[int]]) -> None:
    parameters = strategy._parameters()
    for name, shape in shapes.items():
        if name not in parameters or not fits_within(shape, parameters[name].shape):
            here = list(parameters[name].shape) if name in parameters else "missing"
            raise ValueError(
                f"state is from another model: {name} was {shape} and is {here} here; "
                "build the model as it was saved, then load"
            )


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("fastcl.")
