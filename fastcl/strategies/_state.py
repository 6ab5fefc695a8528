"""Saves and restores all that a strategy holds, and checks whose state it is given."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastcl._checks import checked_integer
from fastcl._model.adapters import Adapters
from fastcl._model.bound import BoundModel
from fastcl._model.names import Names
from fastcl._model.parameters import ByName, fits_within
from fastcl._model.passes import outside_inference_mode
from fastcl._model.precision import Precision
from fastcl._model.sharding import Sharding, sharding_of, whole_shape
from fastcl._model.wrappers import parameters_by_name
from fastcl._ranks import Ranks
from fastcl._stored.strategies import upgraded
from fastcl.strategies import _checkpoint
from fastcl.strategies._extra_state import copied, unsaved_attributes, warn_of_unsaved
from fastcl.strategies._memory.reservoir import Reservoir

STATE_FORMAT = 4  # Earlier formats lack some entries, and are read as they are.


class Resumable:
    """The part of `Strategy` that is saved."""

    def __init__(self, bound_model: BoundModel, seed: int) -> None:
        self.bound_model = bound_model
        self.tasks_done = 0
        self._generator = torch.Generator().manual_seed(seed % 2**64)
        self._names = Names()
        self._adapters: Adapters | None = None  # those that acted when the last task ended
        self._holds_shards = sharding_of(bound_model.module) is not None

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(upgraded(attributes))

    @property
    def generator(self) -> torch.Generator:
        """A CPU generator that is saved with the state, so that a resumed run repeats its draws.

        Ranks share it after an `end_task`.
        """
        return self._generator

    def named_parameters(self) -> dict[str, Tensor]:
        """Gives a dict of the model's parameters, under names that no wrapper changes."""
        parameters = parameters_by_name(self.bound_model.module)
        self._names.follow(parameters, self._kept_by_name())
        return parameters

    def state_dict(self) -> dict[str, Any]:
        """Gives this rank's state, as tensors and plain values.

        It holds neither the model nor the strategy's arguments, and it may hold your samples.
        """
        if not self.bound_model.sharding and sharding_of(self.bound_model.module):
            raise TypeError("on a sharded model, use save_checkpoint and load_checkpoint")
        state = self._whole_state()
        if unsaved := self._unsaved():
            warn_of_unsaved(type(self).__name__, unsaved)
            state["unsaved"] = unsaved
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from a saved state. If it fails, nothing has changed.

        Args:
            state: What `state_dict` gave, for a strategy of the same class and arguments.
        """
        _check_source(type(self), state)
        if state.get("unsaved") and not overrides(type(self), "load_state_dict"):
            warn_of_unsaved(type(self).__name__, state["unsaved"])
        with outside_inference_mode(), self._collective() as sharding:
            if sharding:  # The state is of the whole model.
                if state["rank"][1] > 1:
                    _check_rank(sharding.ranks, *state["rank"])
                state = _checkpoint.sharded(copied(state), self.named_parameters(), sharding.ranks)
            self._load_whole_state(state)

    def save_checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Writes the state of all ranks, as a sharded model needs. It is collective.

        Args:
            folder: A folder that all ranks can reach. An earlier checkpoint there is replaced
                whole, and a folder with other files is refused.
        """
        with self._collective():
            ranks = self.bound_model.ranks
            state = ranks.together(self.state_dict)
            _checkpoint.write(Path(folder), state, self.named_parameters(), ranks)

    def load_checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Resumes on any number of ranks, sharded or not. It is collective.

        Args:
            folder: What `save_checkpoint` wrote.
        """
        with outside_inference_mode(), self._collective():
            parameters, ranks = self.named_parameters(), self.bound_model.ranks
            state = ranks.together(lambda: _checkpoint.read(Path(folder), parameters, ranks))
            self.load_state_dict(state)

    def get_extra_state(self) -> Any:
        """Override this to return what a resumed run of your method needs.

        That is tensors, numbers and strings, in any nest of lists and dicts, which are copied. An
        attribute that is a `Reservoir` is saved without it.
        """
        return None

    def set_extra_state(self, state: Any) -> None:
        """Override this to take that back, when a state is loaded.

        Args:
            state: What `get_extra_state` returned. Its tensors may be on another device.
        """
        raise ValueError(f"{type(self).__name__} must define set_extra_state to load its state")

    # The built-in methods override these three.

    def _state(self) -> dict[str, Any]:
        return {}

    def _load_state(self, state: Mapping[str, Any]) -> None:
        """It changes nothing until it can no longer fail."""

    def _kept_by_name(self) -> list[dict[str, Any]]:
        """What must be renamed along with a parameter."""
        return []

    @contextlib.contextmanager
    def _collective(self) -> Iterator[Sharding | None]:
        """As the bound model's. The state follows a model that has been sharded since."""
        with self.bound_model.collective() as sharding:
            if sharding and not self._holds_shards:
                with outside_inference_mode():
                    whole = self._whole_state(), self.named_parameters(), sharding.ranks
                    self._load_whole_state(_checkpoint.sharded(*whole))
                self._holds_shards = True
            yield sharding

    def _whole_state(self) -> dict[str, Any]:
        ranks = self.bound_model.ranks
        shapes = {name: list(whole_shape(value)) for name, value in self.named_parameters().items()}
        state = {
            "format": STATE_FORMAT,
            "strategy": type(self).__name__,
            "rank": [ranks.rank, ranks.size],
            "tasks_done": self.tasks_done,
            "generator": self._generator.get_state(),
            "shapes": shapes,
            **self._state(),
            "autocast": self.bound_model.precision.state(),
            "adapters": self._adapters and self._adapters.names,
        }
        if not is_built_in(type(self)):
            state["extends"] = _built_in_name(type(self))
        if reservoirs := self._reservoirs():
            state["reservoirs"] = {name: kept.state_dict() for name, kept in reservoirs.items()}
        if overrides(type(self), "get_extra_state"):
            state["extra"] = copied(self.get_extra_state())
        return state

    def _load_whole_state(self, state: Mapping[str, Any]) -> None:
        try:
            with contextlib.ExitStack() as undo:
                _check_rank(self.bound_model.ranks, *state["rank"])
                _check_shapes(self.named_parameters(), state["shapes"])
                generator = torch.Generator().set_state(state["generator"].cpu())
                tasks_done = checked_integer("tasks_done", state["tasks_done"])
                names = state["adapters"] if state["format"] > 2 else None
                precision = Precision.from_state(state["autocast"] if state["format"] > 3 else None)
                adapters = Adapters(self.bound_model.module, names)
                for name, reservoir in self._reservoirs().items():
                    undo.callback(reservoir.load_state_dict, reservoir.state_dict())
                    reservoir.load_state_dict(state["reservoirs"][name])
                if overrides(type(self), "get_extra_state"):
                    undo.callback(self.set_extra_state, copied(self.get_extra_state()))
                    self.set_extra_state(copied(state["extra"]))
                self._load_state(state)
                undo.pop_all()
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
            raise ValueError(f"state is damaged: {error!r}") from error
        self._generator.set_state(generator.get_state())
        self.bound_model.precision = precision
        self.tasks_done, self._adapters = tasks_done, adapters if tasks_done else None

    def _reservoirs(self) -> dict[str, Reservoir]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Reservoir)}

    def _unsaved(self) -> list[str]:
        """Attributes that hold tensors, if the user's subclass makes no attempt to save any."""
        cls = type(self)
        if is_built_in(cls) or overrides(cls, "get_extra_state") or overrides(cls, "state_dict"):
            return []
        # A built-in method that the class extends saves the private attributes.
        private = ("_",) if overrides(cls, "_state") else ()
        skipped = {"bound_model", "_adapters", "_names", "_optimizer_check", *self._reservoirs()}
        attributes = {
            name: value
            for name, value in vars(self).items()
            if not (name.startswith(private) or name in skipped)
        }
        return unsaved_attributes(attributes, self.bound_model.model, self)


