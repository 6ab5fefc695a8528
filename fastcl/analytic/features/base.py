"""What all features have: a width, a call, a state and `==`."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastcl.analytic.state import State, part_of, prefixed

Array = NDArray[Any]
Random = np.random.RandomState  # Unlike torch's, its stream is the same in every version.

MOST_PLAIN_COLUMNS = 1024
_PLAIN_COLUMNS_FOR_HALF_RIDGE = 100  # Chosen with bench/validation.py.
_RESOLUTION = 1e-4  # of a column whose size is near 1


class Columns(NamedTuple):
    """The features of a batch."""

    values: Tensor  # [B, F]
    plain: Tensor  # [B, P]: the last ones again. They are in the user's units, with all digits.

    @classmethod
    def joined(cls, parts: Sequence["Columns"]) -> Self:
        """Several batches as one, on the CPU."""
        if len(parts) == 1:
            return cls(parts[0].values.cpu(), parts[0].plain.cpu())
        values, plain = ([tensor.cpu() for tensor in each] for each in zip(*parts, strict=True))
        return cls(torch.cat(values), torch.cat(plain))


class Head(NamedTuple):
    """Columns that are whitened together.

    Sums grow with the square of a head's width, so several heads hold more columns than one could.
    """

    columns: range
    prior: float  # its share of the scores, before its merit is known
    ridge: float  # its penalty, in units of the columns' total variance
    crowding: float = 0.0  # More, while the samples are about as many as the columns.
    few: float = 0.0  # With so many samples a class, it is twice as large.
    lift: float = 0.3  # At 0 a score is a pure cosine. With more, it heeds distances too.
    # A column is scaled by its deviation plus this share of the mean one. None scales no column.
    quiet: float | None = None
    any_size: bool = False  # whether it has the plain columns

    def of(self, values: Tensor) -> Tensor:
        """Its part of the last dimension."""
        return values[..., self.columns.start : self.columns.stop : self.columns.step]

    def of_batch(self, batch: Columns) -> Tensor:
        return batch.plain if self.any_size else self.of(batch.values)


class Sharpness(NamedTuple):
    """The softmax's sharpness is a product of powers, of which these depend on the kind of sample.

    Some grow with the samples' *fewness*, which is 1 for one sample a class and 0 for very many.
    """

    base: float
    if_few: float
    by_classes: float
    by_classes_if_few: float
    by_best_if_few: float


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    """Each field is a tensor, a whole number, a tuple of those, or other `Weights`.

    Tensors in float64 follow the input's precision. They come from `coarse`, and so can be stored
    in float16.
    """

    def state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, value in self._fields().items():
            if isinstance(value, Weights):
                state |= prefixed(name, value.state())
            else:
                tensor = torch.as_tensor(value, device="cpu")
                state[name] = tensor.half() if tensor.dtype == torch.float64 else tensor
        return state

    @classmethod
    def from_state(cls, state: State) -> Self:
        values: dict[str, Any] = {}
        for field in dataclasses.fields(cls):
            name, kind = field.name, field.type
            if isinstance(kind, type) and issubclass(kind, Weights):
                values[name] = kind.from_state(part_of(state, name))
            elif kind is Tensor:
                values[name] = state[name].double() if state[name].itemsize == 2 else state[name]
            else:
                values[name] = state[name].tolist() if kind is int else tuple(state[name].tolist())
        return cls(**values)

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        """For inputs on this device and in this precision."""
        moved: dict[str, Any] = {}
        for name, value in self._fields().items():
            if isinstance(value, Weights):
                moved[name] = value.to(device, dtype)
            elif isinstance(value, Tensor):
                moved[name] = value.to(dtype if value.dtype == torch.float64 else value.dtype)
                moved[name] = moved[name].to(device)
        return dataclasses.replace(self, **moved)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Weights) or type(other) is not type(self):
            return False
        ours, theirs = self.state(), other.state()
        return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@dataclasses.dataclass(frozen=True, eq=False)
class Features(Weights):
    """All the columns of a classifier, and the heads that share them out."""

    kind: ClassVar[str]  # the name under which they are stored
    precision: ClassVar[torch.dtype] = torch.float32  # that the readout needs
    sharpness: ClassVar[Sharpness]
    has_length: ClassVar[bool] = False  # whether the last column is the log of the length
    channels: int

    @property
    def heads(self) -> tuple[Head, ...]:
        raise NotImplementedError

    @cached_property
    def width(self) -> int:
        return sum(len(head.columns) for head in self.heads)

    def __call__(self, x: Tensor, lengths: Tensor) -> Columns:
        """Of `x` [B, T, D]. A vector is a sequence of one step."""
        raise NotImplementedError

    def resolution(self, head: Head, means: Tensor) -> Tensor:
        """The least difference that means anything in each column of a head, near these `means`."""
        return torch.full_like(means, _RESOLUTION)


def plain_head(columns: range, prior: float) -> Head:
    """For numbers in the user's units. A few of them need hardly any penalty."""
    ridge = len(columns) / (len(columns) + _PLAIN_COLUMNS_FOR_HALF_RIDGE)
    return Head(columns, prior, ridge, quiet=0, any_size=True)


def coarse(values: Array) -> Tensor:
    """Random weights lose nothing by this rounding, and every machine then draws the same ones."""
    return torch.from_numpy(values.astype(np.float16).astype(np.float64))


def waves_of(angles: Tensor, heights: Tensor) -> Tensor:
    """Cosines and sines of random angles approximate a Gaussian kernel (Rahimi and Recht, 2007)."""
    return torch.cat([angles.cos() * heights, angles.sin() * heights], 1)


def channel_mixes(random: Random, channels: int, count: int, most: int = 9) -> Array:
    """[channels, count]: each column adds or subtracts a few channels, and most often one."""
    used = np.floor((min(channels, most) + 1) ** random.rand(count))
    is_used = random.rand(channels, count).argsort(0) < used
    return random.choice([-1.0, 1.0], (channels, count)) * is_used


def ranges_of(*widths: int) -> list[range]:
    """Where parts of these widths lie, side by side."""
    ends = np.cumsum(widths).tolist()
    return [range(end - width, end) for end, width in zip(ends, widths, strict=True)]
