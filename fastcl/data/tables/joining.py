"""Files that cover the same instants: one for each sensor of a recording."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np

from fastcl.data._files import reading
from fastcl.data._labels import Array
from fastcl.data.notes import Note
from fastcl.data.rates import SAME_RATE
from fastcl.data.recordings import TableOptions
from fastcl.data.samples import DataError
from fastcl.data.tables import pace
from fastcl.data.tables.clocks import Clock
from fastcl.data.tables.table import Codes, Table

JOIN_HINT = "if they are the sensors of one recording, pass --join"
_SENSOR = re.compile(r"acc|accel\w*|gyr|gyro\w*|mag|magn\w*|gravity|orientation|baro\w*")
_BETWEEN_WORDS = re.compile(r"[\W_]+")


def check_apart(tables: Mapping[Path, Table]) -> None:
    """Refuses the files of one folder if two were recorded at once."""
    timed = [(path, table) for path, table in tables.items() if table.clock and not table.ids]
    timed.sort(key=lambda pair: _span(pair[1]))
    for (first, ours), (second, theirs) in pairwise(timed):
        if _are_at_once(ours, theirs, _name_two_sensors(first, second)):
            raise DataError(
                f"{first} and {second.name} cover the same instants; {JOIN_HINT}, and if they are "
                "separate samples, --no-join"
            )


def joined_table(tables: Mapping[Path, Table], options: TableOptions) -> Table:
    """It has the rows of the fastest sensor, for as long as all of them ran."""
    sensors = _wanted(_renamed(tables), options)
    if len(sensors) == 1:
        return sensors.popitem()[1]
    clocks = {}
    for path, table in sensors.items():
        with reading(path):
            clocks[path] = _one_recording(table)
    origin = min(clock.origin for clock in clocks.values())  # Since 1970, too few digits are left.
    times = {path: clock.origin - origin + clock.times for path, clock in clocks.items()}
    if len({clock.unit for clock in clocks.values()}) > 1:
        raise DataError(f"{next(iter(sensors)).parent}: only some of its clocks have a known unit")
    start = max(each.min() for each in times.values())
    end = min(each.max() for each in times.values())
    within = {path: np.flatnonzero((each >= start) & (each <= end)) for path, each in times.items()}
    most = max(map(len, within.values()))
    if most < 2:
        raise DataError(
            f"{next(iter(sensors)).parent}: its files share no time, so --join cannot make them "
            "one recording; give each recording a folder of its own"
        )

    leader = next(path for path, rows in within.items() if len(rows) * SAME_RATE >= most)
    table, instants = sensors[leader].take(within[leader]), times[leader][within[leader]]
    values = [
        table.values if path == leader else _at(instants, times[path], sensor.values)
        for path, sensor in sensors.items()
    ]
    labels = (_labels_at(instants, times[path], sensor) for path, sensor in sensors.items())
    notes = dict.fromkeys(note for sensor in sensors.values() for note in sensor.notes)
    return dataclasses.replace(
        table,
        channels=[channel for sensor in sensors.values() for channel in sensor.channels],
        values=np.concatenate(values, 1),
        labels=next(filter(None, labels), None),
        notes=(*notes, Note("The sensors were interpolated at the times of the fastest one.")),
    )


def _clock(table: Table) -> Clock:
    if table.clock is None:
        raise DataError("has no clock, which --join needs; name its column with --time")
    return table.clock


def _span(table: Table) -> tuple[float, float]:
    clock = _clock(table)
    return clock.origin + clock.times.min(), clock.origin + clock.times.max()


def _name_two_sensors(*paths: Path) -> bool:
    words = (_BETWEEN_WORDS.split(path.stem.casefold()) for path in paths)
    first, second = ({word[:3] for word in each if _SENSOR.fullmatch(word)} for each in words)
    return bool(first and second and first != second)


def _are_at_once(first: Table, second: Table, are_two_sensors: bool) -> bool:
    ours, theirs = _clock(first), _clock(second)
    if (ours.is_absolute and theirs.is_absolute) or are_two_sensors:
        (start, end), (other_start, other_end) = _span(first), _span(second)
        shared = min(end, other_end) - max(start, other_start)
        is_at_once = shared > min(end - start, other_end - other_start) / 2
    else:  # Each recording's clock may start at 0, but no two of them waver alike.
        wavers = len(np.unique(np.diff(ours.times).round(7))) > 10
        is_at_once = wavers and np.array_equal(ours.times, theirs.times)
    # A copy of a log, even of a shorter or a later part, is no other sensor.
    row = np.abs(ours.origin - theirs.origin + ours.times).argmin()
    return bool(is_at_once) and sorted(first.values[row]) != sorted(second.values[0])


def _renamed(tables: Mapping[Path, Table]) -> dict[Path, Table]:
    """Each channel is named after its file, less the words that all the files' names share."""
    words = {path: _BETWEEN_WORDS.split(path.stem) for path in tables}
    uses = Counter(word for of_file in words.values() for word in {*of_file})
    renamed = {}
    for path, table in tables.items():
        sensor = "_".join(word for word in words[path] if uses[word] < len(tables)) or path.stem
        channels = [f"{sensor}.{channel}" for channel in table.channels]
        renamed[path] = dataclasses.replace(table, channels=channels, names=None)
    return renamed


def _wanted(sensors: dict[Path, Table], options: TableOptions) -> dict[Path, Table]:
    """A sensor that is not read must not shorten the recording."""
    ignored = {name.casefold() for name in options.ignore or ()}
    wanted = {name.casefold() for name in options.channels or ()}

    def is_read(channel: str) -> bool:
        is_ignored = not ignored.isdisjoint([channel, channel.partition(".")[0]])
        return channel in wanted if wanted else not is_ignored

    kept = {}
    for path, table in sensors.items():
        if channels := [name for name in table.channels if is_read(name.casefold())]:
            kept[path] = table.with_channels(channels)
    if not kept:
        found = ", ".join(channel for table in sensors.values() for channel in table.channels)
        raise DataError(f"{next(iter(sensors)).parent}: has none of the channels, but {found}")
    return kept


def _one_recording(table: Table) -> Clock:
    clock = _clock(table)
    steps = np.diff(clock.times)
    if table.ids or (steps < -pace.RESTART * pace.usual_step(steps, None)).any():
        raise DataError("has ids or a clock that restarts, and --join takes one recording a folder")
    return clock


def _at(instants: Array, times: Array, values: Array) -> Array:
    """NaN where the sensor had paused."""
    order = times.argsort(kind="stable")
    times, values = times[order], values[order]
    steps = np.diff(times, prepend=np.nan)
    is_pause = pace.pauses(steps, pace.usual_step(steps, None))
    following = times.searchsorted(instants)
    result = np.column_stack([np.interp(instants, times, channel) for channel in values.T])
    result[is_pause[following] & (times[following] != instants)] = np.nan
    return result


def _labels_at(instants: Array, times: Array, table: Table) -> Codes | None:
    order = times.argsort(kind="stable")
    latest = order[times[order].searchsorted(instants, "right") - 1]
    return table.labels and table.labels.take(latest)
