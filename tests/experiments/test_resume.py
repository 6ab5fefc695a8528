import errno
import json
import os
import signal
from pathlib import Path

import data_files
import pytest
import torch
from filelock import FileLock
from helpers import run_python

from fastcl.cli import main
from fastcl.experiments import load_model, load_results
from fastcl.experiments.methods import methods_for
from fastcl.experiments.running import job
from fastcl.experiments.scenarios import SCENARIOS

pytestmark = pytest.mark.usefixtures("no_report")

SMALL = "--steps 6 --tasks 3 --hidden-size 8 --memory-size 10"


def run(arguments):
    return main(f"run {arguments}".split())


def outcome(folder):
    runs = json.loads(Path(folder, "results.json").read_text())["runs"]
    return [run | {"train_seconds": None} for run in runs]


def interrupt(monkeypatch, at_task):
    """Presses Ctrl-C in the middle of the task that is learned `at_task`th, and lists them all."""
    learned, learn_task = [], job._learn_task

    def learn(learner, index, seed, record, on_step):
        def step(*arguments):
            if len(learned) == at_task:
                raise KeyboardInterrupt

        learned.append(index)
        learn_task(learner, index, seed, record, step)

    monkeypatch.setattr(job, "_learn_task", learn)
    return learned


@pytest.mark.parametrize("method", [*methods_for("sequences"), "gim-lmn --gate analytic"])
def test_resumed_run_equals_an_unbroken_one(own_file, monkeypatch, capsys, method):
    command = f"{own_file} {SMALL} --method {method} --out"
    assert run(f"{command} whole") == 0
    learned = interrupt(monkeypatch, at_task=2)
    assert run(f"{command} broken") == 130
    assert "--resume" in capsys.readouterr().err
    assert run(f"{command} broken --resume") == 0
    assert learned == [0, 1, 1, 2]
    assert outcome("broken") == outcome("whole")
    assert not list(Path("broken").glob("checkpoint*"))


def test_dropout_and_finished_runs_and_the_default_folder(monkeypatch, tmp_path):
    data_files.write_tar(tmp_path / "cifar-10-binary.tar.gz", data_files.binary_cifar(10))
    command = "split-cifar10 --data . --tasks 2 --steps 2 --hidden-size 2 --seeds 0,1"
    assert run(f"{command} --out whole") == 0
    learned = interrupt(monkeypatch, at_task=4)
    assert (run(command), run(f"{command} --resume")) == (130, 0)
    assert learned == [0, 1, 0, 1, 1]
    assert outcome(*Path("runs").iterdir()) == outcome("whole")


KILLED_WHILE_SAVING = """
import os, sys, torch
from fastcl.cli import main
save = torch.save
def save_and_die(content, file):
    if len(content["record"]["matrix"]) == 2:
        file.write(b"half a checkpoint"), file.flush(), os.kill(os.getpid(), 9)
    save(content, file)
torch.save = save_and_die
main(%r.split())
"""


def test_resumes_after_a_kill_with_the_first_thread_count(own_file, set_threads):
    command = f"{own_file} {SMALL} --out"
    killed = run_python(KILLED_WHILE_SAVING % f"run {command} broken", OMP_NUM_THREADS="1")
    assert killed.returncode == -signal.SIGKILL
    set_threads(1)
    assert run(f"{command} whole") == 0
    set_threads(2)
    assert run(f"{command} broken --resume") == 0
    assert outcome("broken") == outcome("whole")
    states = (load_model(folder).gim.state_dict() for folder in ("broken", "whole"))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_run_keeps_the_defaults_that_it_began_with(monkeypatch):
    assert run(f"digits {SMALL} --method gem --out whole") == 0
    interrupt(monkeypatch, at_task=2)
    assert run(f"digits {SMALL} --method gem --out broken") == 130
    presets = SCENARIOS["digits"].presets
    monkeypatch.setitem(presets, "default", presets["default"].changed(learning_rate=0.5))
    assert run(f"digits {SMALL} --method gem --out broken --resume") == 0
    assert outcome("broken") == outcome("whole")


def test_resume_adds_runs_and_loses_none(own_file):
    assert run(f"{own_file} {SMALL} --out a --method si") == 0
    before = load_results("a").runs
    assert run(f"{own_file} {SMALL} --out a --method lwf,naive --resume") == 0
    after = load_results("a").runs
    assert ([run.method for run in after], after[:1]) == (["si", "lwf", "naive"], before)


@pytest.mark.parametrize(
    ("flags", "labels", "cause"),
    [
        ("", "abcd", "holds earlier results"),
        ("--resume --margin 0.1", "abcd", "cannot be resumed with other settings: overrides"),
        ("--resume", "badc", "its data differs"),
        ("--resume", "wxyz", "task_names was"),
    ],
)
def test_unfinished_work_is_guarded(tmp_path, monkeypatch, capsys, flags, labels, cause):
    data_files.write_own_npz("own.npz", list("abcd"))
    interrupt(monkeypatch, at_task=2)
    assert run(f"own.npz {SMALL} --out a") == 130
    before = {path: path.read_bytes() for path in Path("a").glob("[!.]*")}
    data_files.write_own_npz("own.npz", list(labels))
    assert run(f"own.npz {SMALL} --out a {flags}") == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert {path: path.read_bytes() for path in Path("a").glob("[!.]*")} == before


def test_two_runs_cannot_share_a_folder(own_file, capsys):
    with FileLock("a/.lock"):
        assert run(f"{own_file} --out a") == 1
    assert "another run is writing to a" in capsys.readouterr().err


def test_a_full_disk_leaves_the_previous_files_whole(own_file, monkeypatch, capsys):
    assert run(f"{own_file} {SMALL} --out a --method si") == 0
    before = {path: path.read_bytes() for path in Path("a").iterdir()}

    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert run(f"{own_file} {SMALL} --out a --method naive --resume") == 1
    assert "No space left on device: 'a/checkpoint" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path("a").iterdir()} == before
