"""`save_checkpoint` loses nothing, and `load_checkpoint` runs nothing."""

import os
import pickle
import resource
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from strategy_cases import make_model, make_task

from fastcl.data.storage import write_text
from fastcl.strategies import EWC

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed")


@pytest.fixture
def ewc():
    strategy = EWC(make_model())
    strategy.end_task(make_task(0))
    return strategy


def tasks_in(folder):
    (strategy := EWC(make_model())).load_checkpoint(folder)
    return strategy.tasks_done


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["latest", "link"])
def test_an_earlier_checkpoint_is_replaced_whole(ewc, name, tmp_path):
    ewc.save_checkpoint(tmp_path / "latest")
    (tmp_path / "latest/__7_0.distcp").touch()  # as from a run on more ranks
    (tmp_path / "link").symlink_to("latest")
    ewc.end_task(make_task(1))
    ewc.save_checkpoint(tmp_path / name)
    assert tasks_in(tmp_path / "latest") == tasks_in(tmp_path / "link") == 2
    assert {path.name for path in contents(tmp_path)} == {".metadata", "__0_0.distcp"}


def test_a_full_disk_leaves_the_earlier_one(ewc, tmp_path):
    ewc.save_checkpoint(tmp_path / "latest")
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not be written, and is as it was"):
            ewc.save_checkpoint(tmp_path / "latest")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_a_death_between_the_two_moves_leaves_the_earlier_one(ewc, tmp_path, monkeypatch):
    def rename(path, target):
        if path.suffix == ".part":
            raise KeyboardInterrupt
        os.rename(path, target)

    ewc.save_checkpoint(tmp_path / "latest")
    ewc.end_task(make_task(1))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        with pytest.raises(KeyboardInterrupt):
            ewc.save_checkpoint(tmp_path / "latest")
    assert tasks_in(tmp_path / "latest") == 1
    ewc.save_checkpoint(tmp_path / "latest")
    assert (tasks_in(tmp_path / "latest"), os.listdir(tmp_path)) == (2, ["latest"])


@pytest.mark.parametrize("other", ["notes", "notes beside ours", "a model's checkpoint"])
def test_a_folder_with_the_files_of_another_is_refused(ewc, other, tmp_path):
    if other == "notes beside ours":
        ewc.save_checkpoint(tmp_path)
    if other.startswith("notes"):
        (tmp_path / "notes.txt").write_text("mine")
    else:
        dcp.save(ewc.model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="holds files that are not from save_checkpoint"):
        ewc.save_checkpoint(tmp_path)
    assert contents(tmp_path) == before


class Marker:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("place", ["index", "entry"])
def test_nothing_in_a_checkpoint_runs(ewc, place, tmp_path):
    marker, folder = Marker(tmp_path / "ran"), tmp_path / "saved"
    dcp.save({"rank 0": marker}, checkpoint_id=folder, no_dist=True)
    if place == "index":
        (folder / ".metadata").write_bytes(pickle.dumps(marker))
    with pytest.raises(ValueError, match="is not from save_checkpoint, or is damaged"):
        ewc.load_checkpoint(folder)
    assert not (tmp_path / "ran").exists()


def test_saves_sync_their_folder(ewc, tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    for save in (ewc.save_checkpoint, lambda path: write_text(path.with_suffix(".txt"), "")):
        save(tmp_path / "saved")
        assert synced.pop() == tmp_path.stat().st_ino
