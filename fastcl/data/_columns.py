"""Which columns of a table are its ids, its labels, its clocks and its channels."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from fastcl.data._cells import Cells, decimal_mark
from fastcl.data._clocks import Clock, find_clock, read_clock
from fastcl.data._labels import Array, label_order, label_text
from fastcl.data._layout import Layout, Row
from fastcl.data.recordings import TableOptions
from fastcl.data.samples import DataError

ROLES = "id", "time", "label"


def role_names(options: TableOptions) -> dict[str, str]:
    return {role: (getattr(options, role) or role).casefold() for role in ROLES}


class Columns:
    """`ids` and `labels` give each row's place in `id_names` and `label_names`."""

    def __init__(
        self, layout: Layout, header: list[str], rows: Iterator[Row], options: TableOptions
    ) -> None:
        self._delimiter, self._options, self.notes = layout.delimiter, options, layout.notes
        self.cells = Cells(header, rows)
        names = [name.casefold() for name in header]
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise DataError(f"has two columns called {repeated[0]!r}")
        self._places = {name: place for place, name in enumerate(names)}
        for role in options.required:
            for name in (options.ignore or ()) if role == "ignore" else [getattr(options, role)]:
                if name.casefold() not in self._places:
                    raise DataError(f"has no column {name!r}; it has {', '.join(header)}")
        self._ignored = {self._places.get(name.casefold()) for name in options.ignore or ()}
        self.roles = {
            role: self._places[name]
            for role, name in role_names(options).items()
            if name in self._places and self._places[name] not in self._ignored
        }
        self.ids, self.id_names = self._codes("id")
        self.labels, self.label_names = self._codes("label")
        if "id" in self.roles and "" in self.id_names:
            line = self.cells.lines[(self.ids == self.id_names.index("")).argmax()]
            raise DataError(f"line {line}: has no id")

        self.by_id = self.ids.argsort(kind="stable")
        pairs = np.stack([self.by_id[:-1], self.by_id[1:]])
        self.follows = pairs[:, self.ids[pairs[0]] == self.ids[pairs[1]]]
        self.clock, self.channels = self._clock_and_channels()
        blocks = (block for column in self.channels for block in self.cells.columns[column])
        self.mark = decimal_mark(blocks, layout.delimiter, options.decimal)

    def _codes(self, role: str) -> tuple[Array, list[str]]:
        """The names are sorted."""
        if role not in self.roles:
            return np.zeros(len(self.cells), np.int32), [""]
        seen: dict[str, int] = {}
        texts = self.cells.texts(self.roles[role])
        codes = np.fromiter((seen.setdefault(text, len(seen)) for text in texts), np.int32)
        names = sorted({*map(label_text, seen)}, key=label_order)
        places = {name: place for place, name in enumerate(names)}
        return np.array([places[label_text(text)] for text in seen], np.int32)[codes], names

    def _clock_and_channels(self) -> tuple[Clock | None, list[int]]:
        cells, header, wanted = self.cells, self.cells.header, self._options.channels
        if missing := [name for name in wanted or () if name.casefold() not in self._places]:
            raise DataError(
                f"lacks the channel {missing[0]!r}; the model reads {', '.join(wanted or ())}"
            )
        chosen = [self._places[name.casefold()] for name in wanted or ()]
        taken = {*self.roles.values(), *self._ignored, *chosen}
        others = [column for column in range(len(header)) if column not in taken]
        for column in others:
            if column and not header[column] and cells.sample(column):
                line = cells.lines[next(i for i, text in enumerate(cells.texts(column)) if text)]
                raise DataError(
                    f"line {line}: has a value in column {column + 1}, which has no name"
                )
        # Pandas writes its row numbers with no name, and then reads them as "Unnamed: 0".
        named = [column for column in others if header[column].casefold() not in ("", "unnamed: 0")]
        found = (find_clock(cells, column, self._delimiter, self.follows) for column in named)
        clocks = {clock.column: clock for clock in found if clock}
        if wanted is None:
            chosen = [c for c in named if c not in clocks and cells.is_numeric(c)]
        if not chosen:
            hint = ", but for clocks; name the channels with --channels" if clocks else ""
            raise DataError(f"has no column of numbers to read as a channel{hint}")

        if clocks:
            listed = ", ".join(header[column] for column in clocks)
            self.notes.append(f"These columns are clocks, and no channels: {listed}.")
        unread = sorted({*others} - {*chosen, *clocks})
        if unread := [header[c] or "the first" for c in unread if header[c] or cells.sample(c)]:  # type: ignore[misc]
            self.notes.append(f"These columns were not read: {', '.join(map(str, unread))}.")
        if "time" in self.roles:
            return read_clock(cells, self.roles["time"], self._delimiter), chosen
        readable = [clock._replace(other=None) for clock in clocks.values() if len(clock.times)]
        return max(readable, key=_merit, default=None), chosen


def _merit(clock: Clock) -> tuple[bool, int]:
    """A clock that tells seconds beats a counter, and a fine one beats a coarse one."""
    moves = int(np.count_nonzero(np.diff(clock.times)))
    return bool(clock.unit) and moves >= 10, moves
