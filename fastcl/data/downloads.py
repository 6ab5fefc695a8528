"""Finds published data sets on disk, and downloads those that are not there."""

import dataclasses
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from fastcl._errors import one_line
from fastcl.data.samples import DataError


@dataclasses.dataclass(frozen=True)
class Download:
    url: str
    checksum: str | None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


_MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist"
_CIFAR = "https://www.cs.toronto.edu/~kriz"
DOWNLOADS = {
    "mnist": [
        Download(f"{_MNIST}/train-images-idx3-ubyte.gz", "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        Download(f"{_MNIST}/train-labels-idx1-ubyte.gz", "md5:d53e105ee54ea40749a09fcbcd1e9432"),
        Download(f"{_MNIST}/t10k-images-idx3-ubyte.gz", "md5:9fb629c4189551a2d022fa330f9573f3"),
        Download(f"{_MNIST}/t10k-labels-idx1-ubyte.gz", "md5:ec29112dd5afa0611ce80d1b7f02629c"),
    ],
    "cifar10": [
        Download(f"{_CIFAR}/cifar-10-binary.tar.gz", "md5:c32a1d4ab5d03f1284b67883e8d87530")
    ],
    "cifar100": [
        Download(f"{_CIFAR}/cifar-100-binary.tar.gz", "md5:03b5dce01913d631647c71ecec9e9cb8")
    ],
    "audioset": [
        Download(
            "https://storage.googleapis.com/us_audioset/youtube_corpus/v1/features/features.tar.gz",
            "sha256:cd95d500ab2422d4233cb822e25cf73033633e2068eab64d39024e85125cb760",
        )
    ],
    # No checksum is known for this one. The reader still checks gzip's own, and every digit.
    "strokes": [
        Download(
            "https://github.com/edwin-de-jong/mnist-digits-stroke-sequence-data/raw/master/"
            "sequences.tar.gz",
            None,
        )
    ],
}


def cache_folder() -> Path:
    import pooch

    return Path(os.environ.get("FASTCL_DATA") or pooch.os_cache("fastcl"))


def locate(name: str, patterns: Sequence[str], data: Path | None) -> Path:
    """The data set's file or folder: the first of `patterns` that matches, or else a download.

    `data` is that path itself, or a folder up to two levels above; by default the cache.
    """
    if data is not None and not data.is_dir():
        if data.is_file():
            return data
        raise DataError(f"{data}: no such file or folder")
    folder = cache_folder() if data is None else data
    for pattern in patterns:
        if folder.match(pattern):
            return folder
        for depth in ("", "*/", "*/*/"):
            if found := sorted(folder.glob(depth + pattern)):
                return found[0]
    return fetch(name, folder)


def fetch(name: str, folder: Path) -> Path:
    """Downloads the files that `folder` lacks, and returns the path of the first."""
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    missing = [file for file in DOWNLOADS[name] if not (folder / file.name).exists()]
    for position, file in enumerate(missing):
        if sys.stderr.isatty():
            print(f"Downloading {file.url}", file=sys.stderr)
        try:
            pooch.retrieve(
                file.url, file.checksum, file.name, folder, progressbar=sys.stderr.isatty()
            )
        except (OSError, ValueError) as error:  # The second is a wrong checksum.
            cause = "its checksum is wrong" if "hash" in str(error) else type(error).__name__
            if isinstance(error, PermissionError):
                cause = one_line(error)
            names = ", ".join(other.name for other in missing[position:])
            raise DataError(
                f"cannot download {file.url} ({cause}); put {names} in {folder}, "
                "or name another folder with --data"
            ) from None
    return folder / DOWNLOADS[name][0].name
