"""Finds which rows of some files a model holds already, by its record of what it has learned.

A window is recognised wherever it lies, so another hop or a longer log changes nothing. Other
samples are recognised as the start of their class's rows in a file, to which more may be appended.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fastcl._stored import digests as stored
from fastcl.cli._digests import Digests
from fastcl.data._labels import Array
from fastcl.data.recordings import Recordings
from fastcl.estimators.provenance import SAMPLES, WINDOWS, Source


class Group(NamedTuple):
    """The samples of one label in one file."""

    label: str
    name: str  # of the file, with its class's folder
    samples: Array  # their indices


class File(NamedTuple):
    groups: list[Group]
    window: int  # 0 if its samples are not windows
    first: int  # Its rows lie from this frame to `end`, perhaps with a few of its neighbours'.
    end: int


class Found(NamedTuple):
    """Where the samples of a source lie among the frames."""

    source: Source
    starts: Array
    lengths: Array
    is_whole: bool  # whether they are all there
    copies: Array | None = None  # the starts of all windows that equal one of them


class Holdings:
    """The sources of a model, to be looked for in `data`, whose windows have this `hop`."""

    def __init__(self, sources: Iterable[Source], data: Recordings, hop: float) -> None:
        self._data, self._hop = data, hop
        self._by_digest: dict[int, list[Source]] = {}
        self._kinds: set[str] = set()
        for source in sources:
            self._index(source)

    def found_in(self, file: File) -> list[Found]:
        found = [*self._windows_in(file)] if file.window and WINDOWS in self._kinds else []
        for group in file.groups:
            found += self._samples_in(group) if not file.window and SAMPLES in self._kinds else []
            found += self._stored_in(group) if stored.KIND in self._kinds else []
        return found

    def held_samples(self, file: File, found: list[Found]) -> tuple[Array, Array]:
        """Those that are not to be learned, and those of them that are held only in part.

        A window may overlap those of its own hop, as it would have in one reading. Any other sample
        must have no row that is held.
        """
        samples = np.concatenate([group.samples for group in file.groups])
        starts, lengths = self._data.starts[samples] - file.first, self._data.lengths[samples]

        def held_rows(by: Iterable[Found]) -> Array:
            edges = np.zeros(file.end - file.first + 1, np.int64)
            for each in by:
                firsts = (each.starts if each.copies is None else each.copies) - file.first
                np.add.at(edges, firsts, 1)
                np.add.at(edges, firsts + (file.window or each.lengths), -1)
            before = np.concatenate([[0], (edges.cumsum() > 0).cumsum()])
            return before[starts + lengths] - before[starts]

        of_other_cuts = (each for each in found if each.source.hop != self._hop or not file.window)
        is_whole = held_rows(found) == lengths
        is_partly = ~is_whole & (held_rows(of_other_cuts) > 0)
        return samples[is_whole | is_partly], samples[is_partly]

    def add(self, file: File, group: Group, new: Array, weight: float) -> Source:
        """Records those samples of a group that are `new`."""
        starts, lengths = self._data.starts[new], self._data.lengths[new]
        if file.window:
            digests = torch.from_numpy(self._windows.of(starts, starts + lengths))
            source = Source(group.name, group.label, weight, WINDOWS, digests, hop=self._hop)
        else:
            digests = torch.from_numpy(self._running_digests(group)[-1:].copy())
            rows = int(self._data.lengths[group.samples].sum())
            earlier = rows - int(lengths.sum())
            source = Source(group.name, group.label, weight, SAMPLES, digests, rows, earlier)
        self._index(source)
        return source

    @cached_property
    def _windows(self) -> Digests:
        return Digests(self._data.frames)

    def _index(self, source: Source) -> None:
        self._kinds.add(source.kind)
        for digest in {*(source.telling_digests or source.digests.tolist())}:
            self._by_digest.setdefault(digest, []).append(source)

    def _sources_of(self, digests: Iterable[int], kind: str) -> list[Source]:
        every = (source for digest in digests for source in self._by_digest.get(digest, ()))
        return [*dict.fromkeys(source for source in every if source.kind == kind)]

    def _windows_in(self, file: File) -> Iterator[Found]:
        starts = np.arange(file.first, file.end - file.window + 1)
        digests = self._windows.of(starts, starts + file.window)
        distinct, firsts, copy_of = np.unique(digests, return_index=True, return_inverse=True)
        names = {group.name for group in file.groups}
        for source in self._sources_of(distinct.tolist(), WINDOWS):
            if source.telling_digests or source.file in names:
                places = distinct.searchsorted(source.digests.numpy()).clip(max=len(distinct) - 1)
                places = places[distinct[places] == source.digests.numpy()]
                lengths, copies = (
                    np.full(len(places), file.window),
                    starts[np.isin(copy_of, places)],
                )
                is_whole = len(places) == len(source.digests)
                yield Found(source, starts[firsts[places]], lengths, is_whole, copies)

    def _samples_in(self, group: Group) -> Iterator[Found]:
        lengths = self._data.lengths[group.samples]
        firsts = lengths.cumsum() - lengths
        for source in self._sources_of(self._running_digests(group).tolist(), SAMPLES):
            is_in = (firsts >= source.earlier_rows) & (firsts < source.rows)
            as_learned = np.minimum(lengths, source.rows - firsts)  # The last one may have grown.
            yield Found(source, self._data.starts[group.samples][is_in], as_learned[is_in], True)

    def _stored_in(self, group: Group) -> Iterator[Found]:
        running = stored.running_digests(group.label, self._data.series(group.samples))
        for count, digest in enumerate(running, 1):
            for source in self._sources_of([digest], stored.KIND):
                samples = group.samples[:count]
                yield Found(source, self._data.starts[samples], self._data.lengths[samples], True)

    def _running_digests(self, group: Group) -> Array:
        """Of the group's rows up to each one."""
        frames, lengths = self._data.series(group.samples), self._data.lengths[group.samples]
        is_start = np.zeros(lengths.sum(), bool)
        is_start[lengths.cumsum() - lengths] = True
        ends = np.arange(1, len(is_start) + 1)
        return Digests(np.concatenate(frames), is_start).of(0 * ends, ends)


