"""`fastcl predict MODEL -`, for a model of texts."""

import io
import sys
from typing import Any

from fastcl._errors import SettingError
from fastcl.cli._notes import warnings_as_notes
from fastcl.cli._output import write_out
from fastcl.cli._teaching import texts_of
from fastcl.data import DataError
from fastcl.data.spreadsheets import as_csv


def predict_lines(
    classifier: Any, flags: dict[str, Any], with_novelty: bool, **smoothing: Any
) -> None:
    """Each line is a text, and is answered as soon as it has come."""
    encoding = flags.pop("encoding") or "utf-8-sig"
    if smoothing or any(flags.values()):
        raise SettingError("each line of standard input is one text, so only --encoding applies")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding=encoding, errors="strict")
    width = 5 if with_novelty else 4
    write_out(as_csv([["index", "text", "label", "probability", "novelty"][:width]]))
    try:
        for index, line in enumerate(sys.stdin):
            text = line.strip()
            write_out(as_csv([[index, text, *_answer(classifier, text)][:width]]))
    except UnicodeDecodeError:
        raise DataError(
            "standard input: is not in UTF-8; name its code page with --encoding"
        ) from None


def _answer(classifier: Any, text: str) -> tuple[Any, Any, Any]:
    """The label, the probability and the novelty."""
    if not text:
        return None, None, None
    with warnings_as_notes():
        (chances,), (novelty,) = classifier.answers([text])
    rounded = float(f"{novelty:.5g}")
    if classifier.max_novelty is not None and novelty > classifier.max_novelty:
        return None, None, rounded
    return texts_of(classifier.classes_)[chances.argmax()], round(float(chances.max()), 4), rounded
