"""Opens files that may be compressed, damaged or far larger than they look."""

import contextlib
import gzip
import os
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from fastcl._errors import one_line
from fastcl.data.samples import DataError

AnyPath = str | os.PathLike[str]

# Limits on unpacked sizes. CIFAR's largest file has 155 MB, and all of AudioSet 3 GB.
LARGEST_ARRAY = 2**32
LARGEST_TEXT = 2**30
LARGEST_MEMBER = 2**29
LARGEST_ARCHIVE = 2**34
_LARGEST_HEADER = 2**20
_CHUNK = 2**22


@contextlib.contextmanager
def reading(path: AnyPath) -> Iterator[None]:
    """Turns whatever goes wrong with a file into one line that starts with its name."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    except EOFError:
        raise DataError(f"{path}: is truncated") from None
    except (gzip.BadGzipFile, zlib.error, tarfile.TarError) as error:
        raise DataError(f"{path}: is truncated or damaged ({one_line(error)})") from None
    except OSError as error:
        raise DataError(f"{path}: {(error.strerror or 'cannot be read').lower()}") from None


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise DataError(f"{what} claims {size:,} bytes, and the limit is {limit:,}")


@contextlib.contextmanager
def unzipped(path: AnyPath) -> Iterator[Any]:
    """A binary stream of the file. Its first bytes say whether it is gzipped, not its name."""
    with open(path, "rb") as file:
        if file.peek(2)[:2] != b"\x1f\x8b":
            yield file
        else:
            with gzip.GzipFile(fileobj=file) as stream:
                yield stream


def read_up_to(stream: IO[bytes], size: int) -> bytearray:
    """Grows with the bytes that are really there, so a false size allocates nothing."""
    content = bytearray()
    while len(content) < size and (chunk := stream.read(min(_CHUNK, size - len(content)))):
        content += chunk
    return content


def members(path: AnyPath, wanted: Callable[[PurePosixPath], Any]) -> Iterator[tuple[str, bytes]]:
    """The name and content of each wanted file in a folder or a tar archive.

    An archive is read as a stream and never unpacked, so no name in it can reach the disk.
    """
    if Path(path).is_dir():
        for file in sorted(Path(path).rglob("*")):
            name = PurePosixPath(Path(path).resolve().name, *file.relative_to(path).parts)
            if not name.name.startswith("._") and wanted(name) and file.is_file():
                check_size(str(name), file.stat().st_size, LARGEST_MEMBER)
                yield str(name), file.read_bytes()
        return
    with unzipped(path) as stream:
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=_CheckedMember) as archive:
            for member in archive:
                name = PurePosixPath(member.name)
                check_size("the archive", member.offset_data + member.size, LARGEST_ARCHIVE)
                # macOS adds a "._" file for each file's metadata.
                if member.isfile() and not name.name.startswith("._") and wanted(name):
                    yield str(name), archive.extractfile(member).read()  # type: ignore[union-attr]
        # gzip's checksum comes after the archive's last block.
        if len(read_up_to(stream, _LARGEST_HEADER)) == _LARGEST_HEADER:
            raise DataError("is damaged: data follows the end of the archive")


class _CheckedMember(tarfile.TarInfo):
    """Refuses what tarfile would read whole or pass over in silence."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Any:
        if len(buf) < tarfile.BLOCKSIZE:
            raise DataError("is not a tar archive, or a truncated one")
        try:
            member = super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError:
            if any(buf):
                raise DataError("is not a tar archive, or a damaged one") from None
            raise  # A block of zeros is the proper end.
        limit = LARGEST_MEMBER if member.isfile() else _LARGEST_HEADER
        check_size(repr(member.name), member.size, limit)
        if member.name.startswith("/") or ".." in PurePosixPath(member.name).parts:
            raise DataError(f"the path {member.name!r} leads out of the archive")
        return member
