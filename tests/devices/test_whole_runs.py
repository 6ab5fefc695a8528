import json
from unittest import mock

import data_files
import numpy as np
import pytest
import torch

from fastcl import data
from fastcl.cli import main
from fastcl.estimators import FeatureClassifier, SequenceClassifier, load
from fastcl.experiments import run_experiment
from fastcl.experiments.methods import METHODS
from fastcl.experiments.recipe import IMAGES
from fastcl.experiments.running import job

SHORT = {"steps": 2, "hidden_size": 6, "gate_features": 100, "curve_points": 1}
RECURRENT = ["gim-lmn", "gim-lstm", "a-lmn", "a-lstm", "analytic", "gem", "joint"]


@pytest.fixture(autouse=True)
def _no_charts(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fastcl.experiments.report.render_page", lambda _: "")


@pytest.fixture
def own_file(tmp_path):
    return str(data_files.write_own_npz(tmp_path / "own.npz"))


CLASSIFIERS = {
    "vectors": lambda: FeatureClassifier(features=50, random_state=0),
    "analytic": lambda: SequenceClassifier(features=100, random_state=0),
    "gim": lambda: SequenceClassifier("gim-lmn", hidden_size=4, steps=2, random_state=0),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_estimators_take_its_tensors_under_its_default(request, device, name, tmp_path):
    def answers(x, y):
        classifier = CLASSIFIERS[name]().fit(x[:12], y[:12]).partial_fit(x[12:], y[12:])
        classifier.save(tmp_path / "model.pt")
        return load(tmp_path / "model.pt").predict_proba(x), classifier.novelty(x)

    y = torch.arange(24) // 6
    x = torch.randn(24, 8) + y[:, None]
    expected = answers(x, y)
    request.getfixturevalue("as_default")
    for ours, theirs in zip(answers(x.to(device), y.to(device)), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_data_stays_on_the_cpu_under_its_default(device, as_default, own_file, tmp_path):
    with torch.device("cpu"):
        data_files.write_mnist(tmp_path)
    for own in (data.read_npz(own_file), data.read_mnist(tmp_path), data.load_digits()):
        task = data.split_by_class(own.train, 2)[1]
        assert data.permute(task, 2)[1][0][0].is_cpu
        assert all(part.is_cpu for part in next(own.train.hold_out()[0].batches(4)))
    _, lengths, _ = data.collate_sequences([(torch.ones(3, 2), 0), (torch.ones(2, 2), 1)])
    assert lengths.is_cpu


def test_run_and_predict(device, own_file, tmp_path, capsys):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SHORT.items()]
    run = ["run", own_file, "--method", ",".join(RECURRENT), *flags, "--out"]
    assert main([*run, "there", "--device", str(device)]) == 0
    results = json.loads((tmp_path / "there/results.json").read_text())
    accuracies = {own["method"]: own["final_accuracy"] for own in results["runs"]}
    assert list(accuracies) == RECURRENT
    assert accuracies["analytic"] > 0.9

    predict, outputs = ["predict", "there/model-gim-lmn-seed0.pt", own_file], []
    for place in (str(device), "cpu"):
        capsys.readouterr()
        assert main([*predict, "--device", place]) == 0
        outputs.append(capsys.readouterr().out)
    assert [line.split(",")[:2] for line in outputs[0].splitlines()] == [
        line.split(",")[:2] for line in outputs[1].splitlines()
    ]


def test_every_method_on_images_under_its_default(device, as_default, tmp_path):
    with torch.device("cpu"):
        data_files.write_mnist(tmp_path)
    methods = [name for name, method in METHODS.items() if IMAGES in method.kinds]
    options = {"data": tmp_path, "tasks": 2, "steps": 2, "curve_points": 1}
    runs = [
        run_experiment("split-mnist", methods, device=own, **options).runs
        for own in (device, "cpu")
    ]
    for ours, theirs in zip(*runs, strict=True):
        assert ours.curve[0]["loss"] == pytest.approx(theirs.curve[0]["loss"], rel=1e-2)


def test_resume(device, own_file):
    def run(**options):
        methods = ["gim-lmn", "embedding"]
        settings = SHORT | options
        del settings["gate_features"]  # The paper's gate has none.
        return run_experiment(own_file, methods, device=device, **settings).runs

    def failing(learner, index, *others):
        if index == 1:
            raise ArithmeticError
        learn_task(learner, index, *others)

    learn_task = job._learn_task
    with mock.patch.object(job, "_learn_task", failing), pytest.raises(ArithmeticError):
        run(out="broken")
    for ours, theirs in zip(run(out="broken", resume=True), run(), strict=True):
        assert ours.curve[-1]["loss"] == pytest.approx(theirs.curve[-1]["loss"], rel=1e-4)


@pytest.mark.parametrize("is_on_it", [False, True])
def test_a_run_leaves_the_callers_generator(device, own_file, is_on_it):
    module = torch.get_device_module(device)
    torch.rand(3, device=device)
    before = module.get_rng_state(device)
    run_experiment(own_file, ["naive"], device=device if is_on_it else "cpu", **SHORT)
    assert torch.equal(module.get_rng_state(device), before)
