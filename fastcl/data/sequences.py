"""Labelled sequences of unequal length."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from fastcl.data.samples import SampleSet

_PADDED_FRAMES = 2**16


@dataclasses.dataclass(frozen=True, eq=False)
class Sequences(SampleSet):
    """Labelled sequences. As a `Dataset`, it gives `(x, y)`, with `x` as `[T, D]` in float32.

    Args:
        frames: All sequences end to end, [F, D].
        lengths: The frames of each, [N].
        labels: [N], counted from 0.

    Example:
        >>> Sequences(torch.ones(5, 3), torch.tensor([2, 3]), torch.tensor([0, 1]))[1][0].shape
        torch.Size([3, 3])
    """

    frames: Tensor  # [sum of lengths, D]: all sequences end to end
    lengths: Tensor  # [N]
    labels: Tensor

    @cached_property
    def _starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        x = self.frames.narrow(0, self._starts[index], int(self.lengths[index]))
        return x.float(), int(self.labels[index])

    def take(self, indices: Tensor) -> Self:
        lengths = self.lengths[indices]
        shifts = self._starts[indices] - (lengths.cumsum(0) - lengths)
        rows = torch.arange(int(lengths.sum()), device="cpu") + shifts.repeat_interleave(lengths)
        return type(self)(self.frames[rows], lengths, self.labels[indices])

    def batch(
        self, indices: Tensor, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gives `(x, lengths, y)`, with `x` padded by zeros to the longest of these sequences.

        Args:
            indices: Those of the samples, `[B]`.
            dtype: That of `x`.
        """
        lengths = self.lengths[indices]
        steps = torch.arange(int(lengths.max()), device="cpu")
        real = steps < lengths[:, None]
        x = self.frames[(self._starts[indices, None] + steps) * real].to(dtype)
        return x.masked_fill_(~real[..., None], 0), lengths, self.labels[indices]

    def describe(self) -> str:
        steps = " to ".join(dict.fromkeys(f"{int(end):,}" for end in self.lengths.aminmax()))
        channels = self.frames.shape[1]
        return f"{len(self.lengths):,} sequences of {steps} steps and {channels:,} channels"

    def doubts(self) -> list[str]:
        (T, *others), D = self.lengths.unique().tolist(), self.frames.shape[1]
        if others or D <= 2 * T:
            return []
        return [f"Each sequence has {T} steps of {D} channels. If not, save x as [N, T, D]."]

    def bounded_batches(
        self, size: int, dtype: torch.dtype = torch.float32
    ) -> Iterator[tuple[Tensor, ...]]:
        lengths, start, longest = self.lengths.tolist(), 0, 0
        for index, length in enumerate(lengths):
            count, longest = index - start, max(longest, length)
            if count == size or (count and (count + 1) * longest > _PADDED_FRAMES):
                yield self._run(lengths, start, index, dtype)
                start, longest = index, length
        if lengths:
            yield self._run(lengths, start, len(lengths), dtype)

    def _run(
        self, lengths: list[int], start: int, end: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A batch of adjacent sequences. Those of one length are in its layout already."""
        if len({*lengths[start:end]}) > 1:
            return self.batch(torch.arange(start, end, device="cpu"), dtype)
        first, shape = start and int(self._starts[start]), (end - start, lengths[start])
        x = self.frames[first : first + math.prod(shape)].unflatten(0, shape)
        return x.to(dtype, copy=True), self.lengths[start:end], self.labels[start:end]


def collate_sequences(samples: Sequence[Sequence[Any]]) -> tuple[Tensor, Tensor, Any]:
    """Pads samples with zeros into one batch `(x, lengths, y)`, as a `DataLoader`'s `collate_fn`.

    Floats come out in torch's default dtype, unless `x` is a floating-point tensor.

    Args:
        samples: Each is `(x, y)`, with `x` as `[T, D]` or `[T]`. It may also be `(x, length, y)`
            with `x` already padded, so that this serves as a strategy's `collate` too.
    """
    if not samples:
        raise ValueError("samples must hold at least one sample, got none")
    xs = [_real_steps(sample, index) for index, sample in enumerate(samples)]
    if len(widths := {x.shape[1] for x in xs}) > 1:
        raise ValueError(f"samples must share one number of channels, got {sorted(widths)}")
    lengths = torch.tensor([len(x) for x in xs], device="cpu")
    return pad_sequence(xs, batch_first=True), lengths, default_collate([s[-1] for s in samples])


def _real_steps(sample: Sequence[Any], index: int) -> Tensor:
    if not isinstance(sample, (tuple, list)) or len(sample) not in (2, 3):
        raise TypeError(f"sample {index} must be (x, y) or (x, length, y), got {sample!r:.60}")
    x = sample[0]
    if not isinstance(x, Tensor) or not x.is_floating_point():
        device = x.device if isinstance(x, Tensor) else "cpu"
        x = torch.as_tensor(x, dtype=torch.get_default_dtype(), device=device)
    if x.ndim not in (1, 2) or len(x) == 0:
        raise ValueError(f"sample {index} must be [T, D] or [T] with T >= 1, got {list(x.shape)}")
    length = int(sample[1]) if len(sample) == 3 else len(x)
    if not 1 <= length <= len(x):
        raise ValueError(f"sample {index} must have a length in 1..{len(x)}, got {length}")
    return x[:length].reshape(length, -1)
