"""Reads plain values and integer arrays from a pickle, without running any of it.

Whatever a pickle names is replaced by an inert record of its arguments, and arrays are built from
those afterwards. Not even NumPy's own unpickling runs: it trusts its input.
"""

import io
import pickle
import pickletools
import re
from typing import Any

import numpy as np

from fastcl._errors import one_line
from fastcl.data.samples import DataError

_ALLOWED = re.compile(
    r"numpy\.(ndarray|dtype|_?core\.(multiarray\._reconstruct|numeric\._frombuffer))|_codecs\.encode"
)
_MOST_OPCODES = 2_000_000  # CIFAR-100's training file has about 250,000.


class _Call:
    """Stands for the result of a call that the pickle asks for."""

    name = ""
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _ALLOWED.fullmatch(f"{module}.{name}"):
            raise DataError(f"asks to run {f'{module}.{name}'!r:.80}; only plain data is read")
        return type("Call", (_Call,), {"name": name})


def read_pickle(content: bytes) -> Any:
    """Python 2's strings come as bytes. Arrays may be the values of a dict at the top."""
    try:
        _check_opcodes(content)
        value = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        return {k: _built(v) for k, v in value.items()} if isinstance(value, dict) else value
    except DataError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DataError(f"is a truncated or damaged pickle ({one_line(error)})") from None


def _check_opcodes(content: bytes) -> None:
    """The unpickler allocates as a length or a memo index says; this walk checks them first."""
    tuples = 0
    for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        tuples += opcode.name.startswith("TUPLE")  # Hashing a deep nest would overflow the stack.
        is_far = "PUT" in opcode.name and argument > count + 1  # type: ignore[operator]
        if count > _MOST_OPCODES or tuples > 20 or is_far or opcode.name.startswith("EXT"):
            raise DataError("is a damaged pickle, or holds far more than a batch of images")


def _built(value: Any) -> Any:
    if not isinstance(value, _Call):
        return value
    if value.name == "encode":  # Python 3 writes bytes so under protocol 2.
        return value.arguments[0].encode("latin1")
    if value.name == "_frombuffer":
        content, dtype, shape, order = value.arguments
    else:
        _, shape, dtype, is_fortran, content = value.state
        order = "F" if is_fortran else "C"
    byte_order, kind = (_ascii(part) for part in (dtype.state[1], dtype.arguments[0]))
    if not re.fullmatch("[<>|=][iu][1248]", byte_order + kind):
        raise DataError(f"holds an array of {kind!r:.20}, not of integers")
    return np.frombuffer(_built(content), byte_order + kind).reshape(shape, order=order)


def _ascii(text: Any) -> str:
    return text.decode() if isinstance(text, bytes) else text
