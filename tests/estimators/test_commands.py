"""`fastcl learn`, `predict` and `export`."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import column, run
from gestures import LEVELS, gestures
from helpers import run_python

from fastcl.estimators import load
from fastcl.experiments import load_model


def write_table(path, labels, seed=0, order=(0, 1, 2), count=6):
    X, y = gestures(labels, count, seed)
    rows = [["id", "label", *(["x", "y", "air"][c] for c in order)]]
    rows += [[number, y[number], *frame[[*order]]] for number, x in enumerate(X) for frame in x]
    Path(path).write_text("\n".join(",".join(map(str, row)) for row in rows), encoding="utf-8")
    return path


@pytest.fixture
def model(capsys):
    out, _ = run(capsys, f"learn m.pt {write_table('a.csv', ['wave', '007'])}")
    assert "Read 12 sequences of 5 to 11 steps and 3 channels: x, y, air." in out
    return Path("m.pt")


def test_next_months_classes_join_the_old_ones(model, capsys, monkeypatch):
    monkeypatch.setattr("fastcl._progress.QUIET_SECONDS", 0)
    Path("a.csv").unlink()
    write_table("b_train.csv", ["NA", "=1+1", "wave"], 1, order=(2, 0, 1))
    out, err = run(capsys, f"learn m.pt b_train.csv --test {write_table('c.csv', LEVELS, 2)}")
    assert "New classes: =1+1 (6), NA (6)\nMore of known classes: wave (6)" in out
    assert all(line in out for line in ("007   100.0% of 6", "café    0.0% of 6, not learned"))
    assert "Learning 100%" in err

    out, _ = run(capsys, "predict m.pt c.csv --novelty")
    assert column(out, "label")[:4] == ["wave", "007", "NA", "'=1+1"]
    limit = max(float(value) for n, value in enumerate(column(out, "novelty")) if n % 5 < 4) + 1e-3
    out, _ = run(capsys, f"predict m.pt c.csv --max-novelty {limit}")
    assert [not label for label in column(out, "label")] == 6 * [False, False, False, False, True]

    run(capsys, "learn m.pt --forget 007 --forget NA")
    assert load(model).classes_.tolist() == ["=1+1", "wave"]
    assert "2 classes" in run(capsys, "export m.pt m.onnx").out


def test_the_order_of_the_columns_does_not_change_the_model(model, capsys):
    run(capsys, f"learn other.pt {write_table('b.csv', ['wave', '007'], order=(1, 2, 0))}")
    assert run(capsys, "predict m.pt b.csv --novelty") == run(
        capsys, "predict other.pt a.csv --novelty"
    )


def test_a_recording_is_cut_as_the_model_remembers(capsys):
    rows = [
        f"{n / 50};{np.sin(n * (0.3 if n < 200 else 1.5)):.4f};{'slow' if n < 200 else 'fast'}"
        for n in range(400)
    ]
    Path("a.csv").write_text("\n".join(["Zeit;a;Geste", *rows]).replace(".", ","))
    run(capsys, "learn m.pt a.csv --window 20 --hop 10 --time zeit --label geste")
    out, err = run(capsys, "predict m.pt a.csv")
    assert (column(out, "start")[:3], column(out, "time")[1]) == (["0", "10", "20"], "0,2")
    assert "100.0% of 38 agree" in err
    assert "has windows of 20, not 30" in run(capsys, "predict m.pt a.csv --window 30", 1).err


@pytest.mark.parametrize("method", ["features", "gim-lstm"])
def test_an_npz_with_a_test_split_gets_its_recall(capsys, method):
    x = np.eye(4)[np.arange(24) % 2] + np.random.default_rng(0).normal(0, 0.05, (24, 4))
    np.savez(
        "a.npz", x_train=x[:16], y_train=np.arange(16) % 2, x_test=x[16:], y_test=np.arange(8) % 2
    )
    assert run(capsys, f"learn m.pt a.npz --method {method}").out.count("100.0% of 4") == 2
    assert column(run(capsys, "predict m.pt a.npz").out, "label") == 4 * ["0", "1"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("two.csv", "lacks the channel 'air'; the model reads x, y, air"),
        ("infinite.csv", "line 2: 'inf' in x is infinite"),
        ("a.csv --test two.csv", "two.csv: lacks the channel"),
        ("a.csv --method gim-lmn", "has the method analytic"),
        ("a.csv --forget nod", "no label 'nod'"),
        ("a.csv --id take", "has no column 'take'"),
        ("a.arff", "is an ARFF file"),
        ("", "name a file to learn"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(model, capsys, arguments, cause):
    write_table("two.csv", ["NA"], order=(0, 1))
    Path("infinite.csv").write_text("id,label,x,y,air\n1,NA,inf,0,0")
    Path("a.arff").write_text("@relation gestures")
    before = model.read_bytes()
    *others, line = run(capsys, f"learn m.pt {arguments}", 1).err.splitlines()
    assert cause in line
    assert all(not text or text.startswith("Learning") for text in others)
    assert model.read_bytes() == before


def test_a_full_disk_or_a_kill_leaves_the_model_as_it_was(model, capsys, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, command = model.read_bytes(), f"learn m.pt {write_table('b.csv', ['NA'])}"
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        out, err = run(capsys, command, 1)
    assert ("No space left" in err.splitlines()[-1], "Saved" in out) == (True, False)
    code = "import os; from fastcl.cli import main; os.fsync = lambda _: os.kill(os.getpid(), 9)"
    assert run_python(f"{code}; main({command.split()})").returncode == -signal.SIGKILL
    assert model.read_bytes() == before
    assert "knows 3 classes" in run(capsys, command).out
    assert not [*Path().glob(".*.part")]


@pytest.mark.deep
def test_two_commands_at_once_lose_no_update(model):
    # Each is slow to write, so without the lock both would start from the same model.
    code = "import os, sys, time; from fastcl.cli import main; os.fsync = lambda _: time.sleep(3)"
    commands = [
        [
            sys.executable,
            "-c",
            f"{code}; sys.exit(main())",
            "learn",
            "m.pt",
            write_table(f"{n}.csv", [label]),
        ]
        for n, label in enumerate(["NA", "café"])
    ]
    processes = [subprocess.Popen(command) for command in commands]
    assert [process.wait() for process in processes] == [0, 0]
    assert load(model).classes_.tolist() == ["007", "NA", "café", "wave"]


def test_a_plain_install_learns_and_predicts_and_says_how_to_export():
    write_table("a.csv", ["wave", "007"])
    result = run_python(
        "import sys; sys.modules.update(dict.fromkeys('onnx rich matplotlib pooch'.split()));"
        "from fastcl.cli import main;"
        "print([main(c.split()) for c in ('learn m a.csv', 'predict m a.csv', 'export m m.onnx')])"
    )
    assert result.stdout.endswith("[0, 0, 1]\n")
    assert result.stderr.endswith("pip install '.[onnx]'\n")


@pytest.mark.parametrize("gate", ["autoencoder", "analytic"])
def test_a_released_model_learns_on(capsys, gate):
    shutil.copy(Path(__file__).parents[1] / f"stored/format-1/{gate}.pt", "m.pt")
    x = np.arange(72).reshape(12, 3, 2) % 7
    np.savez("new.npz", x=x - 40, y=12 * ["e"])
    old = load_model("m.pt")
    run(capsys, "learn m.pt new.npz")
    assert column(run(capsys, "predict m.pt new.npz").out, "label") == 12 * ["e"]
    grown, inputs = load("m.pt"), old.inputs(torch.tensor(x + 10.0))
    assert grown.classes_.tolist() == [*"abcde"]
    outputs = grown._learned.model.gim.experts.every_output(inputs)
    torch.testing.assert_close(outputs[:2], old.gim.experts.every_output(inputs), rtol=0, atol=0)


def counts(path="m.pt"):
    classifier = load(path)
    return dict(zip(classifier.classes_.tolist(), classifier.class_count_.tolist(), strict=True))


def test_models_that_learn_apart_merge_and_part_again(model, capsys):
    run(capsys, f"learn phone.pt {write_table('b.csv', ['NA', 'wave'], 1, (2, 0, 1))} --like m.pt")
    run(capsys, "merge all.pt m.pt phone.pt")
    assert counts("all.pt") == {"007": 6, "NA": 6, "wave": 12}
    run(capsys, "learn other.pt b.csv --seed 1")
    for command, cause in (
        ("merge all.pt all.pt phone.pt", "phone.pt: both models have learned b.csv"),
        ("merge all.pt m.pt phone.pt", "exists already"),
        ("merge new.pt m.pt m.pt", "named twice"),
        ("merge new.pt m.pt other.pt", "other.pt: the models have unlike features"),
        ("learn other.pt --like m.pt", "has other features"),
        ("unlearn m.pt phone.pt", "never learned"),
    ):
        assert cause in run(capsys, command, 1).err
    run(capsys, "unlearn all.pt phone.pt")
    assert counts("all.pt") == counts()
    assert "Files learned: a.csv\nClasses: 2\n  007   6\n" in run(capsys, "inspect all.pt").out


def test_a_file_counts_once_however_it_is_saved_and_can_be_taken_back(model, capsys):
    write_table("copy.csv", ["wave", "007"], order=(2, 1, 0))
    assert "not counted twice: 007 (6), wave (6)" in run(capsys, "learn m.pt copy.csv").out
    run(capsys, f"learn m.pt {write_table('b.csv', ['=1+1', 'NA'], 1)}")
    run(capsys, "learn m.pt --rename =1+1=wave --decay 0.5")
    assert counts() == {"007": 3, "NA": 3, "wave": 6}
    run(capsys, "unlearn m.pt b.csv")
    assert counts() == {"007": 3, "wave": 3}
    assert "b.csv: the model has never learned" in run(capsys, "unlearn m.pt b.csv", 1).err
    run(capsys, "learn m.pt a.csv --forget wave")
    assert counts() == {"007": 3, "wave": 6}


def test_a_stored_limit_on_novelty_applies_to_predictions(model, capsys):
    write_table("held.csv", ["wave", "007", "NA"], 1, count=10)
    assert "limit on novelty" in run(capsys, "learn m.pt --test held.csv --false-refusals 0.1").out
    labels = column(run(capsys, "predict m.pt held.csv").out, "label")
    assert (labels[2::3], labels.count("")) == (10 * [""], 11)  # One of the 20 known is above it.
    assert "" not in column(run(capsys, "predict m.pt held.csv --max-novelty inf").out, "label")


def test_learn_saves_though_no_one_reads_its_output(model):
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "fastcl", "learn", "m.pt", write_table("b.csv", ["NA"])]
    subprocess.run(command, stdout=write, stderr=write, check=False)
    os.close(write)
    assert "NA" in counts()