def overrides(cls: type, hook: str) -> bool:
    return sum(hook in vars(base) for base in cls.__mro__) > 1


def _check_source(cls: type, state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or not {"format", "strategy"} <= state.keys():
        raise ValueError("state must come from a strategy's state_dict()")
    if state["format"] not in range(1, STATE_FORMAT + 1):
        raise ValueError(
            f"state has format {state['format']}, and this fastcl reads up to {STATE_FORMAT}; "
            "upgrade fastcl"
        )
    # A subclass and the built-in method that it extends can take each other's state, since format
    # 1 has the former under the latter's name.
    source, name = state["strategy"], cls.__name__
    is_another_subclass = "extends" in state and not is_built_in(cls) and source != name
    if state.get("extends", source) != _built_in_name(cls) or is_another_subclass:
        raise ValueError(f"state is from {source}, not from {name}")
    if ("extra" in state) != overrides(cls, "get_extra_state"):
        raise ValueError(f"state is from {source}, whose extra state is not that of {name}")


def _check_rank(ranks: Ranks, rank: int, size: int) -> None:
    if (rank, size) != (ranks.rank, ranks.size):
        raise ValueError(
            f"state is from rank {rank} of {size}, and this is rank {ranks.rank} of {ranks.size}; "
            "save and load one state per rank, with the model wrapped, or use save_checkpoint"
        )


def _check_shapes(parameters: ByName, shapes: Mapping[str, list[int]]) -> None:
    for name, shape in shapes.items():
        if name not in parameters or not fits_within(shape, whole_shape(parameters[name])):
            here = list(whole_shape(parameters[name])) if name in parameters else "missing"
            raise ValueError(
                f"state is from another model: {name} was {shape} and is {here} here; "
                "build the model as it was saved, then load"
            )


def _built_in_name(cls: type) -> str:
    return next(base.__name__ for base in cls.__mro__ if is_built_in(base))


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("fastcl.")
