"""All that the C code of a compact classifier is written from, and what that code will take."""

import dataclasses
import math
from typing import Any, NamedTuple

from fastcl.analytic.compact.features import CompactSequences, CompactVectors
from fastcl.analytic.compact.model import CompactModel
from fastcl.ops._convolution import TAPS

MOST_VALUES = 2**15 - 1  # in a window, so that every index fits 16 bits


class DeviceSizes(NamedTuple):
    """What a compact classifier needs on a device, beside its code. Sizes are in bytes.

    Attributes:
        flash: The constants that predicting reads.
        flash_to_learn: Those that only learning reads.
        stack: The buffers of one call. The compiler adds a few hundred bytes.
        window: One window of input.
        state: A `model_state`, which only learning needs.
        operations: About how many multiplications, each with an addition, one prediction takes.

    Example:
        >>> from fastcl.estimators import FeatureClassifier
        >>> small = FeatureClassifier(random_state=0).fit([[0, 1], [1, 0]], ["a", "b"]).compact(16)
        >>> small.device_sizes().window
        8
    """

    flash: int
    flash_to_learn: int
    stack: int
    window: int
    state: int
    operations: int


@dataclasses.dataclass(frozen=True, eq=False)
class Device:
    model: CompactModel
    labels: list[Any]  # in the order of the device's numbers
    spare_classes: int
    channel_names: list[str]  # in the user's order
    channel_order: list[int]  # the user's channel for each of the model's
    steps: int
    hop: int
    frame_seconds: float | None
    max_novelty: float | None

    @property
    def classes(self) -> int:
        return len(self.labels) + self.spare_classes

    @property
    def places(self) -> list[int]:
        """Of each of the model's own labels."""
        return [self.labels.index(label) for label in self.model.labels]

    def sizes(self) -> DeviceSizes:
        features, T = self.model.features, self.steps
        C, F, D = self.classes, features.width, features.channels
        sums, readout = words_of_state(self.model, C)
        flash, floats, operations = 20 * F + 4 * readout + 2 * D, 3 * F + 2 * C, (C + 2) * F
        if isinstance(features, CompactSequences):
            filters = len(features.slopes.caps) + len(features.patterns.caps)
            ramps = features.slopes.width + features.patterns.width
            outline, levels = features.outline.directions, features.levels
            halves = outline.numel() + levels.mixes.numel() + 2 * levels.directions.numel()
            flash += (4 * (D + TAPS) + 8) * filters + 2 * halves
            floats += 3 * T + (16 + len(outline)) * D
            operations += T * (filters * (D + TAPS + 1) + 2 * ramps + D * (len(outline) + 10))
        else:
            assert isinstance(features, CompactVectors)
            halves = features.waves.directions.numel() + 3 * features.waves.picks.numel()
            flash += 2 * halves
            floats += D
        state = 4 * (1 + sums + readout)
        return DeviceSizes(flash, 4 * sums, 4 * floats, 4 * T * D, state, operations + halves)


def factor_sizes(model: CompactModel) -> list[int]:
    return [math.comb(sums.width + 1, 2) for sums in model.sums]


def words_of_state(model: CompactModel, classes: int) -> tuple[int, int]:
    """Of a `model_sums`, and of a `model_readout`."""
    F = model.features.width
    return classes * (3 + 2 * F) + sum(factor_sizes(model)), classes * (2 + 2 * F) + 3 * F
