"""Follows a long pass over a task: shows its progress, and says early if it will take long."""

import time
import warnings
from typing import Self

_SECONDS_TO_JUDGE, _LONG = 3, 120


class Progress:
    """Counts batches, and parts of one. `total` is None for a loader with no length."""

    def __init__(self, work: str, remedy: str, total: int | None, is_shown: bool) -> None:
        self._work, self._remedy, self._total = work, remedy, total
        self._done, self._has_warned = 0.0, False
        self._first: tuple[float, float] | None = None  # The time and size of the first progress.
        self._bar = None
        if is_shown:
            from tqdm import tqdm  # Strategies need only torch and NumPy to import.

            self._bar = tqdm(desc=work, total=total, unit="batch")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, batches: float) -> None:
        self._done += batches
        if self._bar is not None:
            self._bar.update(int(self._done + 1e-6) - self._bar.n)
        if batches and not self._has_warned:
            self._judge(time.monotonic())

    def _judge(self, now: float) -> None:
        # What came before the first progress, such as a warm-up, is not repeated for each part.
        start, done_then = self._first = self._first or (now, self._done)
        if now - start < _SECONDS_TO_JUDGE:
            return
        each = (now - start) / (self._done - done_then)
        # Without a length, a loader is taken to have a hundred batches.
        if (whole := each * (self._total or max(100, self._done))) > _LONG:
            self._has_warned = True
            cost = f"about {whole / 60:,.0f} minutes" if self._total else f"{each:.1f} s a batch"
            message = f"{self._work} will take {cost}; {self._remedy}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
