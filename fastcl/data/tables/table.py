"""A table whose columns have their meanings, whatever kind of file it came from."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
import pyarrow.compute as pc

from fastcl.data._labels import Array, label_order, label_text
from fastcl.data.notes import Note
from fastcl.data.samples import DataError
from fastcl.data.tables.cells import Column
from fastcl.data.tables.clocks import Clock


class Codes(NamedTuple):
    """A column of few texts, such as labels. `codes` are places in the sorted `names`."""

    codes: Array
    names: list[str]

    @classmethod
    def of(cls, column: Column) -> Self:
        distinct = pc.unique(column.texts)
        texts = [*map(label_text, distinct.to_pylist())]
        names = sorted({*texts}, key=label_order)
        places = {name: place for place, name in enumerate(names)}
        codes = np.array([places[text] for text in texts], np.int32)
        return cls(codes[np.asarray(pc.index_in(column.texts, distinct))], names)

    def take(self, rows: Array) -> Self:
        return self._replace(codes=self.codes[rows])

    def at(self, rows: Array) -> list[str]:
        return [self.names[code] for code in self.codes[rows].tolist()]


@dataclasses.dataclass(frozen=True)
class Table:
    channels: list[str]
    values: Array  # [rows, channels], with NaN for what is missing
    lines: Array  # the number of each row's line
    breaks: Array  # whether an empty line parts each row from the one before
    clock: Clock | None = None
    ids: Codes | None = None
    labels: Codes | None = None
    groups: Codes | None = None  # the column of `--by`
    names: list[str] | None = None  # of all its columns, for a later file with no header
    notes: tuple[Note, ...] = ()

    def __len__(self) -> int:
        return len(self.values)

    def with_channels(self, wanted: list[str]) -> Self:
        """In that order, and in any letter case."""
        places = {name.casefold(): place for place, name in enumerate(self.channels)}
        for name in wanted:
            if name.casefold() not in places:
                raise DataError(f"lacks the channel {name!r}; the model reads {', '.join(wanted)}")
        order = [places[name.casefold()] for name in wanted]
        if order == [*range(len(self.channels))]:
            return self
        channels = [self.channels[place] for place in order]
        return dataclasses.replace(self, channels=channels, values=self.values[:, order])

    def take(self, rows: Array) -> Self:
        return dataclasses.replace(
            self,
            values=self.values[rows],
            lines=self.lines[rows],
            breaks=self.breaks[rows],
            clock=self.clock and self.clock.take(rows),
            ids=self.ids and self.ids.take(rows),
            labels=self.labels and self.labels.take(rows),
            groups=self.groups and self.groups.take(rows),
        )


def breaks_of(skipped: Array) -> Array:
    """Empty lines part two takes, unless as many stood above the last row, as in double spacing."""
    breaks = np.diff(skipped, prepend=0) > 0
    breaks[:2] = False
    return breaks
