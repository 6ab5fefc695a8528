"""Tensors in a folder of `torch.distributed.checkpoint`, which loses nothing and runs nothing."""

import contextlib
import importlib
import os
import pickle
import re
import secrets
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastcl._disk import current_folder, replace_folder
from fastcl._ranks import Ranks

FIRST_ENTRY = "rank 0"  # Every checkpoint of a strategy has it.
_INDEX = ".metadata"
_PART = re.compile(r"__\d+_\d+\.distcp")
_INDEX_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if type(value) is torch.dtype)},
}


def save(folder: Path, entries: dict[str, Tensor], ranks: Ranks) -> None:
    """Collective. It writes beside `folder`, which then gives way in one piece."""
    folder, is_first = Path(os.path.realpath(folder)), ranks.rank == 0
    draft = Path(ranks.from_first(ranks.together(lambda: _new_draft(folder) if is_first else "")))
    try:
        ranks.meet()
        with _quietly(), ranks.on_own_device():
            alone = ranks.size == 1
            library().save(entries, checkpoint_id=draft, process_group=ranks.group, no_dist=alone)
        ranks.together(lambda: replace_folder(draft, folder) if is_first else None)
    except library().CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise OSError(f"{folder} could not be written, and is as it was: {cause}") from error
    finally:
        if is_first:
            shutil.rmtree(draft, ignore_errors=True)


class Reader:
    """Torch's own reader would unpickle anything that it found in the index."""

    def __init__(self, folder: Path) -> None:
        folder = current_folder(Path(os.path.realpath(folder)))
        with open(folder / _INDEX, "rb") as file:
            index = _IndexUnpickler(file).load()
        self._stored = index.state_dict_metadata
        self._reader = library().FileSystemReader(folder)
        self._reader.read_metadata = lambda *_, **__: index

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def empty_like(self, name: str, device: str) -> Tensor:
        stored = self._stored[name]
        return torch.empty(stored.size, dtype=stored.properties.dtype, device=device)

    def fill(self, entries: dict[str, Tensor]) -> None:
        if not all(type(self._stored[name]) is library().TensorStorageMetadata for name in entries):
            raise TypeError("an entry is no tensor")  # Torch would unpickle it.
        with _quietly():
            library().load(entries, storage_reader=self._reader, no_dist=True)


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name in ("PosixPath", "WindowsPath"):
            return lambda *parts: os.path.join(*parts)  # It notes where it was written.
        if name not in _INDEX_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"the index names {module}.{name}")
        return super().find_class(module, name)


def _new_draft(folder: Path) -> str:
    if folder.exists() and any(folder.iterdir()) and not _is_only_a_checkpoint(folder):
        raise ValueError(
            f"{folder} holds files that are not from save_checkpoint; give the strategy a folder "
            f"of its own, such as {folder / 'strategy'}"
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.part")
    draft.mkdir()
    return str(draft)


def _is_only_a_checkpoint(folder: Path) -> bool:
    if not all(path.name == _INDEX or _PART.fullmatch(path.name) for path in folder.iterdir()):
        return False
    with contextlib.suppress(Exception):  # Another's index may hold anything.
        return FIRST_ENTRY in Reader(folder)
    return False


def library() -> Any:
    """It takes a second to import."""
    return importlib.import_module("torch.distributed.checkpoint")


def _quietly() -> warnings.catch_warnings:
    """Torch warns of working in one process, even when asked to."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)
