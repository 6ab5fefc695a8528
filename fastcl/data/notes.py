"""What a reader tells its user, about what it had to decide or to leave out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Note(NamedTuple):
    text: str  # with a place for each count
    counts: tuple[int, ...] = ()

    def __str__(self) -> str:
        return self.text.format(*self.counts) if self.counts else self.text


def joined_notes(by_file: Mapping[str, Sequence[Note]]) -> list[Note]:
    """Like notes become one, with their counts added up. It names its files, unless all have it."""
    alike: dict[str, dict[str, Note]] = {}
    for file, notes in by_file.items():
        for note in notes:
            alike.setdefault(note.text, {})[file] = note
    joined = []
    for text, of_files in alike.items():
        totals = map(sum, zip(*(note.counts for note in of_files.values()), strict=True))
        subject = "" if len(of_files) == len(by_file) else f"{some_of([*of_files], 1)}: "
        joined.append(Note(f"{subject}{Note(text, tuple(totals))}"))
    return joined


def some_of(names: Sequence[object], most: int, between: str = ", ") -> str:
    """The first few, and how many more there are."""
    listed = between.join(map(str, names[:most]))
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed
