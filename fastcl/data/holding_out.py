"""Chooses the samples to hold out, so that nothing that is scored was learned in part.

Windows of one recording are alike, and so are the takes of one file. Each class is held out in the
largest units of which it has two: files or ids, else recordings, else the tail of its recording.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from fastcl.data._labels import Array
from fastcl.data.notes import Note, some_of
from fastcl.data.recordings import Recordings
from fastcl.data.samples import DataError

FOLDS = 5
_ALWAYS_LEARNED, _IN_GAP, _TAIL = -1, -2, -3


class Folds(NamedTuple):
    splits: list[tuple[Array, Array]]  # the samples to learn and to score
    units: list[str]  # the name of what each sample was held out with
    held_out: str  # what kinds of unit those are
    notes: list[Note]


def folds_of(data: Recordings, count: int = FOLDS) -> Folds:
    """The first fold holds out some of every class that can be. They are always the same."""
    names, labels = np.unique(np.array(data.labels), return_inverse=True)
    if data.groups is not None:
        return _by_groups(data.groups, labels, names, count)

    units, is_open = units_of(data), np.ones(len(labels), bool)
    folds, kinds = np.full(len(labels), _ALWAYS_LEARNED), dict[str, list[str]]()
    levels = {
        "whole ids" if "id" in data.keys else "whole files": _numbered(units),
        "single samples"
        if data.recordings is None or data.items
        else "whole recordings": data.recording_numbers(),
    }
    for kind, level in levels.items():
        dealt = _dealt(level[is_open], labels[is_open], count)
        is_held = _folds_by_class(dealt, labels[is_open])[labels[is_open]] > 1
        held = np.flatnonzero(is_open)[is_held]
        folds[held], is_open[held] = dealt[is_held], False
        kinds[kind] = names[np.unique(labels[held])].tolist()

    with_tails, unscored = list[str](), list[str]()
    for label in np.unique(labels[is_open]):
        samples = np.flatnonzero(labels == label)
        folds[samples] = _tail_of(data.starts[samples], data.lengths[samples], count)
        (with_tails if (folds[samples] == _TAIL).any() else unscored).append(str(names[label]))
    kinds["the tails of recordings"] = with_tails

    remarks = {
        "have one recording, so its tail was held out, and a new one may be harder": with_tails,
        "have too little to hold out, and were not scored": unscored,
    }
    notes = [Note(f"These classes {text}: {some_of(of, 5)}.") for text, of in remarks.items() if of]
    held_out = " and ".join(kind for kind, classes in kinds.items() if classes)
    return Folds(_splits_of(folds), units, held_out, notes)


def splits_by_group(
    groups: Iterable[Hashable], labels: Iterable[Hashable], count: int
) -> list[tuple[Array, Array]]:
    """There must be two groups."""
    return _splits_of(_folds_of_groups(_numbered(groups), _numbered(labels), count))


def units_of(data: Recordings) -> list[str]:
    """Each sample's value under `--by`, or else its file and its id."""
    if data.groups is not None:
        return data.groups
    nothing = len(data.labels) * [None]
    pairs = zip(data.keys.get("file", nothing), data.keys.get("id", nothing), strict=True)
    return [", ".join(filter(None, [file, name and f"id {name}"])) for file, name in pairs]


def _by_groups(groups: list[str], labels: Array, names: Array, count: int) -> Folds:
    if len({*groups}) < 2:
        raise DataError(f"--by finds the one value {groups[0]!r}, so nothing can be held out")
    folds = _folds_of_groups(_numbered(groups), labels, count)
    notes = []
    if alone := names[_folds_by_class(folds, labels) < 2].tolist():
        text = "These classes lie in one fold, so they are scored without being learned"
        notes.append(Note(f"{text}: {some_of(alone, 5)}."))
    return Folds(_splits_of(folds), groups, "whole groups", notes)


def _folds_of_groups(groups: Array, labels: Array, count: int) -> Array:
    folds = _dealt(groups, labels, count)
    return folds if folds.any() else groups % count  # Each group may be the only one of its class.


def _numbered(names: Iterable[Hashable]) -> Array:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)


def _dealt(units: Array, labels: Array, count: int) -> Array:
    """Each sample's fold. A unit counts for its rarest class, whose units are dealt out in turn."""
    if not len(units):
        return units
    distinct, units = np.unique(units, return_inverse=True)
    classes = labels.max() + 1
    pairs = np.unique(units * classes + labels)
    rarity = np.bincount(pairs % classes, minlength=classes) * classes + np.arange(classes)
    rarest = np.full(len(distinct), rarity.max())
    np.minimum.at(rarest, units, rarity[labels])

    shuffled = np.random.RandomState(0).permutation(len(distinct))  # Its stream is frozen.
    order = shuffled[rarest[shuffled].argsort(kind="stable")]
    turns = np.arange(len(order)) - rarest[order].searchsorted(rarest[order])
    folds = np.empty(len(order), np.int64)
    folds[order] = turns % count
    return folds[units]


def _folds_by_class(folds: Array, labels: Array) -> Array:
    """In how many folds each class lies."""
    count = folds.max(initial=0) + 1
    return np.bincount(np.unique(labels * count + folds) // count)


def _tail_of(starts: Array, lengths: Array, count: int) -> Array:
    """The gap before the tail is as long as a window."""
    is_tail = np.arange(len(starts)) >= len(starts) - max(len(starts) // count, 1)
    is_learned = starts + 2 * lengths <= starts[is_tail][0]
    if not is_learned.any():
        return np.full(len(starts), _ALWAYS_LEARNED)
    return np.select([is_tail, is_learned], [_TAIL, _ALWAYS_LEARNED], _IN_GAP)


def _splits_of(folds: Array) -> list[tuple[Array, Array]]:
    """Tails are scored in the first fold, and are never learned."""
    splits = []
    for fold in range(max(folds.max(), 0) + 1):
        is_scored = (folds == fold) | ((folds == _TAIL) & (fold == 0))
        is_learned = (folds >= _ALWAYS_LEARNED) & (folds != fold)
        if is_scored.any():
            splits.append((np.flatnonzero(is_learned), np.flatnonzero(is_scored)))
    if not splits:
        raise DataError(
            "no class has two recordings, or one of three windows, so nothing can be held out; "
            "record more, or cut them with --window"
        )
    return splits
