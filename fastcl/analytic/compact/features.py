"""The chosen columns of a sequence or a vector. No other filter or wave is kept."""

import dataclasses
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from fastcl.analytic.compact.filters import Filters
from fastcl.analytic.features import Columns, Features, Head, SequenceFeatures, VectorFeatures
from fastcl.analytic.features.base import ranges_of
from fastcl.analytic.features.levels import Levels
from fastcl.analytic.features.shapes import Outline
from fastcl.analytic.features.standardize import standardize


@dataclasses.dataclass(frozen=True, eq=False)
class CompactFeatures(Features):
    """Its parts give a few more columns than are wanted, such as each wave's sine and cosine."""

    precision = torch.float64
    picks: Tensor  # [F]: the wanted ones
    blocks: tuple[int, ...]  # how many came from each head. The last has the plain ones.
    origin: Tensor  # [F]: near each column's mean
    scale: Tensor  # [F]: in these units, the penalty is 1
    unit: Tensor  # in those units, a column's deviation when it was chosen

    @cached_property
    def heads(self) -> tuple[Head, ...]:
        """The sums know nothing of how two heads' columns vary together, so they stay apart."""
        *bounded, plain = ranges_of(*self.blocks)
        heads = [Head(columns, 1, 0) for columns in bounded] + [Head(plain, 1, 0, any_size=True)]
        return tuple(head for head in heads if head.columns)

    def _picked(self, parts: list[Tensor]) -> Columns:
        values = torch.cat([part.double() for part in parts], 1)[:, self.picks]
        return Columns(values, values[:, self.width - self.blocks[-1] :])


@dataclasses.dataclass(frozen=True, eq=False)
class CompactSequences(CompactFeatures):
    kind = "compact sequences"
    length: int
    plain_width: int
    slopes: Filters
    patterns: Filters
    outline: Outline
    levels: Levels

    @classmethod
    def of(cls, whole: SequenceFeatures, columns: Tensor, **scaling: Any) -> Self:
        parts = whole.contests, whole.slopes, whole.patterns, whole.outline, whole.levels
        _, slopes, patterns, outline, levels, plain = _by_part(columns, [p.width for p in parts])
        outline_waves, of_outline = _waves_for(outline, whole.outline.width)
        level_waves, of_levels = _waves_for(levels, whole.levels.width)
        kept: list[Any] = [
            Filters.of(whole.slopes, _at_least_one(slopes)),
            Filters.of(whole.patterns, _at_least_one(patterns)),
            Outline(*(weights[..., outline_waves] for weights in whole.outline._fields().values())),
            Levels(*(weights[..., level_waves] for weights in whole.levels._fields().values())),
        ]
        picks = torch.arange(len(slopes)), torch.arange(len(patterns)), of_outline, of_levels, plain
        return cls(
            channels=whole.channels,
            picks=_joined(picks, [part.width for part in kept]),
            length=whole.length,
            plain_width=whole.plain_width,
            **dict(zip(("slopes", "patterns", "outline", "levels"), kept, strict=True)),
            **scaling,
        )

    @property
    def widths(self) -> list[int]:
        """Of the parts before the plain columns."""
        return [part.width for part in (self.slopes, self.patterns, self.outline, self.levels)]

    def __call__(self, x: Tensor, lengths: Tensor) -> Columns:
        _, differences, together, summary = standardize(x, lengths)
        log_lengths = lengths[:, None].to(x.dtype).log()
        return self._picked(
            [
                self.slopes(differences, lengths),
                self.patterns(together, lengths),
                self.outline(together, lengths),
                self.levels(summary, log_lengths),
                summary.flatten(1)[:, : self.plain_width],
                log_lengths,
            ]
        )


@dataclasses.dataclass(frozen=True, eq=False)
class CompactVectors(CompactFeatures):
    kind = "compact vectors"
    waves: VectorFeatures

    @classmethod
    def of(cls, whole: VectorFeatures, columns: Tensor, **scaling: Any) -> Self:
        widths = [len(head.columns) for head in whole.heads[:-1]]
        direction, logs, plain = _by_part(columns, widths)
        direction_waves, of_direction = _waves_for(direction, widths[0])
        log_waves, of_logs = _waves_for(logs, widths[1])
        of_numbers = whole.picks, whole.of_logs, whole.of_signs, whole.heights
        waves = VectorFeatures(
            whole.channels,
            whole.directions[:, direction_waves],
            *(weights[..., log_waves] for weights in of_numbers),
        )
        picks = _joined(
            (of_direction, of_logs, plain), [2 * len(direction_waves), 2 * len(log_waves)]
        )
        return cls(channels=whole.channels, picks=picks, waves=waves, **scaling)

    def __call__(self, x: Tensor, lengths: Tensor) -> Columns:
        return self._picked([self.waves(x, lengths).values])


def _by_part(columns: Tensor, widths: list[int]) -> list[Tensor]:
    """Their places in each part of these widths, and then in whatever follows."""
    parts = ranges_of(*widths, int(columns.max()) + 1)
    return [columns[(columns >= part.start) & (columns < part.stop)] - part.start for part in parts]


def _joined(picks: tuple[Tensor, ...], widths: list[int]) -> Tensor:
    """The reverse of `_by_part`."""
    parts = ranges_of(*widths, 0)
    return torch.cat([places + part.start for places, part in zip(picks, parts, strict=True)])


def _waves_for(columns: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The waves that these cosines and sines need, and their places among those waves' columns."""
    is_sine, waves = columns // (width // 2), columns % (width // 2)
    kept = _at_least_one(waves).unique()
    return kept, is_sine * len(kept) + torch.searchsorted(kept, waves)


def _at_least_one(columns: Tensor) -> Tensor:
    """Neither C nor every runtime of ONNX has empty arrays."""
    return columns if len(columns) else torch.ones(1, dtype=torch.int64)
