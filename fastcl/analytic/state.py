"""A state is a flat dict of tensors, as a `state_dict` is. A part's names have a prefix in it."""

from collections.abc import Mapping

from torch import Tensor

State = Mapping[str, Tensor]


def prefixed(prefix: str, state: State) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": value for name, value in state.items()}


def part_of(state: State, prefix: str) -> dict[str, Tensor]:
    """The reverse of `prefixed`."""
    start = f"{prefix}."
    return {name[len(start) :]: value for name, value in state.items() if name.startswith(start)}
