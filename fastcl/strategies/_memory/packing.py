"""Samples as the tensors and plain values of a saved state."""

import warnings
from collections import namedtuple
from collections.abc import Collection
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from fastcl._model.batches import Samples, is_plain, leaves
from fastcl._precision import FLOATS

FLOATS_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}
_FIELDS = "__namedtuple_fields__"


def packed(samples: Samples) -> dict[str, Any]:
    dims = [[list(path), dim] for path, dim in samples.dims.items()]
    return {"batch": _pack(samples.batch), "dims": dims, "size": samples.size}


def unpacked(state: dict[str, Any]) -> Samples:
    if "per_sample" in state:  # Format 1 has the batch's structure, with a bool for each leaf.
        dims = {path: 0 for path, is_cut in leaves(_unpack(state["per_sample"])) if is_cut}
    else:
        dims = {tuple(path): dim for path, dim in state["dims"]}
    return Samples(_unpack(state["batch"]), dims, state["size"])


def dtype_names(dtypes: Collection[torch.dtype | None]) -> list[str]:
    return [name for name, dtype in FLOATS_BY_NAME.items() if dtype in dtypes]


def _pack(value: Any) -> Any:
    """Turns named tuples into dicts: loading one would need the user's class."""
    if not isinstance(value, (dict, tuple, list)) and not is_plain(value):
        _warn_of_object(type(value))
    if hasattr(value, "_fields"):
        return {_FIELDS: _pack(value._asdict())}
    if isinstance(value, dict):
        return {key: _pack(part) for key, part in value.items()}
    return type(value)(map(_pack, value)) if isinstance(value, (tuple, list)) else value


def _warn_of_object(kind: type) -> None:
    if kind not in torch.serialization.get_safe_globals():
        message = (
            f"the state holds your batches, and so a {kind.__name__}, which torch.load will not "
            "open; allow its class with torch.serialization.add_safe_globals first"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _unpack(value: Any) -> Any:
    if not isinstance(value, dict):
        return type(value)(map(_unpack, value)) if isinstance(value, (tuple, list)) else value
    if _FIELDS in value:
        fields = _unpack(value[_FIELDS])
        if tuple(fields) == PackedSequence._fields:
            return PackedSequence(**fields)
        return namedtuple("Batch", fields)(**fields)
    return {key: _unpack(part) for key, part in value.items()}
