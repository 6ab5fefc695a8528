"""The classifier of sounds."""

import os
import warnings
from typing import Any

import numpy as np
import torch

from fastcl._checks import checked_count, checked_positive
from fastcl.analytic.features import SoundFeatures
from fastcl.analytic.features.cepstrum import COEFFICIENTS, Cepstrum
from fastcl.analytic.model import Model
from fastcl.data import Sequences
from fastcl.data._files import reading
from fastcl.data.media import sounds
from fastcl.estimators._host import working_on_cpu
from fastcl.estimators.base import Classifier
from fastcl.estimators.inputs import Array, Samples, plain
from fastcl.estimators.learned import Learned
from fastcl.estimators.stream import SMOOTHING, Stream

# The frames that the features suit. It is fixed, so that any two models of one seed can merge.
_LENGTH = 48


class SoundClassifier(Classifier):
    """Classifies sounds by their frames of MFCCs, and goes on learning. It downloads nothing.

    `X` is a list of paths or waveforms, or an array `[N, T]`. A file may have any rate, and needs
    the extra `sound`. A waveform is `[T]`, or has its channels last or first, and must have the
    model's `rate`.

    Args:
        rate: The samples in a second, in Hz. The model hears frequencies up to half of that.
        features: The random features. The model grows with their square.
        max_novelty: Above this `novelty`, a sample is of no known class. `save` keeps it.
        random_state: Seeds the random features.
        verbose: Whether to show a progress bar, once learning has taken two seconds.

    Example:
        >>> t = np.arange(8000) / 16000
        >>> rising, falling = np.sin(6000 * t**2), np.sin(6000 * (0.5 - t) ** 2)
        >>> clf = SoundClassifier(random_state=0).partial_fit([rising], ["up"])
        >>> clf.partial_fit([falling], ["down"]).predict([0.5 * rising[500:]]).tolist()
        ['up']
    """

    method = "sound"
    _stored_as = "SoundClassifier"

    def __init__(
        self,
        rate: int = sounds.RATE,
        *,
        features: int = 2000,
        max_novelty: float | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.rate, self.features = rate, features
        self.max_novelty, self.random_state, self.verbose = max_novelty, random_state, verbose

    def stream(
        self,
        window: float | None = None,
        hop: float | None = None,
        *,
        smoothing: float = SMOOTHING,
    ) -> Stream:
        """Takes live samples through its `push`, and answers for each window as it becomes whole.

        Args:
            window: The seconds in a window. By default the model's own, or else one.
            hop: The seconds from one window to the next. By default the model's own, or `window`.
            smoothing: How many windows' lengths a class usually lasts. 0 turns smoothing off.
        """
        record, cepstrum = self._taught().provenance, self._front_end()
        window = record.table.get("window", 1) if window is None else window
        hop = record.table.get("hop", window) if hop is None else hop
        seconds = checked_positive("window", window), checked_positive("hop", hop)
        size, stride = sounds.steps_of(*seconds, cepstrum.rate)
        return _SoundStream(self, size * cepstrum.step, stride * cepstrum.step, smoothing)

    def usual_ranges(self) -> None:
        """Gives None, since a sound has no channels to measure."""
        self._taught()

    def has_features_of(self, other: Classifier) -> bool:
        return super().has_features_of(other) and getattr(other, "rate_", None) == self.rate_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.string = False, True
        return tags

    def _read(self, X: Any, learned: Learned | None) -> Sequences:
        if learned is None:
            self.rate_, self.n_features_in_ = sounds.checked_rate(self.rate), COEFFICIENTS
        X, cepstrum = plain(X), self._front_end()
        is_one_waveform = getattr(X, "ndim", 0) == 1 and X.dtype.kind in "fiu"
        listed = [X] if is_one_waveform or isinstance(X, str | os.PathLike) else X
        frames = [cepstrum(self._waveform(sound, index)) for index, sound in enumerate(listed)]
        if not frames:
            raise ValueError("X must hold at least one sound")
        lengths = torch.tensor([*map(len, frames)])
        return Sequences(torch.cat(frames), lengths, torch.zeros_like(lengths))

    def _waveform(self, sound: Any, index: int) -> torch.Tensor:
        if isinstance(sound, str | os.PathLike):
            return torch.tensor(sounds.read_sound(sound, self.rate_)[0])
        with reading(f"sound {index}"):
            return torch.tensor(sounds.checked_waveform(plain(sound), self.rate_).copy())

    def _front_end(self) -> Cepstrum:
        if self.rate != self.rate_:
            raise ValueError(
                f"the model has the rate {self.rate_}, not {self.rate}; fit starts afresh"
            )
        step = sounds.step_of(self.rate_)
        return Cepstrum(self.rate_, step, sounds.STEPS_IN_FRAME * step)

    def _untaught(self, samples: Samples, seed: int) -> Model:
        count = checked_count("features", self.features)
        return Model.blank(SoundFeatures.drawn(seed, COEFFICIENTS, _LENGTH, count))

    def _answers(self, X: Any, learned: Learned, with_novelty: bool) -> tuple[Array, Array]:
        with working_on_cpu():
            samples, longest = self._read(X, learned), learned.provenance.longest or 0
            if count := int((samples.lengths > 2 * longest).sum()):
                warnings.warn(
                    f"{count:,} sounds are over twice as long as the longest in training. Their "
                    "labels are unreliable, so cut them into windows.",
                    RuntimeWarning,
                    stacklevel=3,
                )
            return learned.answers(samples, with_novelty)

    def _alike(self, other: Any) -> Learned:
        if getattr(other, "rate_", self.rate_) != self.rate_:
            raise ValueError(f"the models have unlike rates, of {self.rate_} and {other.rate_} Hz")
        return super()._alike(other)

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"Channels": None, "Rate": f"{self.rate_} Hz"}

    def _metadata(self) -> dict[str, Any]:
        return super()._metadata() | {"rate": self.rate_}

    def _state(self) -> dict[str, Any]:
        state = super()._state()
        state["parameters"]["rate"] = self.rate_
        return state

    @classmethod
    def _of(cls, learned: Learned, **parameters: Any) -> "SoundClassifier":
        self = super()._of(learned, **parameters)
        self.rate_ = self.rate
        return self


class _SoundStream(Stream):
    _width = 1

    def _checked(self, frames: Any) -> Array:
        with reading("a part of the stream"):
            return sounds.mono(np.atleast_1d(plain(frames)))[:, None]

    def _as_input(self, window: Array) -> Array:
        return window.T
