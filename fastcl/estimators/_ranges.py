"""The usual range of each channel, as the sums show it."""

import numpy as np

from fastcl.analytic.features import SequenceFeatures, VectorFeatures
from fastcl.estimators.inputs import Array
from fastcl.estimators.learned import Learned


def usual_ranges(learned: Learned) -> Array | None:
    """[D, 2], in the model's order of the channels: two deviations around each class's mean."""
    if not learned.has_scaled_novelty:
        return None
    features, plain = learned.model.features, learned.model.sums[-1]
    if not isinstance(features, SequenceFeatures | VectorFeatures):
        return None
    D, is_sequence = features.channels, isinstance(features, SequenceFeatures)
    if features.plain_width < (2 * D if is_sequence else D):
        return None
    means = plain.means().numpy()
    variances = (plain.squares() / plain.weights()[:, None]).numpy()[:, :D]
    if is_sequence:  # After each channel's mean come the logarithms of their deviations.
        variances = variances + np.exp(2 * means[:, D : 2 * D])
    reach = 2 * np.sqrt(variances)
    return np.stack([(means[:, :D] - reach).min(0), (means[:, :D] + reach).max(0)], 1)
