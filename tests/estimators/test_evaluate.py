"""`evaluate`, `fastcl evaluate`, and what else holds recordings out."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import run
from gestures import CLASSIFIERS, SMALL, gestures
from helpers import run_python
from hypothesis import given, settings
from hypothesis import strategies as st
from logs import classes_in, log, written
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, TimeSeriesSplit

from fastcl.analytic.features import SequenceFeatures
from fastcl.data import DataError
from fastcl.data.any_file import read_paths
from fastcl.data.holding_out import folds_of
from fastcl.data.recordings import Recordings, TableOptions
from fastcl.estimators import FeatureClassifier, evaluate, folds
from fastcl.experiments import run_experiment


def overlapping(seed, count=240):
    """Three classes that are hard to tell apart, so that any other model would answer otherwise."""
    random, y = np.random.default_rng(seed), np.arange(count) % 3
    return (
        random.normal(0.15 * y[:, None, None], 1, (count, 12, 2)),
        y,
        random.integers(0, 9, count),
    )


@pytest.mark.parametrize("splitter", [GroupKFold(4), TimeSeriesSplit(3)], ids=["groups", "nested"])
@pytest.mark.parametrize("kind", ["sequences", "vectors", "many vectors"])
def test_it_equals_refitting_on_each_fold(kind, splitter):
    X, y, groups = overlapping(0, 3000 if kind == "many vectors" else 240)
    classifier = SMALL() if kind == "sequences" else FeatureClassifier(features=90, random_state=0)
    X = X if kind == "sequences" else X.reshape(len(X), -1)
    splits = [*splitter.split(X, y, groups if isinstance(splitter, GroupKFold) else None)]
    expected = {}
    for learned, held in splits:
        answers = clone(classifier).fit(X[learned], y[learned]).predict(X[held])
        expected |= zip(held.tolist(), answers.tolist(), strict=True)
    result = evaluate(classifier, X, y, cv=splits)
    assert dict(zip(result.samples, result.predicted, strict=True)) == expected
    assert 0.35 < result.accuracy < 0.8
    assert not hasattr(classifier, "classes_")


def test_each_sample_passes_through_the_features_once_if_they_fit(monkeypatch):
    X, y, groups = overlapping(0)
    rows, compute = [], SequenceFeatures.__call__
    monkeypatch.setattr(
        SequenceFeatures, "__call__", lambda self, x, n: rows.append(len(x)) or compute(self, x, n)
    )
    kept = evaluate(SMALL(), X, y, groups=groups)
    assert sum(rows) == len(X)
    monkeypatch.setattr(folds, "_MOST_KEPT", 0)
    assert evaluate(SMALL(), X, y, groups=groups) == kept
    assert sum(rows) == 3 * len(X)


def test_a_gim_is_refitted():
    X, y = gestures(["wave", "NA"], 8)
    assert evaluate(CLASSIFIERS["gim-lstm"](), X, y, cv=2).recall == {"NA": 1, "wave": 1}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"groups": [1, 2]}, r"groups must have shape \[240\]"),
        ({"groups": 240 * ["Ann"]}, "two groups"),
        ({"cv": 1}, "two folds"),
        ({"cv": [([0, 1], [1, 2])]}, "others to score"),
    ],
)
def test_folds_that_cannot_be_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        evaluate(SMALL(), *overlapping(0)[:2], **options)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 3)] * 2, st.integers(1, 30)), min_size=1, max_size=12))
def test_no_fold_scores_what_it_has_learned_in_part(recordings):
    """Each recording has a file, a label and a number of windows, which overlap by half."""
    recordings.sort(key=lambda recording: recording[0])
    numbers = np.repeat(np.arange(len(recordings)), [count for *_, count in recordings])
    files, labels = (np.array([str(recordings[n][part]) for n in numbers]) for part in (0, 1))
    starts = 5 * np.arange(len(numbers)) + 5 * numbers
    lengths = np.full(len(starts), 10)
    data = Recordings(None, starts, lengths, [*labels], {"file": [*files]}, recordings=numbers)
    try:
        splits = folds_of(data).splits
    except DataError:
        assert len({*labels}) == len(recordings) and max(np.bincount(numbers)) < 5  # noqa: PT018
        return
    scored = np.concatenate([held for _, held in splits])
    assert len({*scored}) == len(scored)
    for learned, held in splits:
        assert {*labels[held]} <= {*labels[learned]}
        for sample in held:
            kin = learned[numbers[learned] == numbers[sample]]
            assert (starts[kin] + 20 <= starts[sample]).all()
            assert not len(kin) or len({*numbers[labels == labels[sample]]}) == 1


def meaningless(seed, takes=6):
    """Each recording has an offset of its own, by which its windows can be told."""
    random = np.random.default_rng(seed)
    for label in "abcd":
        for take in range(takes):
            values = random.normal(size=(200, 3)) + 3 * random.normal(size=3)
            written(f"data/{label}/{take}.csv", pd.DataFrame(values.round(4), columns=[*"xyz"]))


def test_meaningless_labels_score_near_chance():
    scores = []
    for seed in range(8):
        meaningless(seed)
        data = read_paths([Path("data")], TableOptions(window=25), is_training=True)
        X, y = data.series(), data.labels
        scores.append(
            [evaluate(SMALL(), X, y, cv=cv).accuracy for cv in (folds_of(data).splits, 5)]
        )
    by_files, by_windows = np.mean(scores, 0)
    assert 0.15 < by_files < 0.35
    assert by_windows > 0.8


@pytest.mark.parametrize("validation", [False, True])
def test_a_run_holds_out_whole_recordings(validation):
    meaningless(0, takes=10)
    results = run_experiment(
        "data", "analytic", table={"window": 25}, gate_features=150, validation=validation
    )
    assert results.mean("analytic") < 0.6
    assert "whole files were held out: 64 of 320 windows" in " ".join(results.notes)


@pytest.fixture
def like(capsys):
    """A small model, whose arguments make the command quick."""
    SMALL().fit([log("walk", 40)[["x", "y"]]], ["a"]).blank().save("like.pt")
    return lambda flags: json.loads(run(capsys, f"evaluate {flags} --like like.pt --json").out)


def test_the_command_shows_a_mislabelled_file_and_compares_windows(capsys):
    written(classes_in("data", 4) / "walk/<b>.csv", log("run", seed=9))
    out, _ = run(capsys, "evaluate data --window 40,100 --folds 3 --report out/page.html")
    assert "% of 45\n     100   88.9% of 18\nThe rest is for the window of 100 rows" in out
    assert "  walk   80.0% of 10, taken for run 20.0%\n" in out
    assert "0.0% of 2 in data/walk/<b>.csv" in out
    page = Path("out/page.html").read_text()
    assert all(text in page for text in ("walk/&lt;b&gt;.csv", "2 of walk got run", "100 rows"))
    assert "<b>" not in page


def test_a_group_is_a_column_or_a_pattern(like):
    tables = []
    for number, person in enumerate(["7", "8", "9"]):
        for name in "walk", "run":
            table = log(name, 100, [number, len(name)])
            written(f"data/{name}/day1-subject{person}.csv", table)
            tables.append(table.assign(person=person, label=name))
    written("all.csv", pd.concat(tables))
    expected = {person: {"accuracy": 1, "samples": 4} for person in "789"}
    assert like("all.csv --window 40 --by person --ignore person")["groups"] == expected
    assert like(r"data --window 40 --by subject(\d)")["groups"] == expected


def test_one_recording_a_class_holds_out_its_tail_and_a_copy_is_no_second(like):
    written(classes_in("data") / "walk/copy.csv", Path("data/walk/0.csv").read_text())
    result = like("data --window 20")
    assert (result["samples"], result["confusion"]) == (4, [[2, 0], [0, 2]])
    assert "tails" in result["notes"][0]
    assert "10 samples repeat" in " ".join(result["notes"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("data", "nothing can be held out"),
        ("data --window 20 --by person", "has no column 'person'"),
        ("data --window 20 --by csv", "the one value 'csv'"),
        ("data --window 20 --by (", "no pattern"),
        ("data --window 20 --report data/run/0.csv", "must end in .html"),
        ("data/run --window 20 --class run", "the one class"),
    ],
)
def test_what_cannot_be_scored_is_named(capsys, flags, cause):
    classes_in("data")
    assert cause in run(capsys, f"evaluate {flags}", 1).err


def test_a_stored_model_is_scored_on_the_test_split_and_harm_is_shown(like, capsys):
    classes_in("data/train")
    classes_in("data/test", seed=1)
    assert "walk  100.0% of 5\n" in run(capsys, "learn m.pt data --window 40 --like like.pt").out
    out, err = run(capsys, "evaluate data --model m.pt --json")
    assert (json.loads(out)["recall"], "flatter" in err) == ({"run": 1, "walk": 1}, False)
    assert "learned 10 of these 10" in run(capsys, "evaluate data/train --model m.pt").err

    written("data/test/jump/a.csv", log("jump"))
    written("more/run/a.csv", log("walk", 2000, seed=5))
    written("more/jump/a.csv", log("jump", seed=5))
    out, _ = run(capsys, "learn m.pt more --test data --forget walk")
    assert "jump  100.0% of 5, new\n  run   100.0% of 5, before 100.0%\n" in out
    assert "walk    0.0% of 5, not learned, before 100.0% (-100.0)" in out


def test_long_work_shows_its_progress(like, capsys, monkeypatch):
    learn = f"learn m.pt {classes_in('data')} --window 40 --like like.pt"
    assert "Reading" not in run(capsys, learn).err
    monkeypatch.setattr("fastcl._progress.QUIET_SECONDS", 0)
    err = run(capsys, "predict m.pt data").err + run(capsys, "unlearn m.pt data/run").err
    err += run(capsys, "learn m.pt data/run --class run").err
    for work in ("Reading", "Reading files", "Predicting", "Unlearning", "Learning"):
        assert f"{work} 100%" in err


def test_the_operators_are_there_once_torch_and_fastcl_are():
    for imports in "import torch, fastcl", "import fastcl.ops, torch":
        assert run_python(f"{imports}; torch.ops.fastcl.lmn_forward").returncode == 0


def test_help_needs_no_torch():
    result = run_python(
        "import contextlib, sys; from fastcl import cli\n"
        "for command in [[], *([name] for name in cli._COMMANDS)]:\n"
        "    with contextlib.suppress(SystemExit): cli.main([*command, '--help'])\n"
        "print({'torch', 'numpy'} & {*sys.modules})"
    )
    assert (result.stdout.count("usage:"), result.stdout[-6:]) == (13, "set()\n")
