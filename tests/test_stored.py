"""Files that a released fastcl wrote must open in every later one.

Never rewrite a file in stored/: a new format gets a new folder, and the old one a migration.
"""

import hashlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_near
from strategy_cases import STRATEGIES, make_model

from fastcl.cli import main
from fastcl.data import DataError
from fastcl.estimators import load
from fastcl.experiments import load_model, load_results, run_experiment
from fastcl.nn import AnalyticGate

STORED = Path(__file__).with_name("stored") / "format-1"
SETTINGS = {"tasks": 2, "steps": 20, "hidden_size": 4, "memory_size": 4, "curve_points": 1}
# What each release left, and the start of its SHA-256. A release adds lines; none changes.
FROZEN = {
    "classifier-1": "b55ae09502371fc2",
    "classifier-2": "d9564c37e68dd04b",
    "model-2": "c6b3142d1408c817",
    "trainer-1": "f93e4e0322ef00ad",
    "format-2": "fd67781b03b690fc",
    "format-1": "3e8ab46cb8fd169f",
    "classifier-3": "91666bb6e8834491",
    "analytic-run-2": "09337a3e73ff5e7b",
    "pickle-1": "63a3871a30f0a0a7",
    "pickle-2": "c835e48d403891aa",
    "pickle-3": "b8c39c87f29f673e",
    "strategy-pickle-1": "6c4b8f59f2d680d6",
    "format-3": "57e9341594ff860e",
    "checkpoint-1": "1d6230cbb9b5d9f9",
    "classifier-4": "387f13d751901233",
    "device-state-1": "f8a1520434949d09",
    "format-4": "cdc7ab367e56b572",
    "model-3": "c32a3113304a4354",
}


@pytest.mark.parametrize("name", FROZEN)
def test_released_files_are_never_rewritten(name):
    paths = sorted(filter(Path.is_file, STORED.with_name(name).rglob("[!.]*")))
    content = b"".join(path.read_bytes().replace(b"\r\n", b"\n") for path in paths)
    assert hashlib.sha256(content).hexdigest()[:16] == FROZEN[name]


def waves(*shape):
    return torch.arange(np.prod(shape)).float().square().sin().view(shape)


def write_data(path):
    y = np.arange(40) % 4
    x = (
        np.arange(240).reshape(40, 3, 2) % 7
        + 20 * np.array([[0, 0], [0, 1], [1, 0], [1, 1]])[y, None]
    )
    labels = np.array(list("abcd"))[y]
    np.savez(path, x_train=x[:24], y_train=labels[:24], x_test=x[24:], y_test=labels[24:])
    return path


def next_gradient(strategy):
    """What a strategy makes of a fixed batch, which depends on all of its state."""
    batch = waves(8, 6), torch.arange(8) % 2 + 2
    strategy.step(batch, torch.optim.SGD(strategy.model.parameters(), 0))
    return strategy.model[0].weight.grad


@pytest.fixture(scope="module")
def expected():
    return json.loads((STORED / "expected.json").read_text())


def test_results_open_whole():
    raw = json.loads((STORED / "results.json").read_text())
    results = load_results(STORED)
    assert (results.settings, results.versions) == (raw["settings"], raw["versions"])
    (run,) = results.runs
    assert {name: getattr(run, name) for name in raw["runs"][0]} == raw["runs"][0]


def test_a_checkpoint_resumes(tmp_path, expected):
    folder = shutil.copytree(STORED, tmp_path / "run")
    saved = torch.load(STORED / "checkpoint-replay-seed0.pt", weights_only=True)
    data = write_data(tmp_path / "own.npz")
    run = run_experiment(data, ["replay"], out=folder, resume=True, **SETTINGS).runs[-1]
    assert (run.settings["scale_on"], run.settings["stable_memory"]) == ("all-tasks", False)
    assert run.curve[:1] == saved["record"]["curve"]
    assert run.curve[1]["loss"] == pytest.approx(expected["resumed loss"], rel=1e-3)


