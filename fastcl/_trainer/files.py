"""Where `ContinualTrainer` keeps a strategy's state, in and beside `Trainer`'s checkpoints."""

import shutil
from pathlib import Path
from typing import Any

from fastcl.data.storage import load_tensors, save_tensors, write_text
from fastcl.strategies import Strategy

_KIND, _FORMAT = "trainer checkpoint", 1
_PRIVATE = "_fastcl"  # `Trainer` uploads nothing whose name starts so.
_LATEST = "latest-checkpoint"
_SHARDS = "fastcl-task"
_FINISHED = "finished-task"


def save_state(checkpoint: Path, rank: int, state: dict[str, Any], is_uploaded: bool) -> None:
    """A checkpoint goes to the Hub whole, so the state then lies beside it: it may hold samples."""
    inside, beside = _files_of(checkpoint, rank)
    path, other = (beside, inside) if is_uploaded else (inside, beside)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_tensors(path, _KIND, _FORMAT, {"strategy": state})
    # An earlier run may have used this folder, and with more processes.
    for stale in checkpoint.glob("fastcl-rank*.pt") if is_uploaded else [other]:
        stale.unlink(missing_ok=True)
    for stale in _shard_folders(checkpoint) if rank == 0 else ():
        shutil.rmtree(stale)


def save_shards(checkpoint: Path, strategy: Strategy, is_uploaded: bool, is_first: bool) -> None:
    """The same for a sharded model. The folder's name says which task it is from."""
    place = _places_of(checkpoint)[is_uploaded]
    strategy.save_checkpoint(folder := place / f"{_SHARDS}{strategy.tasks_done}")
    if is_first:
        for stale in {*_shard_folders(checkpoint)} - {folder}:
            shutil.rmtree(stale)
        for stale in checkpoint.glob("fastcl-rank*.pt"):
            stale.unlink()


def save_finished(
    model_folder: Path, strategy: Strategy, rank: int, is_sharded: bool, is_uploaded: bool
) -> None:
    """The state after `end_task`, for the weights in `model_folder`."""
    folder = _finished_folders(model_folder)[is_uploaded]
    if is_sharded:
        strategy.save_checkpoint(folder / "shards")
        (folder / f"rank{rank}.pt").unlink(missing_ok=True)
        return
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(folder / f"rank{rank}.pt", _KIND, _FORMAT, {"strategy": strategy.state_dict()})
    if rank == 0:
        shutil.rmtree(folder / "shards", ignore_errors=True)


def load_finished(model_folder: Path, rank: int) -> dict[str, Any] | Path | None:
    """This rank's state, or a folder of shards, or None if no task was saved there."""
    folder = next(filter(Path.is_dir, _finished_folders(model_folder)), None)
    if folder is None or (folder / "shards").is_dir():
        return folder and folder / "shards"
    if not (path := folder / f"rank{rank}.pt").is_file():
        raise ValueError(f"{folder} has no {path.name}; use as many processes as saved it")
    return load_tensors(path, _KIND, _FORMAT)["strategy"]


def remove_finished(model_folder: Path) -> None:
    """It belongs to the weights that were there before."""
    for folder in filter(Path.is_dir, _finished_folders(model_folder)):
        shutil.rmtree(folder)


def find_shards(checkpoint: Path) -> tuple[Path, int] | None:
    """With the number of tasks that were done."""
    folder = next(iter(_shard_folders(checkpoint)), None)
    return (folder, int(folder.name.removeprefix(_SHARDS))) if folder else None


def load_state(checkpoint: Path, rank: int) -> dict[str, Any]:
    files = _files_of(checkpoint, rank)
    if (path := next(filter(Path.is_file, files), None)) is None:
        raise ValueError(
            f"{checkpoint} has no {files[0].name}; resume from a checkpoint that ContinualTrainer "
            f"wrote with as many processes, and without save_only_model. The Hub never gets that "
            f"file, which stays in {_PRIVATE} beside the checkpoint"
        )
    return load_tensors(path, _KIND, _FORMAT)["strategy"]


def mark_latest(run: Path, checkpoint_name: str) -> None:
    """Steps start anew with each task, so the highest is not the latest. "" stands for none."""
    (private := run / _PRIVATE).mkdir(exist_ok=True)
    write_text(private / _LATEST, checkpoint_name)
    for folder in filter(Path.is_dir, private.glob("checkpoint-*")):
        if not (run / folder.name).is_dir():  # `Trainer` has deleted its checkpoint.
            shutil.rmtree(folder)


def latest(run: Path) -> Path | None:
    """None if nothing was marked, as in a folder that fastcl 0.1 wrote."""
    if not (mark := run / _PRIVATE / _LATEST).is_file():
        return None
    if not (name := mark.read_text()):
        raise ValueError(
            f"the latest run in {run} wrote no checkpoint, and those there are from before it; "
            "start that task again, or pass the path of the checkpoint that you mean"
        )
    return run / name


def _places_of(checkpoint: Path) -> list[Path]:
    return [checkpoint, checkpoint.parent / _PRIVATE / checkpoint.name]


def _finished_folders(model_folder: Path) -> list[Path]:
    return [place / _PRIVATE / _FINISHED for place in _places_of(model_folder)]


def _files_of(checkpoint: Path, rank: int) -> list[Path]:
    return [place / f"fastcl-rank{rank}.pt" for place in _places_of(checkpoint)]


def _shard_folders(checkpoint: Path) -> list[Path]:
    return [folder for place in _places_of(checkpoint) for folder in place.glob(f"{_SHARDS}*")]
