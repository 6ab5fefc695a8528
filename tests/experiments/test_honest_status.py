"""The command line reports what happened, and no more."""

import os
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import data_files
import numpy as np
import pytest

from fastcl.cli import main
from fastcl.data import read_npz
from fastcl.experiments import load_results, run_experiment
from fastcl.experiments.running import job

pytestmark = pytest.mark.usefixtures("no_report")

NAMES = ["ant", "bée", "猫", "dog"]


def write_named(path, labels=range(4), copies=10, **arrays):
    y = np.tile(labels, copies)
    x = np.eye(4)[y % 4][:, None].repeat(3, 1) + np.random.default_rng(0).normal(
        0, 0.05, (len(y), 3, 4)
    )
    np.savez(path, x=x, y=y, **{"class_names": NAMES} | arrays)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastcl.experiments.report.render_page", lambda _: "")
        run_experiment(
            write_named(folder / "a.npz"), steps=60, gate="analytic", gate_features=99, out=folder
        )
    return str(folder)


def command(*arguments, variables=(), **options):
    environment = os.environ | dict(variables)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": environment} | options
    return subprocess.run([sys.executable, "-m", "fastcl", *arguments], **options)


@pytest.mark.parametrize(
    ("labels", "arrays", "said"),
    [
        (range(4), {}, "100.0% of 40 agree"),
        ([1, 3], {}, "100.0% of 20 agree"),
        (
            [0, 1],
            {"class_names": ["ant", "elk"]},
            "50.0% of 20 agree.*not know 10 of those, such as 'elk'",
        ),
        ([4, 5], {}, "such as '4', are not the model's: none was compared"),
    ],
)
def test_predict_compares_names_with_names(model, capsys, labels, arrays, said):
    assert main(["predict", model, write_named("b.npz", labels, **arrays)]) == 0
    assert re.search(said, capsys.readouterr().err)


def test_class_names_survive_an_absent_class_or_are_said_not_to_fit():
    assert read_npz(write_named("a.npz", [0, 2, 3])).class_names == ["ant", "猫", "dog"]
    data = read_npz(write_named("a.npz", [1, 2, 3, 4]))
    assert (data.class_names, "4 class names were not used" in data.notes[-1]) == (
        list("1234"),
        True,
    )


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_is_cut_short_fails(model, unbuffered):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    with open("out.csv", "wb") as out:
        path, variables = write_named("b.npz", copies=60), {"PYTHONUNBUFFERED": unbuffered}
        result = command("predict", model, path, variables=variables, stdout=out, preexec_fn=limit)
    (line,) = result.stderr.decode().splitlines()
    assert (result.returncode, "File too large" in line) == (1, True)


def test_labels_that_the_terminal_lacks_are_written_as_in_a_file(model):
    result = command(
        "predict", model, write_named("b.npz"), variables={"PYTHONIOENCODING": "ascii"}
    )
    assert (result.returncode, result.stdout.decode().count('"猫"')) == (0, 10)


def test_a_run_whose_reader_has_gone_fails(own_file):
    reader, writer = os.pipe()
    os.close(reader)
    result = command("run", own_file, "--steps", "1", stdout=writer)
    os.close(writer)
    (line,) = result.stderr.decode().splitlines()
    assert (result.returncode, "the run stopped" in line) == (1, True)


def interrupted(arguments, monkeypatch, at_task):
    def learn(learner, index, *others, learn_task=job._learn_task):
        if index == at_task:
            raise KeyboardInterrupt
        learn_task(learner, index, *others)

    with monkeypatch.context() as patch:
        patch.setattr(job, "_learn_task", learn)
        assert main(arguments.split()) == 130


@pytest.mark.parametrize("at_task", [0, 1])
def test_resume_finds_the_folder_in_which_its_method_began(own_file, monkeypatch, at_task):
    run = f"run {own_file} --steps 2 --method"
    interrupted(f"{run} gem", monkeypatch, at_task)
    assert main(f"{run} naive".split()) == main(f"{run} gem --resume".split()) == 0
    folders = sorted(Path("runs").iterdir())
    assert [[own.method for own in load_results(f).runs] for f in folders] == [["gem"], ["naive"]]


def test_a_method_that_diverges_stops_no_other(own_file, capsys):
    flags = "--method si,naive --optimizer sgd --clip-norm 0 --si-strength 1e30 --steps 20 --out a"
    assert main(f"run {own_file} {flags}".split()) == 1
    out, err = capsys.readouterr()
    assert "si-seed0 failed: training diverged in task 1" in err.splitlines()[-1]
    results = load_results("a")
    assert ([run.method for run in results.runs], "naive" in out) == (["naive"], True)
    assert results.notes[-1].startswith("si-seed0 failed: training diverged")
    assert Path("a/report.html").exists()


@pytest.mark.parametrize("other", ["gim-lmn", "online-ewc", "gem"])
def test_another_methods_checkpoint_gets_one_line(own_file, monkeypatch, capsys, other):
    run = f"run {own_file} --steps 2 --fisher-samples 2 --out a --method"
    interrupted(f"{run} ewc", monkeypatch, 1)
    shutil.move("a/checkpoint-ewc-seed0.pt", f"a/checkpoint-{other}-seed0.pt")
    assert main(f"{run} {other} --resume".split()) == 1
    assert "is from another method or model" in capsys.readouterr().err.splitlines()[-1]


def test_without_its_results_a_folder_is_not_said_to_be_resumable(own_file, monkeypatch, capsys):
    interrupted(run := f"run {own_file} --steps 2 --out a", monkeypatch, 1)
    Path("a/results.json").unlink()
    assert main(run.split()) == 1
    assert "cannot be resumed without its results.json" in capsys.readouterr().err


def test_backend_says_whether_a_kernel_ran(tmp_path):
    data_files.write_mnist(tmp_path / "mnist")
    results = run_experiment("split-mnist", ["gem", "naive"], data=tmp_path, steps=1, hidden_size=2)
    assert [run.backend for run in results.runs] == ["native", "torch"]


def test_run_shows_the_shape_that_it_read(capsys):
    np.savez("a.npz", x=np.random.default_rng(0).normal(size=(20, 3, 105)), y=np.arange(20) % 2)
    assert main(["run", "a.npz", "--steps", "1", "--method", "naive"]) == 0
    out = capsys.readouterr().out
    assert "Read 16 sequences of 3 steps and 105 channels for training, and 4 for testing." in out
    assert "If not, save x as [N, T, D]" in out


def test_run_says_when_it_scores_validation_data(capsys):
    assert main(["run", "digits", "--steps", "1", "--method", "naive", "--validation"]) == 0
    out = capsys.readouterr().out
    assert ("in place of the test data" in out, "for testing" in out) == (True, False)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.arff", "is an ARFF file"), ("a.npz", "unsafe to load; save y.astype(str)")],
)
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(capsys, name, cause):
    Path("a.arff").write_text("@relation gestures")
    np.savez("a.npz", x=np.ones((2, 3)), y=np.array(["a", "b"], object))
    assert main(["run", name]) == 1
    assert cause in capsys.readouterr().err
