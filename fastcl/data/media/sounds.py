"""Opens a sound as one channel, at the rate that a model listens at."""

import os
import re
from typing import Any

import numpy as np
from scipy.signal import resample_poly

from fastcl._checks import checked_integer
from fastcl._errors import SettingError, needing, one_line
from fastcl.data._files import reading
from fastcl.data._labels import Array
from fastcl.data.samples import DataError

RATE = 16_000  # Hz
LOWEST_RATE, HIGHEST_RATE = 4_000, 384_000
MOST_SECONDS = 3600
STEPS_IN_FRAME = 3  # A spectrum is taken over so many steps, so no sound may be shorter.

_MOST_CHANNELS = 8
_BLOCK = 2**18  # samples
# Libsndfile reads what is left of a file that is cut short, and only logs the loss.
_LOST_DATA = re.compile(r"(?:data|SSND) *: (\d+) \(should be (\d+)\)")
_TORN_OGG = re.compile(r"lacks an end-of-stream bit.*Junk after the last page", re.DOTALL)
_UNKNOWN_SIZE = 0x7FFF_0000  # A recorder that cannot go back to its header writes at least this.


def step_of(rate: int) -> int:
    """The samples in a hundredth of a second. A sound is heard in such steps."""
    return rate // 100


def steps_of(window: float, hop: float, rate: int) -> tuple[int, int]:
    """A window and a hop in seconds, as whole steps."""
    shortest = STEPS_IN_FRAME / 100
    if not (shortest <= window <= MOST_SECONDS and 0.01 <= hop <= MOST_SECONDS):
        raise SettingError(
            f"a sound's window must be from {shortest} to {MOST_SECONDS:,} seconds, and its hop "
            f"from 0.01; got {window:g} and {hop:g}"
        )
    steps_in_second = rate / step_of(rate)
    return round(window * steps_in_second), round(hop * steps_in_second)


def checked_rate(rate: Any) -> int:
    if not LOWEST_RATE <= (whole := checked_integer("rate", rate)) <= HIGHEST_RATE:
        raise SettingError(f"rate must be from {LOWEST_RATE:,} to {HIGHEST_RATE:,} Hz, got {rate}")
    return whole


def read_sound(path: str | os.PathLike[str], rate: int) -> tuple[Array, int]:
    """Its waveform in float32 at `rate`, and the rate that the file has."""
    with needing("sound", "reading sounds"):
        import soundfile

    with reading(path), open(path, "rb") as file:
        try:
            with soundfile.SoundFile(file) as sound:
                waveform, file_rate = _whole(sound), sound.samplerate
        except soundfile.LibsndfileError as error:
            raise DataError(f"is no sound, or a damaged one ({error.error_string})") from None
        if file_rate != rate and len(waveform):
            waveform = resample_poly(waveform, rate, file_rate)
        return checked_waveform(waveform, rate), file_rate


def checked_waveform(samples: Any, rate: int) -> Array:
    waveform = mono(samples)
    shortest, seconds = STEPS_IN_FRAME * step_of(rate), len(waveform) / rate
    if len(waveform) < shortest or seconds > MOST_SECONDS:
        raise DataError(_wrong_duration(seconds))
    return waveform


def mono(samples: Any) -> Array:
    """[T] in float32, of [T] or [T, channels]. The range of an integer type is from -1 to 1."""
    try:
        x = np.asarray(samples)
    except ValueError as error:
        raise DataError(f"is no waveform ({one_line(error)})") from None
    if x.ndim == 2 and x.shape[0] <= _MOST_CHANNELS < x.shape[1]:
        x = x.T  # as torch has them
    is_waveform = x.ndim == 1 or (x.ndim == 2 and 0 < x.shape[1] <= _MOST_CHANNELS)
    if not is_waveform or not (x.dtype.kind == "f" or x.dtype in ("uint8", "int16", "int32")):
        raise DataError(
            f"must be [T], or [T, C] with at most {_MOST_CHANNELS} channels, in floats, uint8, "
            f"int16 or int32; got {x.dtype} {[*x.shape]}"
        )
    if x.dtype.kind != "f":
        half = 2.0 ** (8 * x.itemsize - 1)
        x = x / half - (x.dtype.kind == "u")
    if np.ma.is_masked(samples) or not np.isfinite(x).all():
        raise DataError("has samples that are masked, NaN or infinite")
    return (x if x.ndim == 1 else x.mean(1)).astype(np.float32, copy=False)


def _whole(sound: Any) -> Array:
    if sound.samplerate > HIGHEST_RATE:
        raise DataError(f"has a rate of {sound.samplerate:,} Hz, and the limit is {HIGHEST_RATE:,}")
    if sound.frames > MOST_SECONDS * sound.samplerate:
        raise DataError(_wrong_duration(sound.frames / sound.samplerate))
    blocks = [np.empty(0, np.float32)]
    while len(block := sound.read(_BLOCK, "float32", always_2d=True)):
        blocks.append(block.mean(1))
    waveform = np.concatenate(blocks)

    if _TORN_OGG.search(sound.extra_info):
        raise DataError("is cut short")
    lost = _LOST_DATA.search(sound.extra_info)
    promised, found = map(int, lost.groups()) if lost else (sound.frames, len(waveform))
    if found < 0.99 * promised and promised < _UNKNOWN_SIZE:  # An MP3's length is an estimate.
        raise DataError(f"is cut short: it has {found / promised:.0%} of what its header promises")
    return waveform


def _wrong_duration(seconds: float) -> str:
    shortest = STEPS_IN_FRAME / 100
    return f"lasts {seconds:,.3f} seconds, and must last from {shortest} to {MOST_SECONDS:,}"
