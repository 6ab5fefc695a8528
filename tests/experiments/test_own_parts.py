"""Experiments on the user's own method, model and data."""

import csv
import dataclasses
import random
from pathlib import Path

import data_files
import numpy as np
import pytest
import torch
from outside_methods import Balanced, Buffered
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fastcl.cli import main
from fastcl.data import DataError, collate_sequences
from fastcl.experiments import Setting, SettingError, load_results, register_method, run_experiment
from fastcl.experiments.methods import methods_for
from fastcl.strategies import GEM, Naive

FAST = {"steps": 40, "learning_rate": 0.03, "curve_points": 1}


class Points(Dataset):
    """In NumPy's float64, with noise from every global generator, as augmentations have."""

    def __init__(self, count, labels=range(6)):
        self.count, self.labels = count, list(labels)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        label = index % len(self.labels)
        noise = np.random.randn(6) + torch.randn(6).numpy() + random.random()
        return np.eye(6)[label] + 1 + 0.05 * noise, self.labels[label]


def make_model():
    return nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Dropout(0.05), nn.Linear(24, 6))


def outcome(results):
    return [dataclasses.replace(run, train_seconds=0) for run in results.runs]


def run_points(methods, **options):
    return run_experiment(
        (Points(120), Points(36)), methods, **{"model": make_model} | FAST | options
    )


def test_an_outside_method_runs_beside_gem_and_resumes(monkeypatch):
    methods = {"mine/v2": lambda model: Buffered(model), "gem": "gem", "plain": "naive"}
    whole = run_points(methods, shuffle_classes=True)
    assert min(whole.mean("mine/v2"), whole.mean("gem")) > 0.8 > 0.5 > whole.mean("plain")

    def interrupt(self, loader, remember=Buffered.remember_task):
        if self.tasks_done == 2:
            raise KeyboardInterrupt
        remember(self, loader)

    with monkeypatch.context() as patch:
        patch.setattr(Buffered, "remember_task", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_points(methods, shuffle_classes=True, out="run")
    again = {"shuffle_classes": True, "out": "run", "resume": True}
    with pytest.raises(
        DataError, match=r"another method.*state is from Buffered, not from Balanced"
    ):
        run_points({"mine/v2": Balanced}, **again)
    with pytest.raises(
        SettingError, match="model was 'Sequential, 318 parameters', and is 'Linear"
    ):
        run_points(methods, model=nn.Linear(6, 6), **again)
    assert outcome(run_points(methods, **again)) == outcome(whole) == outcome(load_results("run"))
    assert "mine/v2" in Path("run/report.html").read_text()


def test_every_strategy_takes_a_model_with_no_linear_layer_and_a_module_is_copied():
    model = nn.Sequential(nn.Unflatten(1, (6, 1)), nn.Conv1d(6, 6, 1), nn.Flatten())
    before = model[1].weight.clone(), np.random.get_state()[1].copy(), random.getstate()
    methods = [name for name in methods_for("datasets") if name != "embedding"]
    results = run_points(methods, model=model, steps=3, fisher_samples=4)
    assert [(run.method, run.drift) for run in results.runs] == [(name, None) for name in methods]
    assert torch.equal(model[1].weight, before[0])
    assert (np.random.get_state()[1] == before[1]).all()
    assert random.getstate() == before[2]


def test_a_list_of_pairs_gives_the_tasks_and_whole_numbers_keep_their_outputs():
    pairs = [(Points(20, own), Points(8, own)) for own in ([4, 1], [1, 5], [0])]
    results = run_experiment(pairs, "joint", model=make_model, steps=1)
    assert results.settings["tasks"] == [["1", "4"], ["1", "5"], ["0"]]
    with pytest.raises(
        SettingError, match=r"must return logits \[B, 6\], got torch.float32 \[2, 4\]"
    ):
        run_experiment(pairs, "joint", model=nn.Linear(6, 4))


def test_text_labels_and_a_built_in_network():
    results = run_experiment((Points(60, "zyxw"), Points(20, "zyxw")), "online-replay", **FAST)
    assert results.settings["tasks"] == [["w", "x"], ["y", "z"]]
    assert results.mean("online-replay") > 0.9


def test_the_mask_reaches_a_strategy_that_the_user_built():
    results = run_points({"own": Naive, "naive": "naive"}, task_incremental=True)
    assert results.runs[0].curve == results.runs[1].curve
    assert results.mean("own") == results.mean("own", "known_task_accuracy")


class Pooling(nn.Linear):
    def forward(self, x, lengths):
        return super().forward(x.sum(1) / lengths[:, None])


def test_ragged_samples_are_sequences_for_gim_and_for_the_model():
    data = [(torch.eye(4)[n % 4].repeat(2 + n % 3, 1), n % 4) for n in range(48)]
    methods = {"gim": "gim-lmn", "own": GEM}
    # At the usual rate of these tests, an expert of 64 units saturates on some seeds.
    settings = FAST | {"learning_rate": 0.01, "steps": 100, "seeds": range(3)}
    results = run_experiment((data, data), methods, model=Pooling(4, 4), **settings)
    assert (results.mean("gim"), results.mean("own", "known_task_accuracy")) == (1, 1)
    assert "These methods train their own network, not yours: gim." in results.notes
    options = {"model": Pooling(4, 4), "collate": collate_sequences}
    assert run_experiment((data, data), "joint", **options, **FAST).mean("joint") == 1
    with pytest.raises(SettingError, match=r"forward must take \(x, lengths\)"):
        run_experiment((data, data), "naive", model=nn.Linear(4, 4))


def test_sequences_of_one_length_need_no_lengths():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    assert run_experiment("digits", "replay", model=model, **FAST).mean("replay") > 0.8


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(("shape", "flags"), [((12, 12, 3), ""), ((6, 6), "--kind images")])
def test_images_in_an_npz(shape, flags):
    x, y = data_files.class_images(120, 4, shape)
    np.savez("images.npz", x=x, y=y)
    command = "run images.npz --method der++ --steps 30 --hidden-size 16 --learning-rate 0.01"
    assert main(f"{command} --out a {flags}".split()) == 0
    assert load_results("a").mean("der++") > 0.8
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].size, 4))
    results = run_experiment("images.npz", {"own": Buffered}, model=model, kind="images", **FAST)
    assert results.mean("own") > 0.8


