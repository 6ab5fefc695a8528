"""Long sequences, glitches and many tasks."""

import csv
import io

import numpy as np
import pytest
import torch
from helpers import assert_near, small_gate

from fastcl.cli import main
from fastcl.data import Scaling, read_npz
from fastcl.experiments import SettingError, load_model, run_experiment
from fastcl.experiments.running.plan import Plan
from fastcl.nn import LMN

pytestmark = pytest.mark.usefixtures("no_report")

CORNERS = np.array([[0.0, 0], [0, 2], [2, 0], [2, 2]])


def write_constants(path, lengths, change=lambda frames: None):
    """Four classes, each a constant plus noise. Both splits have sequences of these lengths."""
    y, noise = np.arange(len(lengths)) % 4, np.random.default_rng(0)
    train, test = (
        CORNERS[y].repeat(lengths, 0) + noise.normal(0, 0.3, (sum(lengths), 2)) for _ in "ab"
    )
    change(train)
    np.savez(
        path, x_train=train, x_test=test, y_train=y, y_test=y, len_train=lengths, len_test=lengths
    )
    return path


@pytest.mark.parametrize("steps", [2000, pytest.param(20_000, marks=pytest.mark.deep)])
def test_gim_learns_long_sequences(steps):
    path = write_constants("long.npz", 12 * [steps])
    (run,) = run_experiment(path, steps=40, gate="analytic", gate_features=200, curve_points=0).runs
    assert (run.known_task_accuracy, run.final_accuracy, run.dropped_steps) == (1, 1, 0)


def test_dropped_steps_are_counted_and_too_many_fail(monkeypatch):
    path, calls = write_constants("a.npz", 8 * [5]), iter(range(99))
    clip = torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(
        torch.nn.utils, "clip_grad_norm_", lambda *own: clip(*own) / (next(calls) % 5 > 0)
    )
    results = run_experiment(path, "naive", steps=10)
    assert results.runs[0].dropped_steps == 4
    assert results.notes == ["naive-seed0 dropped 4 steps, whose gradients were not finite."]
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", clip)
    long = write_constants("b.npz", 4 * [3000])
    with pytest.raises(SettingError, match=r"task 0: \d+ of 30 steps were dropped.*stable_memory"):
        run_experiment(long, "a-lmn", steps=30, stable_memory=False)


@pytest.mark.parametrize("gate", ["autoencoder", "analytic"])
def test_a_model_trained_on_short_sequences_reads_long_ones(gate):
    run_experiment(write_constants("a.npz", 40 * [8]), **small_gate(gate, 200), out="run")
    model, x = load_model("run"), torch.tensor(CORNERS)[:, None].repeat(1, 20_000, 1)
    assert max(torch.linalg.matrix_norm(c.w_mm, 2) for c in model.gim.experts.cells) < 1 + 1e-6
    assert model.gim.predict_proba(model.inputs(x)).isfinite().all()
    with pytest.warns(RuntimeWarning, match=r"4 sequences are over twice as long as .* 8 steps"):
        model.predict(x)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("gim-lmn", {"gate_size": 8, "gate": "analytic"}),
        ("gim-lstm", {"gate_learning_rate": 0.1, "gate": "analytic"}),
        ("gim-lmn", {"gate_features": 9}),
        ("analytic", {"gate_weight_decay": 0.1}),
    ],
)
def test_a_setting_of_the_other_gate_is_refused(method, settings):
    with pytest.raises(SettingError, match=f"{next(iter(settings))} applies to the .* gate"):
        run_experiment(write_constants("a.npz", 8 * [5]), method, **settings)


def test_predict_invents_no_label_for_a_diverged_expert(capsys):
    run_experiment(write_constants("a.npz", 40 * [8]), steps=100, out="run")
    model = load_model("run")
    model.gim.experts.cells[1].w_mm.data = 1.2 * torch.eye(64)
    model.save("unstable.pt")
    assert main(["predict", "unstable.pt", write_constants("b.npz", [8, 8, 900, 8])]) == 1
    out, err = capsys.readouterr()
    labels = [row["label"] for row in csv.DictReader(io.StringIO(out))]
    assert (labels[:3], labels[3] in "23") == (["0", "1", ""], True)
    assert "1 sequences have no label, since the model diverges on them; the first is 2" in err


@pytest.mark.parametrize("value", [-999999, 9.97e36])
@pytest.mark.parametrize("count", [1, 40])
def test_a_glitch_leaves_the_scaling_as_it_was(value, count):
    frames = torch.stack([torch.randn(1000), (torch.arange(1000) % 2).float()], 1).double()
    clean = Scaling.fit(frames)
    frames[:count] = value
    assert_near(Scaling.fit(frames).spread, clean.spread, 0.06)


def test_rare_events_are_no_glitches():
    frames = torch.zeros(1000, 1)
    frames[:4, 0] = torch.tensor([100, 200, 300, 400])
    assert Scaling.fit(frames).spread.item() == 1


@pytest.mark.parametrize("gate", ["autoencoder", "analytic"])
def test_gim_learns_beside_a_glitch(gate):
    path = write_constants("a.npz", 80 * [8], lambda frames: frames[3].fill(9.97e36))
    assert run_experiment(path, steps=150, **small_gate(gate, 200)).mean("gim-lmn") == 1


def test_later_tasks_have_no_part_in_the_scaling():
    def scaling(path, **settings):
        plan = Plan(path, **settings)
        return plan.setup_of(plan.jobs[0]).stream.scaling

    first = read_npz(write_constants("a.npz", 8 * [5])).train.of_classes([0, 1])
    assert torch.equal(scaling("a.npz").spread, Scaling.fit(first.frames).spread)
    assert scaling("a.npz", scale_on="all-tasks").spread[0] > 2 * scaling("a.npz").spread[0]


@pytest.fixture
def frames_run(monkeypatch):
    """The padded frames of each call of an LMN."""
    sizes, states = [], LMN.states
    monkeypatch.setattr(
        LMN,
        "states",
        lambda self, x, *rest: sizes.append(x.shape[:2].numel()) or states(self, x, *rest),
    )
    return sizes


def test_one_long_sequence_is_not_the_length_of_all(frames_run):
    path = write_constants("a.npz", [20_000, *199 * [20]])
    run_experiment(path, ["gim-lmn", "gem"], steps=4, hidden_size=8, gate_size=4, out="run")
    assert main(["predict", "run", path]) == 0
    assert 20_000 <= max(frames_run) <= 2**16


@pytest.mark.parametrize("method", ["gim-lmn", "a-lmn"])
def test_scoring_runs_each_expert_about_once_on_each_task(frames_run, method):
    def calls(tasks):
        np.savez(
            "a.npz",
            x=np.random.default_rng(0).normal(size=(5 * tasks, 2, 1)),
            y=np.arange(5 * tasks) % tasks,
        )
        frames_run.clear()
        run_experiment("a.npz", method, tasks=tasks, steps=2, hidden_size=2, gate_size=2)
        return len(frames_run)

    assert calls(24) < 4.2 * calls(12)


@pytest.mark.parametrize("gate", ["autoencoder", "analytic"])
def test_kept_scores_are_those_of_predict(gate):
    results = run_experiment("digits", steps=15, **small_gate(gate, 100), out="run")
    plan, gim = Plan("digits"), load_model("run").gim
    batches = [next(task.test.batches(999)) for task in plan.setup_of(plan.jobs[0]).stream.tasks]
    expected = [(gim.predict(x, n) == y).double().mean().item() for x, n, y in batches]
    assert results.runs[0].accuracy_matrix[-1] == expected
