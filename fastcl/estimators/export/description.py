"""The weights and constants that a classifier answers by, with none of its sums."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fastcl._stored.answers import StoredAnswers
from fastcl.analytic.compact.features import CompactFeatures
from fastcl.analytic.features import Features, SequenceFeatures, VectorFeatures
from fastcl.analytic.model import Model
from fastcl.analytic.predictor import Predictor
from fastcl.estimators.export.front_ends import FrontEnd
from fastcl.estimators.gim.model import GimModel
from fastcl.estimators.learned import Learned

_LARGEST_OFFSET = 2**14  # in deviations. Beyond it, float32 rounds a signal by a thousandth of one.


@dataclasses.dataclass(frozen=True, eq=False)
class Description:
    front_end: FrontEnd | None
    # Of a classifier that answers as it was stored, only the features.
    model: Predictor | GimModel | Features
    stored: StoredAnswers | None
    channels: int
    channel_order: list[int] | None  # the user's channel for each of the model's; None for vectors
    needs_float64: bool  # whether its input has an offset that float32 cannot bear
    columns: list[int]  # where each of the model's outputs lies among the classes
    metadata: Mapping[str, Any]


def described(
    front_end: FrontEnd | None,
    learned: Learned,
    channel_order: list[int] | None,
    metadata: Mapping[str, Any],
) -> Description:
    model = learned.model
    if isinstance(model, GimModel):
        answering, channels = model, len(model.scaling.centre)
    else:
        answering = model.features if learned.stored else model.predictor()
        channels = model.features.channels
    is_far = front_end is None and _has_large_offset(model)
    return Description(
        front_end,
        answering,
        learned.stored,
        channels,
        channel_order,
        is_far,
        learned.columns,
        metadata,
    )


def _has_large_offset(model: Model | GimModel) -> bool:
    offsets, deviations = _range_of(model)
    return bool((offsets.abs() > _LARGEST_OFFSET * deviations).any())


def _range_of(model: Model | GimModel) -> tuple[Any, Any]:
    """The mean of each channel that moves, and how far it does."""
    if isinstance(model, GimModel):
        return model.scaling.centre, model.scaling.spread
    features: Any = model.features
    if isinstance(features, CompactFeatures):
        return features.origin, features.unit / features.scale
    if not isinstance(features, (SequenceFeatures, VectorFeatures)):
        return features.weights["scaling.centre"], features.weights["scaling.spread"]
    means, variances = model.sums[-1].overall()
    deviations, channels = variances.sqrt(), features.channels
    if isinstance(features, SequenceFeatures):  # The logarithm of each deviation follows the means.
        within = means[channels : min(2 * channels, features.plain_width)].exp()
        means, deviations = means[: len(within)], deviations[: len(within)].hypot(within)
    is_moving = deviations > 1e-12 * means.abs()
    return means[is_moving], deviations[is_moving]
