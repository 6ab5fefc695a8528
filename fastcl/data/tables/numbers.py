"""Numbers as people write them: with a decimal point or comma, and separators of thousands."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcl.data._labels import Array
from fastcl.data.samples import DataError
from fastcl.data.tables.cells import Column

_SEPARATORS = "^\\+|[, \xa0\u202f'\u2019]"
_FLOAT = r"(?i)^-?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"


def numbers_in(column: Column, mark: str | None) -> Array:
    """With NaN for what is missing."""
    texts = column.texts
    if column.is_missing.any():
        texts = pc.if_else(column.is_missing, "nan", texts)
    if mark == ",":
        texts = pc.replace_substring(texts, ".", "") if column.ever_has(".") else texts
        texts = pc.replace_substring(texts, ",", ".")
    try:
        values = np.asarray(texts.cast(pa.float64()))
    except pa.ArrowInvalid:
        texts = pc.replace_substring_regex(texts, _SEPARATORS, "")
        texts = pc.replace_substring(texts, "\u2212", "-")
        is_text = ~np.asarray(pc.match_substring_regex(texts, _FLOAT))
        if is_text.any():
            raise column.fault(is_text, f"in {column.name} is not a number") from None
        values = np.asarray(texts.cast(pa.float64()))
    if np.isinf(values).any():
        raise column.fault(np.isinf(values), f"in {column.name} is infinite")
    return values


def decimal_mark(columns: Sequence[Column], delimiter: str, given: str | None) -> str | None:
    """One that cannot be a separator of thousands settles it. None if no cell has any."""
    present = [mark for mark in ".," if any(column.ever_has(mark) for column in columns)]
    if not present:
        return given
    if present == [given] or (present == ["."] and not given and delimiter != ";"):
        return present[0]
    if len(present) == 1 and not given:  # A few cells usually show that it is no separator.
        cells = (cell for column in columns for cell in column.sample if present[0] in cell)
        if not all(re.match(_thousands(present[0]), cell) for cell in cells):
            return present[0]

    decimals = {mark: [_has_decimal(column, mark) for column in columns] for mark in ".,"}
    counts = {mark: sum(found.sum() for found in decimals[mark]) for mark in ".,"}
    if not given and not any(counts.values()):
        unclear = present[-1]
        column = next(column for column in columns if column.has(unclear).any())
        cause = "could have a decimal mark or a separator of thousands"
        fault = column.fault(column.has(unclear), cause)
        raise DataError(f"{fault}; name the decimal mark with --decimal")

    mark = given or max(".,", key=counts.__getitem__)
    for column, is_stray in zip(columns, decimals["." if mark == "," else ","], strict=True):
        if is_stray.any():
            raise column.fault(is_stray, f"is not a number with the decimal mark {mark!r}")
    return mark


def _has_decimal(column: Column, mark: str) -> Array:
    """Whether each cell has this mark, in a place where it cannot separate thousands."""
    has_mark = column.has(mark)
    if not has_mark.any():
        return has_mark
    return has_mark & ~np.asarray(pc.match_substring_regex(column.texts, _thousands(mark)))


def _thousands(mark: str) -> str:
    return f"^[+\\-\u2212]?[1-9]\\d{{0,2}}([{mark}]\\d{{3}})+([^\\d{mark}]\\d*)?$"
