"""Answers for live frames, a window at a time."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastcl._checks import checked_count, checked_non_negative
from fastcl.estimators.inputs import Array, plain

# All were chosen with bench/stream.py, on validation data.
SMOOTHING, _EVIDENCE_PER_WINDOW, DOUBT_PER_NOVELTY = 5, 2, 20.0


class Answer(NamedTuple):
    """What a `Stream` says of one window.

    Attributes:
        start: The index of the window's first frame, counted from the stream's first.
        label: The likeliest class, or None if the novelty is above `max_novelty`.
        probability: That of the likeliest class, after smoothing.
        novelty: How unlike every known class the window is.

    Example:
        >>> start, label, probability, novelty = Answer(200, "wave", 0.98, 0.47)
        >>> label
        'wave'
    """

    start: int
    label: Any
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
    """Cuts live frames into windows, and labels each. A classifier's `stream` makes one.

    It keeps less than one window of frames. It asks its classifier anew for each window, so it
    follows whatever that learns in the meantime.

    Attributes:
        window: The frames of one window.
        hop: The frames from the start of one window to the start of the next.

    Example:
        >>> from fastcl.estimators import SequenceClassifier
        >>> slow, fast = np.sin(np.arange(60) * np.array([[0.2], [2.0]]))
        >>> clf = SequenceClassifier(random_state=0).fit([slow[:30], fast[:30]], ["slow", "fast"])
        >>> stream = clf.stream(window=30, hop=15)
        >>> stream.push(fast[:20])
        []
        >>> [(answer.start, answer.label) for answer in stream.push(fast[20:])]
        [(0, 'fast'), (15, 'fast'), (30, 'fast')]
    """

    def __init__(self, classifier: Any, window: int, hop: int, smoothing: float) -> None:
        self.window, self.hop = checked_count("window", window), checked_count("hop", hop)
        self._stays, self._news = rates_of(self.window, self.hop, smoothing)
        self._classifier, self._seen = classifier, 0
        self.reset()

    @property
    def missing(self) -> int:
        """How many frames the next answer still needs."""
        return self._start + self.window - self._seen

    def reset(self) -> None:
        """Ends a recording, so that no window spans what has come and what follows."""
        self._frames, self._start = np.empty((0, self._width)), self._seen
        self._belief: _Belief | None = None

    def push(self, frames: Any) -> list[Answer]:
        """Takes more frames, and gives an `Answer` for each window that they complete.

        The answers are the same however the frames are cut into calls.

        Args:
            frames: Any number of frames `[n, D]`, or one frame. For sounds, they are samples of the
                waveform.
        """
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
