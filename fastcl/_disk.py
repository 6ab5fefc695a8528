"""Makes what was written outlast a power cut, and replaces a folder whole."""

import contextlib
import os
import shutil
from pathlib import Path


def sync_folder(folder: Path) -> None:
    """A file's new name is safe only once its folder is. Some file systems cannot sync one."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_folder(draft: Path, folder: Path) -> None:
    """No move replaces a full folder, so the old one first steps aside. See `current_folder`."""
    aside = _aside_of(folder)
    sync_folder(draft)
    if folder.exists():
        shutil.copymode(folder, draft)
        shutil.rmtree(aside, ignore_errors=True)
        folder.rename(aside)
    draft.rename(folder)
    sync_folder(folder.parent)
    shutil.rmtree(aside, ignore_errors=True)


def current_folder(folder: Path) -> Path:
    """`folder`, or its last content if a process died between the moves of `replace_folder`."""
    aside = _aside_of(folder)
    return aside if aside.is_dir() and not folder.exists() else folder


def _aside_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")