def test_each_seed_has_its_own_order_of_classes_and_the_report_says_which():
    command = "run digits --method naive,replay --steps 2 --shuffle-classes --out a --seeds"
    assert main(f"{command} 1".split()) == main(f"{command} 0,1 --resume".split()) == 0
    runs = load_results("a").runs
    first, second, *others = (run.task_classes for run in runs)
    assert others == [first, second]
    assert first != second
    assert sorted(label for task in first for label in task) == list("0123456789")
    assert set(runs[1].drift["labels"]) == set(second[0])
    rows = list(csv.DictReader(Path("a/results.csv").read_text().splitlines()))
    assert rows[1]["classes"].startswith(", ".join(second[0]))
    assert f"task 0 with seed 1: {', '.join(second[0])}" in Path("a/report.html").read_text()


@pytest.mark.usefixtures("no_report")
def test_a_registered_method_gets_flags_and_sweeps(own_file, capsys):
    built = []

    def make(model, memory_size, weight):
        built.append((memory_size, weight))
        return Balanced(model, memory_size, weight)

    for _ in range(2):
        register_method("mine", make, "balanced", ["memory_size"], weight=Setting(1.0, "A weight."))
    command = f"run {own_file} --method mine --steps 2 --memory-size 7"
    assert main(f"{command} --weight 3 --out a".split()) == 0
    assert main(f"{command} --sweep weight=0,2 --out b".split()) == 0
    assert set(built) == {(7, 3), (7, 0), (7, 2)}
    assert [run.settings["weight"] for run in load_results("b").runs] == [0, 2]
    assert main(f"{command} --weight=-1".split()) == 1
    assert "weight must be a number from 0" in capsys.readouterr().err


def test_the_settings_of_the_online_methods_reach_them(own_file):
    def kept_and_losses(method, **settings):
        (run,) = run_experiment(own_file, method, steps=4, **settings).runs
        return run.memory_bytes, run.curve

    assert kept_and_losses("der++", capacity=5)[0] < kept_and_losses("der++", capacity=50)[0]
    replay, der = (
        kept_and_losses(m, alpha=0, beta=1, sample_size=0) for m in ("online-replay", "der++")
    )
    assert replay[1] == der[1] != kept_and_losses("der++", sample_size=0)[1]


SHARED = make_model()


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: run_points("gem", model=lambda: SHARED), "must build new weights on each call"),
        (
            lambda: run_points("gem", model=lambda: nn.Linear(5, 6)),
            r"fails on the inputs .*\[2, 6\]",
        ),
        (lambda: run_points("gem", model="resnet"), "model must be an nn.Module"),
        (lambda: run_points("gem", hidden_size=3), "hidden_size shapes the built-in networks"),
        (lambda: run_points("gim-lmn"), 'pass kind="sequences"'),
        (lambda: run_points([Buffered]), "give your own method a name"),
        (
            lambda: run_points({"a": "gem", "b": lambda _: Naive(SHARED)}),
            "b: .*on the model that it",
        ),
        (lambda: run_points({"a": lambda model: model}), "must give a Strategy, got Sequential"),
        (lambda: run_points({"a": lambda model: GEM(model, 0)}), "a: memory_size must be"),
        (lambda: run_experiment("digits", "gim-lmn", model=make_model), "builds its own network"),
        (lambda: run_experiment("copy", shuffle_classes=True), "no classes can be shuffled"),
        (lambda: run_experiment(Points(6)), "a pair .train, test. of Datasets.*got Points"),
        (lambda: run_experiment(2 * [DataLoader(Points(6))]), "got DataLoader, DataLoader"),
        (lambda: run_experiment((Points(4, "ab"), Points(4, "ac"))), "'c', which training lacks"),
        (lambda: run_experiment(2 * [Points(4, [0.5])]), "must name a class, got 0.5"),
        (lambda: run_experiment(2 * [TensorDataset(*torch.ones(2, 4).long())]), "pass model="),
        (lambda: register_method("gem", GEM), "gem is built in"),
        (lambda: register_method("a", GEM, margin=Setting(1, "")), "margin is taken"),
        (lambda: register_method("a", GEM, seeds=Setting(1, "")), "seeds is taken"),
        (lambda: register_method("a", GEM, uses=["size"]), "existing settings, got 'size'"),
    ],
)
def test_misuse_is_named(misuse, cause):
    with pytest.raises((DataError, SettingError), match=cause):
        misuse()