@pytest.mark.parametrize("gate", ["autoencoder", "analytic"])
def test_a_model_answers_as_it_did(gate, expected):
    model = load_model(STORED / f"{gate}.pt")
    assert model.class_names == list("abcd")
    probabilities = model.gim.predict_proba(model.inputs(10 + 10 * waves(3, 3, 2)))
    assert_near(probabilities, torch.tensor(expected[gate]), 1e-3)
    classifier = load(STORED / f"{gate}.pt")
    assert_near(
        torch.tensor(classifier.predict_proba(10 + 10 * waves(3, 3, 2))), probabilities, 1e-5
    )


def test_a_model_and_a_checkpoint_with_convolutions(tmp_path):
    folder = shutil.copytree(STORED.with_name("model-2"), tmp_path / "run")
    settings = SETTINGS | {"gate": "analytic", "gate_features": 20}
    data = write_data(tmp_path / "own.npz")
    run_experiment(data, ["gim-lmn"], out=folder, resume=True, **settings)
    expected = torch.tensor(json.loads((folder / "expected.json").read_text()))
    for model in map(load_model, [folder / "analytic.pt", folder]):
        assert_near(model.gim.predict_proba(model.inputs(10 + 10 * waves(3, 3, 2))), expected, 1e-3)


def test_a_run_of_the_analytic_method_resumes_from_its_gate(tmp_path):
    folder = shutil.copytree(STORED.with_name("analytic-run-2"), tmp_path / "run")
    data = write_data(tmp_path / "own.npz")
    results = run_experiment(data, ["analytic"], out=folder, resume=True, tasks=2, gate_features=20)
    assert results.runs[0].accuracy_matrix == [[1, None], [1, 1]]
    classifier, samples = load(folder), np.load(data)
    assert classifier.class_count_.tolist() == 4 * [6]
    assert classifier.score(samples["x_test"], samples["y_test"]) == 1


@pytest.mark.parametrize("name", ["sequences", "vectors", "gim"])
def test_a_classifier_of_format_4_answers_as_it_did(name):
    folder = STORED.with_name("classifier-4")
    x = waves(6, 2) if name == "vectors" else waves(6, 3, 2)
    expected = json.loads((folder / "expected.json").read_text())[name]
    pickled = pickle.loads((folder / f"{name}.pickle").read_bytes())
    for classifier in load(folder / f"{name}.pt"), pickled:
        np.testing.assert_allclose(np.c_[classifier.answers(x)], expected, atol=1e-3)
        assert classifier.partial_fit(x + 9, 6 * ["z"]).score(x + 9, 6 * ["z"]) == 1


def test_a_record_of_format_4_knows_its_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(STORED.with_name("classifier-4") / "sequences.pt", "m.pt")
    np.savetxt(
        "c.csv", np.arange(24).reshape(12, 2) ** 2 % 11, "%d", ",", header="x,y", comments=""
    )
    assert main(["unlearn", "m.pt", "c.csv"]) == 0
    assert load("m.pt").classes_.tolist() == ["a", "b"]


def test_a_model_and_a_checkpoint_of_format_3(tmp_path):
    folder = shutil.copytree(STORED.with_name("model-3"), tmp_path / "run")
    settings = SETTINGS | {"gate": "analytic", "gate_features": 4}
    data = write_data(tmp_path / "own.npz")
    run_experiment(data, ["gim-lmn"], out=folder, resume=True, **settings)
    expected = torch.tensor(json.loads((folder / "expected.json").read_text()))
    for model in map(load_model, [folder / "analytic.pt", folder]):
        assert_near(model.gim.predict_proba(model.inputs(10 + 10 * waves(3, 3, 2))), expected, 1e-3)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_gate_keeps_its_reservoir_and_learns_on(has_ended):
    stored = load_model(STORED / "analytic.pt").gim.gate
    state = stored.state_dict()
    if not has_ended:  # as it is during the first task
        state = {k: v for k, v in state.items() if not k.startswith(("weight_", "class_sums_"))}
        state["gram"] = 0 * state["gram"]
    gate = AnalyticGate(2, stored.units, stored.features)
    gate.load_state_dict(state)
    y = torch.arange(20) % 2
    x = 0.1 * waves(20, 3, 2) + torch.tensor([-1, -2])[y, None, None]
    gate.learn_task([(x, None, y)], 2)
    assert torch.equal(gate.state_dict()["w_recurrent"], state["w_recurrent"])
    assert torch.equal(gate.scores(x).argmax(1), y + 4 * has_ended)


