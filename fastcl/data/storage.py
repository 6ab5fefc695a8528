"""Writes files whole or not at all, and reads back those that carry a format number."""

import contextlib
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch

from fastcl.data import DataError
from fastcl.data._files import LARGEST_ARCHIVE, check_size, reading


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` in one move, once it is safely on the disk."""
    draft = path.with_name(f".{path.name}.part")
    try:
        with open(draft, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it.
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def save_tensors(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        torch.save({"kind": kind, "format": version, **content}, file)


def load_tensors(path: Path, kind: str, version: int, **others: int | None) -> dict[str, Any]:
    """Loads tensors and plain values only, so that no code in the file can run.

    `others` are further kinds that will do, each with its latest format if that matters.
    """
    versions = {kind: version, **others}
    with reading(path), open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                check_size("it", sum(m.file_size for m in archive.infolist()), LARGEST_ARCHIVE)
                is_whole = archive.testzip() is None  # torch.load reads past a bad checksum.
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True) if is_whole else None
        except DataError:
            raise
        except Exception:  # A damaged archive or pickle can raise nearly anything.
            content = None
        if not isinstance(content, dict) or content.get("kind") not in [*versions]:
            raise DataError(f"is not a {kind} of fastcl, or a damaged one")
        if latest := versions[content["kind"]]:
            check_format(content, latest)
    return content


def check_format(content: Mapping[str, Any], version: int) -> None:
    found = content.get("format")
    if type(found) is not int or found < 1:
        raise DataError("has no format number, so it is not from fastcl")
    if found > version:
        raise DataError(
            f"has format {found}, and this fastcl reads up to {version}; upgrade fastcl"
        )
