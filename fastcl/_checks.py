"""Argument checks. Kernels trust their pointers, so everything passes through here first."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcl._errors import SettingError, one_line
from fastcl._precision import FLOATS, at_least_float32, may_mix

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensors(*arguments: tuple[str, Any, str]) -> dict[str, int]:
    """Checks floating-point tensors against each other, and returns the size of each letter.

    Each argument is a name, a value and one letter per dimension, as in `("x", x, "BTD")`.
    """
    first_name, first, _ = arguments[0]
    sizes: dict[str, int] = {}
    check_dense(first_name, first)
    check_same_kind(first_name, first, first_name, first)
    dtype, device = first.dtype, first.device
    for name, value, letters in arguments:
        check_dense(name, value)
        if value.dtype != dtype or value.device != device:
            check_same_kind(name, value, first_name, first)
        shape = value.shape
        if len(shape) != len(letters):
            raise ValueError(f"{name} must have shape [{', '.join(letters)}], got {list(shape)}")
        for letter, size in zip(letters, shape, strict=True):
            if sizes.setdefault(letter, size) != size:
                source = next(other for other, _, theirs in arguments if letter in theirs)
                raise ValueError(
                    f"{name} must have shape [{', '.join(letters)}] with {letter} = "
                    f"{sizes[letter]} as in {source}, got {list(shape)}"
                )
    return sizes


def check_dense(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")


def check_same_kind(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    """Checks that `value` is floating-point, with the dtype and device of `other`."""
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must have a floating-point dtype, got {value.dtype}")
    if value.device != other.device:
        raise ValueError(f"{name} must be on {other.device} like {other_name}, got {value.device}")
    if value.dtype != other.dtype and not may_mix(value, other):
        raise TypeError(f"{name} must be {other.dtype} like {other_name}, got {value.dtype}")


def check_sequences(x: Any, input_size: int, like: Tensor) -> None:
    """Checks a module's input against its size and against `like`, one of its tensors."""
    check_dense("x", x)
    check_same_kind("x", x, "the model", like)
    shape = x.shape
    if len(shape) != 3 or shape[1] == 0 or shape[2] != input_size:
        raise ValueError(f"x must have shape [B, T, {input_size}] with T >= 1, got {list(shape)}")


def check_state(name: str, value: Any, shape: tuple[int, int], weight: Tensor) -> None:
    """Checks a recurrent layer's state, which may be float32 beside weights in half precision."""
    check_dense(name, value)
    if value.dtype != at_least_float32(weight.dtype) or value.device != weight.device:
        check_same_kind(name, value, "the weights", weight)
    if value.shape != shape:
        raise ValueError(
            f"{name} must have shape {list(shape)}, a row for each sequence of x, "
            f"got {list(value.shape)}"
        )


def check_per_sample(name: str, value: Any, batch: int) -> None:
    """Checks for one integer per sample."""
    check_dense(name, value)
    if value.dtype not in INTEGERS:
        raise TypeError(f"{name} must have an integer dtype, got {value.dtype}")
    if value.shape != (batch,):
        raise ValueError(f"{name} must have shape [B] with B = {batch}, got {list(value.shape)}")


def checked_integer(name: str, value: Any) -> int:
    """`value` as an int, be it from Python, NumPy or a tensor."""
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return int(value)


def checked_count(name: str, value: Any) -> int:
    count = checked_integer(name, value)
    if count < 1:
        raise ValueError(f"{name} must be at least 1, got {count}")
    return count


def count_or_none(name: str, value: Any) -> int | None:
    return None if value is None else checked_count(name, value)


def checked_index(name: str, value: Any, count: int) -> int:
    index = checked_integer(name, value)
    if not 0 <= index < count:
        raise ValueError(f"{name} must be in 0..{count - 1}, got {index}")
    return index


def tasks_in(task: Any, batch: int, count: int) -> list[int]:
    """The different indices in `task`, which is one index or one per sample."""
    if not isinstance(task, Tensor) or task.ndim == 0:
        return [checked_index("task", task, count)]
    check_per_sample("task", task, batch)
    return [checked_index("task", index, count) for index in task.unique().tolist()]


def checked_labels(name: str, values: Any) -> list[int]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of a task's labels, got {values!r}")
    labels = [checked_integer(f"a label in {name}", label) for label in values]
    if not labels or len(set(labels)) != len(labels):
        raise ValueError(f"{name} must hold at least one label and none twice, got {labels}")
    return labels


def checked_non_negative(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, np.floating, np.integer)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, got {value}")
    return float(value)


def checked_positive(name: str, value: Any) -> float:
    number = checked_non_negative(name, value)
    if number == 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    return number


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")


def checked_callable(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, got {value!r}")
    return value


def checked_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except Exception as error:  # Each missing backend fails in its own way.
        raise SettingError(f"the device {str(name)!r} cannot be used: {one_line(error)}") from None
    return device