@pytest.mark.parametrize(
    ("number", "name"),
    [
        (1, "analytic"),
        (1, "gim-lmn"),
        (1, "features"),
        (2, "narrow"),
        (2, "wide"),
        (3, "analytic"),
        (3, "held"),
        (3, "features"),
    ],
)
def test_a_classifier_answers_as_it_did_and_learns_on(number, name, tmp_path):
    folder = STORED.with_name(f"classifier-{number}")
    classifier, x = (
        load(folder / f"{name}.pt"),
        waves(6, 2) if name == "features" else waves(6, 3, 2),
    )
    answers = json.loads((folder / "expected.json").read_text())[name]
    assert classifier.classes_.tolist() == ["a", "b"]
    chances = classifier.predict_proba(x)
    assert chances.argmax(1).tolist() == np.argmax(answers[0], 1).tolist()
    if (
        number == 3 or name == "gim-lmn"
    ):  # Format 3 came with a new rule for analytic probabilities.
        np.testing.assert_allclose(chances, answers[0], atol=1e-3)
    before = classifier.novelty(x)
    classifier.save(tmp_path / "again.pt")
    np.testing.assert_allclose(load(tmp_path / "again.pt").novelty(x), before, atol=1e-6)

    # The features and the old sums stay, so a new class leaves the old answers alone.
    classifier.partial_fit(x + 3, 6 * ["d"])
    if name == "gim-lmn":
        np.testing.assert_allclose(classifier.novelty(x), answers[1], atol=1e-3)
    else:
        assert classifier.score(x + 3, 6 * ["d"]) == 1
        assert "d" not in classifier.predict(x)
        assert len(classifier.unlearn(x + 3, 6 * ["d"]).classes_) == 2


@pytest.mark.parametrize(
    ("folder", "count"), [("format-1", 8), ("format-2", 11), ("format-3", 5), ("format-4", 3)]
)
def test_strategies_go_on_as_they_did(folder, count):
    stored = torch.load(STORED.with_name(folder) / "strategies.pt", weights_only=True)
    assert len(stored) == count
    for name, saved in stored.items():
        strategy = STRATEGIES[name](make_model())
        strategy.model.load_state_dict(saved["model"])
        strategy.load_state_dict(saved["strategy"])
        assert_near(next_gradient(strategy), saved["gradient"], 1e-3)


@pytest.mark.parametrize("name", ["gem staggered", "der++", "embedding reference"])
def test_a_checkpoint_of_two_ranks_opens(name):
    folder = STORED.with_name("checkpoint-1")
    saved = torch.load(folder / "expected.pt", weights_only=True)[name]
    strategy = STRATEGIES[name](make_model())
    strategy.model.load_state_dict(saved["model"])
    strategy.load_checkpoint(folder / name.split()[0].strip("+"))
    assert_near(next_gradient(strategy), saved["gradient"], 1e-3)


@pytest.mark.parametrize("name", ["results.json", "analytic.pt", "checkpoint-replay-seed0.pt"])
def test_a_newer_format_is_refused_by_name(name, tmp_path):
    path = shutil.copytree(STORED, tmp_path / "run") / name
    if name == "results.json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    else:
        torch.save(torch.load(path, weights_only=True) | {"format": 99}, path)

    def resume(_):
        run_experiment(
            write_data(tmp_path / "own.npz"), ["replay"], out=path.parent, resume=True, **SETTINGS
        )

    with pytest.raises(DataError, match=f"{name}: has format 99, and this fastcl reads up to"):
        (load_model if name == "analytic.pt" else resume)(path)