def files_of(data: Recordings, first: Path) -> list[File]:
    paths = data.keys.get("file", len(data.labels) * [str(first)])
    by_path: dict[str, dict[str, list[int]]] = {}
    for index, (path, label) in enumerate(zip(paths, data.labels, strict=True)):
        by_path.setdefault(path, {}).setdefault(str(label), []).append(index)

    every = [np.concatenate([*labels.values()]) for labels in by_path.values()]
    firsts = [int(data.starts[samples].min()) for samples in every]
    ends = [int((data.starts[samples] + data.lengths[samples]).max()) for samples in every]
    spans = zip([0, *ends], [*firsts[1:], len(data.frames)], strict=False)
    files, are_windows = [], data.are_windows()
    for (path, labels), samples, span in zip(by_path.items(), every, spans, strict=True):
        groups = [Group(label, _name(path, label), np.array(own)) for label, own in labels.items()]
        is_cut = are_windows[samples[0]]
        files.append(File(groups, int(data.lengths[samples[0]]) if is_cut else 0, *span))
    return files


def as_recordings(data: Recordings, found: list[Found]) -> Recordings:
    """The samples as they were learned, with their labels of today."""
    return dataclasses.replace(
        data,
        starts=np.concatenate([each.starts for each in found]),
        lengths=np.concatenate([each.lengths for each in found]),
        labels=[each.source.label for each in found for _ in each.starts],
    )


def _name(path: str, label: str) -> str:
    parts = Path(path).parts
    return "/".join(parts[-2:] if Path(path).parent.name == label else parts[-1:])
