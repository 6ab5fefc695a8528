"""Finds the files of a folder, their classes, and the split that each belongs to."""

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


class Entry(NamedTuple):
    path: Path
    label: str | None = None  # from its folder, or from a listing
    spans: tuple[Span, ...] = ()  # labels for stretches of its rows, from a listing
    is_named: bool = True  # A file that was only found in a folder may turn out to be notes.


def entries_of(paths: Sequence[Path], split: Split) -> tuple[list[Entry], list[Note]]:
    entries, notes, listing = list[Entry](), list[Note](), Listing()
    for path in paths:
        if path.is_dir():
            entries += _entries_in(path, split, listing, notes)
        else:
            entries.append(_listed(Entry(path), listing))
    return [*{entry.path: entry for entry in entries}.values()], notes


def has_test_split(folder: Path) -> bool:
    files = _readable(folder, _files_in(folder))
    return _splits_of(folder, files, Listing()).keys() >= {"train", "test"}


def _entries_in(folder: Path, split: Split, listing: Listing, notes: list[Note]) -> list[Entry]:
    files = _files_in(folder)
    readable = _readable(folder, files)
    splits = _splits_of(folder, readable, listing)
    root, wanted = splits.get(split) or splits.get("train") or (folder, readable)
    of_other_split = {file for _, others in splits.values() for file in others} - {*wanted}
    if of_other_split and split == "test":
        notes.append(Note(f"The answers are for the test split of {folder} alone."))

    # Files beside the folders of the classes belong to none of them.
    wanted = [file for file in wanted if file.parent != root or listing.of(file)] or wanted
    unread = sorted({*files} - {*wanted} - of_other_split)
    if unread := [file for file in unread if file.name != LISTING]:
        notes.append(Note(f"{len(unread):,} files were not read: {some_of(unread, 3)}."))
    entries = []
    for file in wanted:
        label = None if file.parent == root else label_text(file.relative_to(root).parts[0])
        entries.append(_listed(Entry(file, label, is_named=False), listing))
    return entries


def _listed(entry: Entry, listing: Listing) -> Entry:
    if item := listing.of(entry.path):
        return entry._replace(label=item.label, spans=item.spans)
    return entry


def _splits_of(
    folder: Path, files: list[Path], listing: Listing
) -> dict[str, tuple[Path, list[Path]]]:
    """The root and the files of each. Beside `bus` and `car`, a folder `train` is a class."""
    below: dict[str, list[Path]] = {}
    for file in files:
        if file.parent != folder:
            below.setdefault(file.relative_to(folder).parts[0], []).append(file)
    splits = {}
    for name, found in below.items():
        if split := _SPLITS.get(name.casefold()):
            if split in splits:
                raise DataError(f"{folder}: has two folders for its {split} split; name one")
            splits[split] = folder / name, found
    others = {name.casefold() for name in below} - {*_SPLITS, *_VALIDATION}
    if "train" in splits and ("test" in splits or not others):
        return splits

    splits = {}
    for file in files:  # A listing may have both splits in one folder.
        if (item := listing.of(file)) and item.category in _SPLITS:
            splits.setdefault(_SPLITS[item.category], (folder, []))[1].append(file)
    return splits if len(splits) > 1 else {}


def _readable(folder: Path, files: list[Path]) -> list[Path]:
    if readable := [*filter(is_readable, files)]:
        return readable
    if not files:
        raise DataError(f"{folder}: holds no file")
    usual = Counter(file.suffix for file in files).most_common(1)[0][0]
    example = next(file for file in files if file.suffix == usual)
    raise DataError(f"{folder}: holds no file that can be read; {example} {refusal_of(example)}")


def _files_in(folder: Path) -> list[Path]:
    with reading(folder):
        return [*_files_below(folder, ())]


def _files_below(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Through links, but not in circles, and without what systems and Excel hide there."""
    if (real := folder.resolve()) in above:
        return
    for path in sorted(folder.iterdir()):
        if not path.name.startswith((".", "__MACOSX", "~$")):
            yield from _files_below(path, (*above, real)) if path.is_dir() else [path]
