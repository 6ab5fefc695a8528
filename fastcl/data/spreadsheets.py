"""Writes tables in which the user's text stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any


def as_csv(rows: Sequence[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(
        [_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet would run text that starts like a formula, but not after an apostrophe."""
    is_number = re.fullmatch(r"[+-]\d+(\.\d+)?", text)
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) and not is_number else text
