"""The cells of a table by column, and their numbers as people write them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from fastcl.data._labels import Array
from fastcl.data._layout import MISSING, NUMBER, Row
from fastcl.data.samples import DataError

_ROWS_AT_ONCE = 500  # More lists at once would keep the garbage collector busy.
_PLAIN = re.compile(r"[0-9eE+\-.\0]*")


class Block(NamedTuple):
    """Cells joined by NULs, which take a tenth of the memory of a list."""

    text: str
    name: str
    lines: Sequence[int] | Array

    def cells(self) -> list[str]:
        return self.text.split("\0")

    def fault(self, index: int, cause: str) -> DataError:
        return DataError(f"line {self.lines[index]}: {self.cells()[index]!r:.40} {cause}")


class Cells:
    def __init__(self, header: list[str], rows: Iterator[Row]) -> None:
        self.header, width = header, len(header)
        self.columns: list[list[Block]] = [[] for _ in header]
        while part := [*islice(rows, _ROWS_AT_ONCE)]:
            for line, row in part:
                if len(row) != width:
                    _check_width(line, row, width)
            lines = np.array([line for line, _ in part])
            texts = map("\0".join, zip(*(row for _, row in part), strict=False))
            for blocks, name, text in zip(self.columns, header, texts, strict=False):
                blocks.append(Block(text, name, lines))
        if not self.columns[0]:
            raise DataError("has no rows of data")
        self.lines = np.concatenate([block.lines for block in self.columns[0]])

    def __len__(self) -> int:
        return len(self.lines)

    def sample(self, column: int) -> list[str]:
        """A few thousand cells that are not missing, with those of its fullest stretch."""
        blocks, found = self.columns[column], []
        for block in sorted(blocks, key=lambda block: -len(block.text))[:: 1 + len(blocks) // 8]:
            found += [cell for cell in block.cells() if cell.lower() not in MISSING]
        return found

    def is_numeric(self, column: int) -> bool:
        """By most of its cells, so that one typing error does not turn a channel into text."""
        cells = self.sample(column)
        # An accountant's (1.5) or 1.5- is refused later, and must not pass as text.
        return 2 * sum(bool(NUMBER.fullmatch(cell.strip("()-"))) for cell in cells) > len(cells)

    def texts(self, column: int) -> Iterator[str]:
        return chain.from_iterable(block.cells() for block in self.columns[column])

    def texts_at(self, column: int, rows: Array) -> list[str]:
        wanted = {*rows.tolist()}
        found = {row: text for row, text in enumerate(self.texts(column)) if row in wanted}
        return [found[row] for row in rows.tolist()]

    def numbers(self, columns: list[int], mark: str) -> Array:
        """[rows, columns], with NaN for what is missing."""
        values = np.empty((len(self), len(columns)))
        for place, column in enumerate(columns):
            values[:, place] = np.concatenate([numbers_in(b, mark) for b in self.columns[column]])
        return values


def _check_width(line: int, row: list[str], width: int) -> None:
    if len(row) < width:
        raise DataError(f"line {line}: has {len(row)} cells, and the header {width}")
    for place, cell in enumerate(row[width:], width + 1):
        if cell.lower() not in MISSING:
            raise DataError(f"line {line}: has a value in column {place}, which has no name")


def numbers_in(block: Block, mark: str) -> Array:
    marks = {",": ".", ".": ""} if mark == "," else {",": ""}
    text = block.text
    if mark == "," or not _PLAIN.fullmatch(text):
        others = dict.fromkeys(" \xa0\u202f'\u2019", "") | {"\u2212": "-", "_": "?"}
        text = text.translate(str.maketrans(marks | others))
    cells = text.split("\0")
    try:
        values = np.fromiter(map(float, cells), float, len(cells))
    except ValueError:
        values = np.array([_number(block, index, cell) for index, cell in enumerate(cells)])
    if (is_infinite := np.isinf(values)).any():
        raise block.fault(int(is_infinite.argmax()), f"in {block.name} is infinite")
    return values


def _number(block: Block, index: int, cell: str) -> float:
    try:
        return np.nan if cell.lower() in MISSING else float(cell)
    except ValueError:
        raise block.fault(index, f"in {block.name} is not a number") from None


def decimal_mark(blocks: Iterable[Block], delimiter: str, given: str | None) -> str:
    """A mark that cannot be a separator of thousands settles it."""
    blocks = [*blocks]
    counts = {mark: sum(block.text.count(mark) for block in blocks) for mark in ".,"}
    if not given and not counts[","] and (delimiter != ";" or not counts["."]):
        return "."
    clear = {mark: _first(blocks, mark, is_clear=True) for mark in ".,"}
    mark = given or max(".,", key=lambda mark: bool(clear[mark]) * counts[mark])
    if not given and not clear[mark]:
        block, index = _first(blocks, ",") or _first(blocks, ".")  # type: ignore[misc]
        raise block.fault(
            index,
            "could have a decimal mark or a separator of thousands; name the decimal mark with "
            "--decimal",
        )
    if stray := clear[".,"[mark == "."]]:
        raise stray[0].fault(stray[1], f"is not a number with the decimal mark {mark!r}")
    return mark


def _first(blocks: list[Block], mark: str, is_clear: bool = False) -> tuple[Block, int] | None:
    """Where a cell has this mark, and if asked, where that cannot separate thousands."""
    thousands = re.compile(rf"[+\-\u2212]?[1-9]\d{{0,2}}(?:\{mark}\d{{3}})+(?:[^\d\{mark}]\d*)?")
    for block in (block for block in blocks if mark in block.text):
        for index, cell in enumerate(block.cells()):
            if mark in cell and not (is_clear and thousands.fullmatch(cell)):
                return block, index
    return None
