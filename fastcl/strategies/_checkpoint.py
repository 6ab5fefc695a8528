"""A strategy's state apart from any number of ranks: in a folder, and dealt out anew.

What is kept under a parameter's name is sharded like that parameter. Remembered samples are dealt
out by their positions. All the rest is the same on every rank, and is taken from the first.
"""

import io
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastcl._model.parameters import ByName
from fastcl._model.sharding import distributed, is_shard, part_of, whole_shape
from fastcl._ranks import Ranks
from fastcl.strategies import _folders
from fastcl.strategies._memory.reservoir import dealt_reservoir
from fastcl.strategies._memory.task import TaskMemory

State = dict[str, Any]
_Weights = dict[tuple[str, ...], Tensor]  # by their keys in a state; the last names a parameter
_FORMAT = 1


def write(folder: Path, state: State, parameters: ByName, ranks: Ranks) -> None:
    weights = _take_weights(state, parameters)
    rest = {"format": _FORMAT, "state": state, "weights": list(weights)}
    entries = {
        _key(path): distributed(part, parameters[path[-1]]) for path, part in weights.items()
    }
    entries[f"rank {ranks.rank}"] = torch.frombuffer(_packed(rest), dtype=torch.uint8)
    _folders.save(folder, entries, ranks)


def read(folder: Path, parameters: ByName, ranks: Ranks) -> State:
    """This rank's state. It reads its own shards, and every rank's samples."""
    try:
        stored = _folders.Reader(folder)
        names = itertools.takewhile(stored.__contains__, map("rank {}".format, itertools.count()))
        stored.fill(packs := {name: stored.empty_like(name, "cpu") for name in names})
        rests = [_unpacked(pack.numpy().tobytes()) for pack in packs.values()]
        if rests[0]["format"] != _FORMAT:
            raise ValueError(f"{folder} has format {rests[0]['format']}; upgrade fastcl")
        weights = {}
        for path in rests[0]["weights"]:
            whole, parameter = stored.empty_like(_key(path), "meta"), _parameter(parameters, path)
            weights[path] = torch.empty_like(_part(whole, path, parameter), device=parameter.device)
        stored.fill({_key(p): distributed(part, parameters[p[-1]]) for p, part in weights.items()})
    except ValueError:
        raise
    except (Exception, _folders.library().CheckpointException) as error:
        raise ValueError(f"{folder} is not from save_checkpoint, or is damaged") from error
    states = [rest["state"] for rest in rests]
    state = states[ranks.rank] if len(states) == ranks.size else _dealt(states, ranks)
    return _put_weights(state, weights)


def sharded(state: State, parameters: ByName, ranks: Ranks) -> State:
    """This rank's part, from each rank's state for the whole model. Collective."""
    weights = _take_weights(state, parameters)
    weights = _unpacked(ranks.from_first(b"" if ranks.rank else _packed(weights)))
    parts = {path: _part(whole, path, parameters[path[-1]]) for path, whole in weights.items()}
    return _put_weights(_dealt([*map(_unpacked, ranks.gather(_packed(state)))], ranks), parts)


def _dealt(states: list[State], ranks: Ranks) -> State:
    state: State = states[0] | {"rank": [ranks.rank, ranks.size]}
    for task in range(len(state.get("memories", ()))):
        parts = [TaskMemory.from_state(other["memories"][task]) for other in states]
        memory, sources = TaskMemory.dealt(parts, ranks)
        state["memories"][task] = memory.state()
        if "targets" in state:  # Embedding regularization has a row for each sample.
            rows = [other["targets"][task]["embeddings"] for other in states]
            state["targets"][task]["embeddings"] = [rows[rank][index] for rank, index in sources]
    for name in state.get("reservoirs", ()):
        state["reservoirs"][name] = dealt_reservoir([s["reservoirs"][name] for s in states], ranks)
    return state


def _take_weights(state: State, parameters: ByName) -> _Weights:
    """Leaves None in their places."""

    def taken(holder: dict[Any, Any], path: tuple[str, ...]) -> Iterator[Any]:
        for key, value in holder.items():
            if isinstance(value, dict) and key != "reservoirs":
                yield from taken(value, (*path, key))
            elif path and key in parameters and isinstance(value, Tensor):
                holder[key] = None
                yield (*path, key), value

    return dict(taken(state, ()))


def _put_weights(state: State, weights: _Weights) -> State:
    for (*keys, name), value in weights.items():
        holder = state
        for key in keys:
            holder = holder[key]
        holder[name] = value
    return state


def _parameter(parameters: ByName, path: tuple[str, ...]) -> Tensor:
    if path[-1] not in parameters:
        raise ValueError(f"state is from another model, which had {path[-1]}")
    return parameters[path[-1]]


def _part(whole: Tensor, path: tuple[str, ...], parameter: Tensor) -> Tensor:
    shape = whole_shape(parameter)
    if is_shard(parameter) and whole.shape[-len(shape) :] != shape:
        raise ValueError(
            f"the state of {path[-1]} has the shape {list(whole.shape)}, and the sharded "
            f"parameter {list(shape)}; build the model as it was saved"
        )
    return part_of(whole, parameter)


def _key(path: tuple[str, ...]) -> str:
    return "/".join(map(str, path))


def _packed(value: Mapping[Any, Any]) -> bytearray:
    torch.save(value, file := io.BytesIO())
    return bytearray(file.getbuffer())


def _unpacked(content: bytes | bytearray) -> Any:
    return torch.load(io.BytesIO(content), "cpu", weights_only=True)
