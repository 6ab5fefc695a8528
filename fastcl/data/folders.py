"""Finds the files of a folder, their classes, and the split that each belongs to."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from fastcl.data._files import reading
from fastcl.data._labels import label_text
from fastcl.data.edge_impulse import LISTING, Listing, Span
from fastcl.data.kinds import is_readable, refusal_of
from fastcl.data.notes import Note, some_of
from fastcl.data.samples import DataError

Split = Literal["train", "test"]
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_VALIDATION = {"val", "valid", "validation", "dev"}
_SPLIT_IN_NAME = re.compile(r"(?:^|[\W_])(train|training|test|testing)$", re.IGNORECASE)
_Files = dict[
    Path, tuple[str, ...]
]  # each with the folders above it, of which the first is its class


class Entry(NamedTuple):
    path: Path
    label: str | None = None  # from its folder, or from a listing
    spans: tuple[Span, ...] = ()  # labels for stretches of its rows, from a listing
    is_named: bool = True  # A file that was only found in a folder may turn out to be notes.


def entries_of(
    paths: Sequence[Path], split: Split, medium: str | None = None
) -> tuple[list[Entry], list[Note]]:
    entries, notes, listing = list[Entry](), list[Note](), Listing()
    for path in paths:
        if path.is_dir():
            entries += _entries_in(path, split, medium, listing, notes)
        else:
            entries.append(_listed(Entry(path), listing))
    return [*{entry.path: entry for entry in entries}.values()], notes


def has_test_split(folder: Path, medium: str | None) -> bool:
    files = _readable(folder, files_in(folder), medium)
    return _splits_of(folder, files, Listing()).keys() >= {"train", "test"}


def _entries_in(
    folder: Path, split: Split, medium: str | None, listing: Listing, notes: list[Note]
) -> list[Entry]:
    files = files_in(folder)
    readable = _readable(folder, files, medium)
    splits = _splits_of(folder, readable, listing)
    everything = {file: _folders_of(file, folder) for file in readable}
    wanted = splits.get(split) or next(iter(splits.values()), everything)
    of_other_split = {file for others in splits.values() for file in others} - {*wanted}
    if of_other_split and split == "test":
        notes.append(Note(f"The answers are for the test split of {folder} alone."))

    # Files beside the folders of the classes belong to none of them.
    wanted = {file: above for file, above in wanted.items() if above or listing.of(file)} or wanted
    unread = [file for file in files if file not in wanted and file not in of_other_split]
    if unread := [file for file in unread if file.name != LISTING]:
        notes.append(Note(f"{len(unread):,} files were not read: {some_of(unread, 3)}."))
    return [
        _listed(Entry(file, label_text(above[0]) if above else None, is_named=False), listing)
        for file, above in wanted.items()
    ]


def _listed(entry: Entry, listing: Listing) -> Entry:
    if item := listing.of(entry.path):
        return entry._replace(label=item.label, spans=item.spans)
    return entry


def _folders_of(file: Path, folder: Path) -> tuple[str, ...]:
    return file.parent.relative_to(folder).parts


def _splits_of(folder: Path, files: list[Path], listing: Listing) -> dict[str, _Files]:
    """They may be folders above the classes or just below them, listed, or a pair of files."""
    above = {file: _folders_of(file, folder) for file in files}
    for depth in 0, 1:
        if splits := _split_by_folders(above, depth):
            return splits
    for file in files:
        item = listing.of(file)
        ending = None if above[file] else _SPLIT_IN_NAME.search(file.stem)
        name = item.category if item else ending[1].casefold() if ending else ""
        if name in _SPLITS:
            splits.setdefault(_SPLITS[name], {})[file] = above[file]
    is_whole = len(splits) > 1 and not any(above[file] for file in files if not listing.of(file))
    return splits if is_whole else {}


def _split_by_folders(files: _Files, depth: int) -> dict[str, _Files]:
    """Beside `bus` and `car`, a folder `train` is a class."""
    deep = {file: above for file, above in files.items() if len(above) > depth}
    names = {_SPLITS.get(name := above[depth].casefold(), name) for above in deep.values()}
    has_both = names >= {"train", "test"}
    if not (has_both or (depth == 0 and names <= {"train", "test", *_VALIDATION})):
        return {}
    # One folder around everything, as an archive unpacks to, is no class.
    has_wrapper = len({above[:depth] for above in deep.values()}) == 1
    splits: dict[str, _Files] = {}
    for file, above in deep.items():
        if split := _SPLITS.get(above[depth].casefold()):
            outer, inner = above[:depth], above[depth + 1 :]
            splits.setdefault(split, {})[file] = inner if has_wrapper and inner else outer + inner
    return splits


def _readable(folder: Path, files: list[Path], medium: str | None) -> list[Path]:
    if readable := [file for file in files if is_readable(file, medium)]:
        return readable
    if not files:
        raise DataError(f"{folder}: holds no file")
    usual = Counter(file.suffix for file in files).most_common(1)[0][0]
    example = next(file for file in files if file.suffix == usual)
    refusal = refusal_of(example, medium)
    raise DataError(f"{folder}: holds no file that can be read; {example} {refusal}")


def files_in(folder: Path) -> list[Path]:
    with reading(folder):
        return [*_files_below(folder, ())]


def _files_below(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Through links, but not in circles, and without what systems and Excel hide there."""
    if (real := folder.resolve()) in above:
        return
    for path in sorted(folder.iterdir()):
        if not path.name.startswith((".", "__MACOSX", "~$")):
            yield from _files_below(path, (*above, real)) if path.is_dir() else [path]
