"""What the readers of text files share: decoding, and the gaps in a series."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastcl.data._files import LARGEST_TEXT, check_size
from fastcl.data._labels import Array
from fastcl.data.notes import Note
from fastcl.data.samples import DataError

FILLED = "{:,} missing values were interpolated from their neighbours."


def read_text(path: Path, encoding: str | None = None) -> str:
    """A byte-order mark decides; without one it is `encoding`, or else UTF-8 or Windows-1252.

    Every line ends in a line feed.
    """
    from bs4 import UnicodeDammit  # Only text files need it.

    check_size("the file", path.stat().st_size, LARGEST_TEXT)
    # Latin-1 takes any bytes, so the library never asks a guesser that may be installed.
    encodings = [encoding] if encoding else ["utf-8", "cp1252"]
    decoded = UnicodeDammit(path.read_bytes() or b"\n", user_encodings=[*encodings, "l1"])
    if decoded.original_encoding == "l1" or "\0" in (text := decoded.unicode_markup or ""):
        raise DataError(
            f"is not text in {' or '.join(encodings)}; name its code page with --encoding"
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    return text.replace("\x1a", "") if "\x1a" in text else text


def lines_of(text: str) -> Iterator[str]:
    """One at a time. A list or a `StringIO` would take several times the memory."""
    content = io.BytesIO(text.encode(errors="backslashreplace"))
    return io.TextIOWrapper(content, "utf-8")


def without_gaps(series: Array) -> tuple[Array, int]:
    """`series` [T, D] with each NaN interpolated, and how many those were.

    Steps at the end in which every value is missing are padding, as in the UCR archive.
    """
    missing = np.isnan(series)
    if not missing.any():
        return series, 0
    if (empty := np.flatnonzero(missing.all(0))).size:
        raise DataError(f"has no value for dimension {empty[0] + 1}")
    end = np.flatnonzero(~missing.all(1))[-1] + 1
    steps, series, missing = np.arange(end), series[:end], missing[:end]
    columns = zip(series.T, missing.T, strict=True)
    filled = [
        np.where(gaps, np.interp(steps, steps[~gaps], own[~gaps]), own) for own, gaps in columns
    ]
    return np.stack(filled, 1), int(missing.sum())


def notes_on_gaps(count: int) -> tuple[Note, ...]:
    return (Note(FILLED, (count,)),) if count else ()
