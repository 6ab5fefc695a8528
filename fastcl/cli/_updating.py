"""How a command changes a model's file."""

import contextlib
import glob
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from fastcl._errors import SettingError, one_line
from fastcl.cli._notes import note
from fastcl.data import DataError
from fastcl.data.storage import draft_of


@contextlib.contextmanager
def updating(model: Path) -> Iterator[None]:
    """One command at a time. It goes on to save even if no one reads what it prints."""
    if model.is_dir():
        raise SettingError(f"{model} is a folder; name the model's file")
    path = model.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    out, err = _Unread(sys.stdout), _Unread(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            lock.acquire(timeout=0)
        except Timeout:
            note(f"Another command is updating {model}, so this one waits.")
            lock.acquire()
        try:
            for draft in path.parent.glob(draft_of(glob.escape(path.name), 8 * "?")):
                draft.unlink()  # A command that was killed left it.
            yield
        except ValueError as error:
            raise DataError(one_line(error)) from None
        finally:
            lock.release()


def save(classifier: Any, model: Path, *lines: str) -> None:
    classifier.save(model)
    print(*lines, f"Saved {model}, which knows {len(classifier.classes_):,} classes.", sep="\n")


class _Unread:
    """A stream whose reader may have gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with contextlib.suppress(BrokenPipeError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
