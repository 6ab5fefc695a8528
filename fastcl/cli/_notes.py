"""What a command says beside its results."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence

_MOST_NOTES = 12


def note(text: object) -> None:
    print(f"Note: {text}", file=sys.stderr)


def notes(texts: Sequence[object]) -> None:
    for text in texts[:_MOST_NOTES]:
        note(text)
    if more := len(texts[_MOST_NOTES:]):
        note(f"There are {more:,} more notes, such as: {texts[-1]}")


@contextlib.contextmanager
def warnings_as_notes() -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    notes([*dict.fromkeys(str(warning.message) for warning in caught or ())])
