"""The time from row to row, and the steps of a clock that break it.

Rows often come in bunches: a host stamps all that a port has gathered, or the clock is coarse. A
long step beside a bunch is then no pause, since the bunch's rows are those of that time.

`steps` are the times from each row's predecessor, with NaN where a recording starts.
"""

from typing import NamedTuple

import numpy as np

from fastcl.data._labels import Array
from fastcl.data.rates import SAME_RATE

# These count usual steps. They are halves, so that no rounding decides for a regular clock.
PAUSE = 10.5
RESTART = 3.5  # A row that goes back less is only late.

OTHER_RATE = 1.6  # A step that is so many times too short is bunched, and too long is slow.
_MOST_BUNCHED, _MOST_SLOW = 64, 16  # rows on end, beyond which the rate has changed
_FEWEST_STEPS = 10
_WINDOWS_OF_OPENING = 4


class Pace(NamedTuple):
    step: float
    is_steady: bool


def pace_of(steps: Array, window: int | None, expected: float | None = None) -> Pace | None:
    """None if the clock is too short to tell. The `expected` step holds if it is borne out."""
    steps = np.where(steps >= 0, steps, np.nan)
    if np.isfinite(steps).sum() < _FEWEST_STEPS or not (steps > 0).any():
        return None
    pace = _measured(steps, expected) if expected else None
    if expected and pace and 1 / SAME_RATE < pace.step / expected < SAME_RATE:
        return Pace(expected, True)
    return _measured(steps, usual_step(steps, window))


def opening(steps: Array, window: int, expected: float) -> Array | None:
    """The steps of the first four windows, by both rows and time, or None if there are fewer.

    They set the ratio of resampling, on which a stream, a file and a log that grows must agree.
    """
    frames = _WINDOWS_OF_OPENING * window
    elapsed = np.nancumsum(steps.clip(0))
    count = max(frames, int(elapsed.searchsorted((frames - 0.5) * expected)) + 1)
    return steps[:count] if count <= len(steps) else None


def usual_step(steps: Array, window: int | None) -> float:
    """Runs of rows that are shorter than a window are bunches, and longer ones are recordings."""
    steps = steps[steps >= 0]
    ticks = np.flatnonzero(steps)
    if not len(ticks):
        return np.inf
    # Rows that share a time have used up the longer of the steps on either side.
    rows, after = np.diff(ticks, prepend=-1), steps[ticks]
    used = np.where(rows > 1, np.maximum(after, np.r_[0, after[:-1]]), after)
    spread = np.repeat(used / rows, rows)
    span = (min(window or 32, _MOST_BUNCHED) - 1) // 2
    return float(np.median(_means(spread, min(span, len(spread) // 4))))


def pauses(steps: Array, usual: float) -> Array:
    is_long = steps > PAUSE * usual
    if not is_long.any():
        return is_long
    is_bunched = steps < usual / OTHER_RATE
    before = np.r_[0, run_lengths(is_bunched)[:-1]]
    after = np.r_[run_lengths(is_bunched[::-1])[-2::-1], 0]
    return steps > (PAUSE + np.maximum(before, after)) * usual


def at_another_rate(steps: Array, usual: float, is_pause: Array) -> Array:
    """The rows that have come too slowly or too fast for too long."""
    is_slow = (steps > OTHER_RATE * usual) & ~is_pause
    is_bunched = steps < usual / OTHER_RATE
    is_other = run_lengths(is_slow) > _MOST_SLOW
    bunched = run_lengths(is_bunched & (steps > 0))
    if bunched.max(initial=0) > _MOST_BUNCHED:
        owed = np.where(is_slow, steps / usual, 0)[_leader_of_each(steps, usual)]
        is_other |= bunched > _MOST_BUNCHED + owed
    return is_other


def run_lengths(flags: Array) -> Array:
    """How many have been true on end, up to each one."""
    counts = np.arange(1, len(flags) + 1)
    return counts - np.maximum.accumulate(np.where(flags, 0, counts))


def _leader_of_each(steps: Array, usual: float) -> Array:
    """The index of the step before each one's bunch, or its own if it is in none."""
    return np.arange(len(steps)) - run_lengths(steps < usual / OTHER_RATE)


def _measured(steps: Array, usual: float) -> Pace | None:
    """The mean step between the first and the last bunch, which may both be incomplete."""
    is_pause = pauses(steps, usual)
    is_kept = np.isfinite(steps) & ~is_pause & ~at_another_rate(steps, usual, is_pause)
    # The time of a bunch that follows a pause lies within that pause.
    kept = steps[is_kept & ~is_pause[_leader_of_each(steps, usual)]]
    leaders = np.flatnonzero(kept >= usual / OTHER_RATE)
    if len(leaders) < 2 or 2 * is_kept.sum() < np.isfinite(steps).sum():
        return None
    kept = kept[leaders[0] : leaders[-1]]
    means = _means(kept, 8 * len(kept) // (len(leaders) - 1))
    step = float(kept.mean())
    is_steady = len(leaders) >= _FEWEST_STEPS and np.mean(np.abs(means / step - 1) < 0.2) > 0.75
    return Pace(step, bool(is_steady))


def _means(steps: Array, count: int) -> Array:
    """Of each `count` steps on end."""
    count = min(max(count, 1), len(steps))
    totals = np.r_[0, steps.cumsum()]
    return (totals[count:] - totals[:-count]) / count
