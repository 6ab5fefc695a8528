"""Answers for live frames, a window at a time."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastcl._checks import checked_count, checked_non_negative
from fastcl.estimators.inputs import Array, plain

# All were chosen with bench/stream.py, on validation data.
SMOOTHING, _EVIDENCE_PER_WINDOW, DOUBT_PER_NOVELTY = 5, 2, 20.0


class Answer(NamedTuple):
    start: int  # the index of the window's first frame
    label: Any  # None for no known class
    probability: float
    novelty: float


class _Belief(NamedTuple):
    labels: list[Any]
    chances: Array
    novelties: list[float]  # of the latest windows, which overlap each other


def rates_of(window: int, hop: int, smoothing: float) -> tuple[float, float]:
    """The chance that a class goes on for a hop, and how much of a window's evidence is new."""
    lasting = checked_non_negative("smoothing", smoothing or 0) * window
    stays = math.exp(-hop / lasting) if lasting else 0.0
    return stays, min(_EVIDENCE_PER_WINDOW * hop / window, 1.0)


class Stream:
    """What a classifier's `stream` returns. It keeps less than one window of frames."""

    def __init__(self, classifier: Any, window: int, hop: int, smoothing: float) -> None:
        self.window, self.hop = checked_count("window", window), checked_count("hop", hop)
        self._stays, self._news = rates_of(self.window, self.hop, smoothing)
        self._classifier, self._seen = classifier, 0
        self.reset()

    @property
    def missing(self) -> int:
        """The frames that the next answer still needs."""
        return self._start + self.window - self._seen

    def reset(self) -> None:
        """Ends a recording, so that no window spans what has come and what follows."""
        self._frames, self._start = np.empty((0, self._width)), self._seen
        self._belief: _Belief | None = None

    def push(self, frames: Any) -> list[Answer]:
        """One answer for each window that `frames` complete. They are [n, D], or one frame."""
        new = self._checked(frames)
        frames, seen = np.concatenate([self._frames, new]), self._seen + len(new)
        first, start, belief, answers = seen - len(frames), self._start, self._belief, []
        while start + self.window <= seen:  # One at a time, so that even rounding ignores the cuts.
            answer, belief = self._answer(frames[start - first :][: self.window], start, belief)
            answers.append(answer)
            start += self.hop
        self._frames = frames[start - first :].copy()
        self._start, self._seen, self._belief = start, seen, belief
        return answers

    @property
    def _width(self) -> int:
        return self._classifier.n_features_in_

    def _checked(self, frames: Any) -> Array:
        classifier, width = self._classifier, self._width
        names = getattr(classifier, "feature_names_in_", None)
        if names is not None and hasattr(frames, "columns"):
            frames = frames.rename(columns=str)
            if missing := [name for name in names if name not in frames]:
                raise ValueError(f"frames lack the channel {missing[0]!r}")
            frames = frames[names].to_numpy().T if classifier.channels_first else frames[names]
        if np.ma.is_masked(frames):
            raise ValueError("frames have masked values")
        x = np.asarray(plain(frames), np.float64)
        if x.ndim == 2 and classifier.channels_first:
            x = x.T
        elif x.ndim < 2 and (width == 1 or x.size in (0, width)):
            x = x.reshape(-1, width)
        if x.ndim != 2 or x.shape[1] != width:
            shape = f"[{width}, n]" if classifier.channels_first else f"[n, {width}]"
            raise ValueError(f"frames must be {shape}, got {list(np.shape(frames))}")
        if not np.isfinite(x).all():
            raise ValueError("frames contain NaN or infinity")
        return x

    def _as_input(self, window: Array) -> Array:
        return (window.T if self._classifier.channels_first else window)[None]

    def _answer(
        self, x: Array, start: int, belief: _Belief | None
    ) -> tuple[Answer, _Belief | None]:
        """The belief is that of a hidden Markov model, in which a class tends to go on."""
        classifier = self._classifier
        learned, limit = classifier._taught(), classifier.max_novelty
        (chances,), (novelty,) = classifier._answers(self._as_input(x), learned, with_novelty=True)
        if np.isnan(chances).any() or (limit is not None and novelty > limit):
            return Answer(start, None, float(chances.max()), float(novelty)), None
        labels, novelties = learned.classes.tolist(), [float(novelty)]
        if self._stays and belief is not None and belief.labels == labels:
            novelties = [*belief.novelties, *novelties][-math.ceil(self.window / self.hop) :]
            news = self._news
            if learned.has_scaled_novelty:
                # A window across a change or a jolt is stranger than one that it overlaps.
                news *= math.exp(-DOUBT_PER_NOVELTY * (novelty - min(novelties)))
            prior = self._stays * belief.chances + (1 - self._stays) / len(labels)
            chances = prior * chances**news
            chances /= chances.sum()
        answer = Answer(start, labels[chances.argmax()], float(chances.max()), float(novelty))
        return answer, _Belief(labels, chances, novelties)
