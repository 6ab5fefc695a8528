"""Digests of any run of rows, each at a constant cost once the rows have been read.

A digest is a polynomial in the rows' own hashes, in the arithmetic of 64-bit words. Models keep
these digests, so the numbers here must never change.
"""

import numpy as np

from fastcl.data._labels import Array

_BASE = 0x9E3779B97F4A7C15  # It is odd, and so has an inverse.
_INVERSE = pow(_BASE, -1, 2**64)


class Digests:
    def __init__(self, frames: Array, marks: Array | None = None) -> None:
        """`marks` are numbers that count as one more column, such as where samples start."""
        rows = np.zeros(len(frames), np.uint64) if marks is None else marks.astype(np.uint64)
        for column in frames.T:
            values = column.astype(np.float64) + 0.0  # Minus zero is zero.
            rows = _mixed(rows + values.view(np.uint64))
        self._totals = _running(rows * _powers(_BASE, len(rows)))
        self._inverses = _powers(_INVERSE, len(rows))
        self._moves = _running(rows[1:] != rows[:-1])

    def of(self, starts: Array, ends: Array) -> Array:
        """As signed words. That of rows which are all alike is even, and any other is odd."""
        digests = _mixed((self._totals[ends] - self._totals[starts]) * self._inverses[starts])
        has_moved = self._moves[ends - 1] != self._moves[starts]
        return (digests << np.uint64(1) | has_moved).view(np.int64)


def _mixed(words: Array) -> Array:
    """SplitMix64 (Steele, Lea and Flood, 2014)."""
    words = words + np.uint64(_BASE)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        words = (words ^ words >> np.uint64(shift)) * np.uint64(factor)
    return words ^ words >> np.uint64(31)


def _powers(base: int, count: int) -> Array:
    return np.full(count, base, np.uint64).cumprod()


def _running(values: Array) -> Array:
    """The total before each value, and after the last."""
    return np.concatenate([np.zeros(1, np.uint64), values.cumsum(dtype=np.uint64)])
