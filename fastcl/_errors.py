"""What is needed to refuse a setting. It imports no library, so that `--help` is quick."""

import contextlib
from collections.abc import Iterator


class SettingError(ValueError):
    """A run that cannot run as asked. The message is one line, and names the cause."""


class MissingExtra(ImportError):
    """The message says what to install."""


@contextlib.contextmanager
def needing(extra: str, work: str) -> Iterator[None]:
    """For the imports of an optional library."""
    try:
        yield
    except ImportError as error:
        raise MissingExtra(
            f"{work} needs an extra; in fastcl's source folder: pip install '.[{extra}]'"
        ) from error


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:200]
