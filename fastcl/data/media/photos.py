"""Opens a photo as a viewer shows it: upright, in RGB, and on white where it is transparent."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastcl._errors import needing, one_line
from fastcl.data._files import reading
from fastcl.data._labels import Array
from fastcl.data.samples import DataError

with needing("images", "reading photos"):
    from PIL import Image, ImageOps, UnidentifiedImageError

MOST_PIXELS = 120_000_000
# Pillow knows others, and would start Ghostscript for one of them.
_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF"
_CHANNELS = 1, 3, 4


def check_photo(photo: Any, name: object) -> None:
    """It is quick, since it reads only a file's header. `name` serves a photo that has no path."""
    with _opened(photo, name):
        pass


def read_photo(photo: Any, name: object) -> Image.Image:
    """From a path, a Pillow image or an array."""
    with _opened(photo, name) as image:
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
            depth = np.uint16 if upright.mode.startswith("I") else np.float32
            upright = _of_array(_narrowed(np.asarray(upright), depth))
        if upright.has_transparency_data:
            white = Image.new("RGBA", upright.size, "white")
            upright = Image.alpha_composite(white, upright.convert("RGBA"))
        return upright.convert("RGB")


@contextlib.contextmanager
def _opened(photo: Any, name: object) -> Iterator[Image.Image]:
    is_path = isinstance(photo, str | os.PathLike)
    with reading(photo if is_path else str(name)), contextlib.ExitStack() as stack:
        file = stack.enter_context(open(photo, "rb")) if is_path else None
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # They are on metadata.
        try:
            if file:
                image: Image.Image = Image.open(file, formats=_FORMATS)
            else:
                image = photo if isinstance(photo, Image.Image) else _of_array(np.asarray(photo))
            if not 0 < image.width * image.height <= MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
        except DataError:
            raise
        except Image.DecompressionBombError:
            raise DataError(f"must have from 1 to {MOST_PIXELS:,} pixels") from None
        except UnidentifiedImageError:
            raise DataError("is no photo, or a damaged one") from None
        except Exception as error:  # A decoder can raise nearly anything.
            raise DataError(f"is a damaged photo ({one_line(error)})") from None


def _of_array(pixels: Array) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and pixels.shape[0] in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)  # as torch has them
    is_photo = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)
    if not is_photo or pixels.dtype.kind not in "biuf":
        raise DataError(
            "must be a path, a Pillow image, or numbers [H, W] or [H, W, C] with 1, 3 or 4 "
            f"channels; got {pixels.dtype} {[*pixels.shape]}"
        )
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    if pixels.dtype.kind in "bf":
        pixels = (255 * _narrowed(pixels, np.float32)).round()
    elif pixels.dtype == np.uint16:
        pixels = (pixels / np.float32(257)).round()
    return Image.fromarray(_narrowed(pixels, np.uint8))


def _narrowed(pixels: Array, dtype: Any) -> Array:
    """Each type has one value for white. Pixels on another scale are refused, not stretched."""
    white = 1 if dtype is np.float32 else np.iinfo(dtype).max
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise DataError(
            f"has pixels from {pixels.min():g} to {pixels.max():g}, and those of type "
            f"{pixels.dtype} must lie from 0 to {white}"
        )
    return pixels.astype(dtype, copy=False)
