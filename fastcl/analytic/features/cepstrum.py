"""A waveform's frames of mel-frequency cepstral coefficients (Davis and Mermelstein, 1980).

Stored classifiers have learned such frames, so the numbers here must never change.
"""

import dataclasses
import math
from functools import cached_property

import torch
from torch import Tensor

from fastcl._devices import cpu_by_default

BANDS, COEFFICIENTS, LOWEST_HZ = 40, 13, 60
# The quietest frame shows the background. A steady sound is all background, hence the limit.
ABOVE_BACKGROUND, MOST_BACKGROUND = 4.0, 0.03
SILENCE = 1e-14  # Its power, so that nothing is divided by 0.

# Chosen with bench/sounds.py.
FLOOR = 1e-4  # of a sound's loudest band. What lies below is a codec's or a microphone's own noise.
QUIET = 1e-3  # of its loudest frame, over the background. Quieter frames at its ends are cut.
_LIFTER = 0.5  # Later coefficients are smaller, and this power of their number makes up for that.

_FRAMES_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Cepstrum:
    rate: int
    step: int  # the samples from one frame to the next
    size: int  # the samples in a frame

    @cached_property
    @cpu_by_default()
    def window(self) -> Tensor:
        """[size]. It adds up to 1, so that a tone's power does not depend on the rate."""
        window = torch.hann_window(self.size, dtype=torch.float64)
        return window / window.sum()

    @cached_property
    @cpu_by_default()
    def bands(self) -> Tensor:
        """[frequencies, BANDS]: triangles that are evenly spaced in mels."""
        frequencies = torch.fft.rfftfreq(self.size, 1 / self.rate, dtype=torch.float64)
        mels = torch.log1p(frequencies / 700)
        lowest = math.log1p(LOWEST_HZ / 700)
        places = (mels - lowest) / (mels[-1] - lowest) * (BANDS + 1)
        return (1 - (places[:, None] - torch.arange(1, BANDS + 1)).abs()).relu()

    @cached_property
    @cpu_by_default()
    def cosines(self) -> Tensor:
        """[BANDS, COEFFICIENTS]: the cosine transform."""
        places = (torch.arange(BANDS, dtype=torch.float64) + 0.5) / BANDS
        numbers = torch.arange(COEFFICIENTS, dtype=torch.float64)
        return torch.cos(math.pi * places[:, None] * numbers) * (1 + numbers) ** _LIFTER / BANDS

    @cached_property
    @cpu_by_default()
    def of_floor(self) -> Tensor:
        """[COEFFICIENTS]. They are added apart, so that silence leaves no trace of rounding."""
        return math.log(FLOOR) * torch.eye(COEFFICIENTS, dtype=torch.float64)[0]

    def __call__(self, waveform: Tensor) -> Tensor:
        """[frames, COEFFICIENTS], in float64. Neither the volume nor silence around it matters."""
        frames = waveform.unfold(0, self.size, self.step)
        powers = torch.cat([self._powers(part) for part in frames.split(_FRAMES_AT_ONCE)])
        totals = powers.sum(1)
        background = (ABOVE_BACKGROUND * totals.min()).minimum(MOST_BACKGROUND * totals.max())
        loud = (totals >= QUIET * totals.max() + background).nonzero()
        powers = powers[loud[0] : loud[-1] + 1]
        above_floor = (powers / (powers.max() + SILENCE) / FLOOR).log1p()
        return above_floor @ self.cosines + self.of_floor

    def _powers(self, frames: Tensor) -> Tensor:
        return torch.fft.rfft(frames * self.window).abs().square() @ self.bands
