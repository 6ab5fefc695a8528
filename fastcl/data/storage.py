"""Writes files whole or not at all, and reads back those that carry a format number."""

import contextlib
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch.utils.serialization import config

from fastcl._disk import sync_folder
from fastcl.data import DataError
from fastcl.data._files import LARGEST_ARCHIVE, check_size, reading


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` in one move, once it is safely on the disk.

    It gets the old file's mode before any content, and a symbolic link goes on pointing to it.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(draft_of(target.name, secrets.token_hex(4)))
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
        sync_folder(target.parent)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it.
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def draft_of(name: str, mark: str) -> str:
    return f".{name}.{mark}.part"


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def save_tensors(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    checksums = config.patch({"save.compute_crc32": True})  # type: ignore[attr-defined]
    with replacing(path) as file, checksums:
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
            content = torch.load(file, "cpu", weights_only=True, mmap=False) if is_whole else None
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
