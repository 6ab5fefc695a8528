"""Columns that count up in every recording, such as a row's number. They are no channels."""

from collections.abc import Sequence

import numpy as np

from fastcl.data._labels import Array
from fastcl.data.tables.timed import Timed

_FEWEST_RISES = 10


def counters_in(tables: Sequence[Timed]) -> list[str]:
    """Among the channels of the first table."""
    counters = []
    for name in tables[0].table.channels:
        rises = 0
        for timed in tables:
            names = [channel.casefold() for channel in timed.table.channels]
            if name.casefold() in names:
                found = _rises_of(timed, names.index(name.casefold()))
                if found is None:
                    break
                rises += found
        else:
            counters += [name] if rises >= _FEWEST_RISES else []
    return counters


def _rises_of(timed: Timed, channel: int) -> int | None:
    """None if it ever falls, except to wrap around, or stays level through a recording."""
    values = timed.table.values[timed.rows.source, channel]
    is_first = _is_first(timed)
    steps = np.where(is_first, np.nan, np.diff(values, prepend=np.nan))
    rises, falls = steps > 0, steps < 0
    if 10 * falls.sum() > rises.sum():
        return None
    if falls.any() and -steps[falls].max() < 0.9 * (np.nanmax(values) - np.nanmin(values)):
        return None
    recording = is_first.cumsum() - 1
    is_level = (np.bincount(recording, rises) == 0) & (np.bincount(recording) > _FEWEST_RISES)
    return None if is_level.any() else int(rises.sum())


def _is_first(timed: Timed) -> Array:
    """A column that rises under one label and rests under another tells the two apart."""
    labels, rows = timed.table.labels, timed.rows
    if labels is None:
        return rows.is_first
    return rows.is_first | (np.diff(labels.codes[rows.source], prepend=-1) != 0)
