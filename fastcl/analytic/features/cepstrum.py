"""A waveform's frames of mel-frequency cepstral coefficients (Davis and Mermelstein, 1980).

Stored classifiers have learned such frames, so the numbers here must never change.
"""

import dataclasses
import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastcl._devices import cpu_by_default

COEFFICIENTS = 13
# The quietest frame shows the background. A steady sound is all background, hence the limit.
ABOVE_BACKGROUND, MOST_BACKGROUND = 4.0, 0.03
RIPPLE = 3e-3  # In silence or a pure tone, the features would otherwise magnify the rounding.
SILENCE = 1e-14  # Its power, so that nothing is divided by 0.

# Chosen on the recordings that bench/sounds.py reads.
BANDS = 64
HALF_TIME = 5e-3  # A frame at this share of the loudest takes half of its time,
LEAST_TIME = 1 / 8  # and this much more.
FLOOR = 3e-5  # of a sound's loudest band. What lies below is a codec's or a microphone's own noise.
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
        places = mels / mels[-1] * (BANDS + 1)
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
    def speeds(self) -> Tensor:
        """[COEFFICIENTS]: of each one's ripple, in radians a frame."""
        return torch.arange(1, COEFFICIENTS + 1, dtype=torch.float64) / 8

    def __call__(self, waveform: Tensor) -> Tensor:
        """[frames, COEFFICIENTS], in float64. Neither the volume nor silence around it matters."""
        frames = waveform.unfold(0, self.size, self.step)
        powers = torch.cat([self._powers(part) for part in frames.split(_FRAMES_AT_ONCE)])
        powers = powers[_loud_span(powers.sum(1))]
        cepstra = (powers / (powers.max() + SILENCE) + FLOOR).log() @ self.cosines
        cepstra = _squeezed(cepstra, powers.sum(1))
        return cepstra + RIPPLE * torch.sin(torch.arange(len(cepstra))[:, None] * self.speeds)

    def spectra(self, frames: Tensor) -> Tensor:
        """Of `frames` [n, size], without a microphone's offset. It is linear."""
        offsets = frames.double() @ self.window
        return torch.fft.rfft((frames - offsets[:, None]) * self.window)

    def _powers(self, frames: Tensor) -> Tensor:
        return self.spectra(frames).abs().square() @ self.bands


def _loud_span(totals: Tensor) -> slice:
    background = (ABOVE_BACKGROUND * totals.min()).minimum(MOST_BACKGROUND * totals.max())
    loud = (totals >= QUIET * totals.max() + background).nonzero()
    return slice(int(loud[0]), int(loud[-1]) + 1)


def _squeezed(frames: Tensor, totals: Tensor) -> Tensor:
    """Quiet frames take less time, so that a breath or an echo does not shift the rest.

    Each frame is shared between the two new ones that it falls between.
    """
    times = LEAST_TIME + totals / (totals + HALF_TIME * totals.max() + SILENCE)
    places = (times.cumsum(0) - times[0])[:, None]
    before, share = places.long(), places.frac()
    weighed = times[:, None] * pad(frames, (0, 1), value=1)  # The last column sums the weights.
    sums = weighed.new_zeros(int(before[-1]) + 2, weighed.shape[1])
    sums.index_add_(0, before[:, 0], (1 - share) * weighed)
    sums.index_add_(0, before[:, 0] + 1, share * weighed)
    return sums[:-1, :-1] / sums[:-1, -1:]
