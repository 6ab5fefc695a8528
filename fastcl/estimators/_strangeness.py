"""Two kinds of sequence that get confident scores, and yet are like nothing that was learned."""

import numpy as np

from fastcl.data import Sequences
from fastcl.estimators._inputs import Array
from fastcl.estimators._tally import Tally

LEAST_DEVIATION, LEAST_VARIANCE = 0.03, 1e-9  # The first was chosen on validation data.


def roughness_of(scaled: Sequences) -> Array:
    """[N]: the variance of the steps over twice that of the values, which is 1 for white noise."""
    x, lengths = scaled.frames.numpy(), scaled.lengths.numpy()
    starts = lengths.cumsum() - lengths
    x = x - x[starts].repeat(lengths, 0).astype(np.float64)
    steps = np.diff(x, axis=0, prepend=0)
    steps[starts] = 0
    sums = np.add.reduceat(x, starts)
    jumps, squares = (np.add.reduceat(np.einsum("ij,ij->i", v, v), starts) for v in (steps, x))
    return jumps / (2 * (squares - np.square(sums).sum(1) / lengths) + LEAST_VARIANCE)


def moments_of(scaled: Sequences, weights: Array) -> Tally:
    """For each class, the sums of its samples' roughness to the powers 0, 1 and 2."""
    labels, powers = scaled.labels.numpy(), np.arange(3)
    terms = weights[:, None] * roughness_of(scaled)[:, None] ** powers
    return Tally.of(labels.repeat(3).tolist(), len(labels) * [0, 1, 2], terms.ravel().tolist())


def usual_roughness(moments: Tally, classes: Array) -> tuple[Array, Array]:
    """The mean and deviation of each."""
    sums = np.array([[moments.get((label, power), 0) for label in classes] for power in range(3)])
    mean, square = sums[1:] / np.where(sums[0], sums[0], 1)
    return mean, np.sqrt((square - mean**2).clip(0)) + LEAST_DEVIATION


def too_rough(scaled: Sequences, probabilities: Array, mean: Array, deviation: Array) -> Array:
    """The deviations past the first by which each is rougher than the classes that it is given."""
    deviation = deviation + scaled.lengths.numpy()[:, None] ** -0.5  # Few steps vary by chance.
    excess = (roughness_of(scaled)[:, None] - mean) / deviation - 1
    return (probabilities * excess.clip(0)).sum(1)


def too_short(lengths: Array, shortest: int) -> Array:
    """1, but more for a sequence under half as long as any that was learned."""
    return np.maximum(shortest / (2 * lengths), 1) ** 2
