"""A compact classifier in Python and in ONNX."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from commands import run
from device_cases import assert_alike, compact, samples, whole

from fastcl.analytic.compact import choice
from fastcl.analytic.compact.costs import costs_of
from fastcl.estimators import SequenceClassifier, evaluate, load

KINDS = "sequences", "vectors"
EVERY_KIND = *KINDS, "sequences with an offset", "vectors with an offset"


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("count", [60, 2500])  # The larger has pooled its scatter.
def test_it_is_the_model_that_its_columns_would_have_learned(kind, count):
    X, y = samples(kind, count)
    small = whole(kind, count=count, features=100).compact(64)
    assert small._learned.model.features.width == 64
    assert_alike(small, small.blank().fit(X, y), samples(kind, 30, seed=1)[0])


@pytest.mark.parametrize("kind", KINDS)
def test_it_learns_merges_unlearns_and_is_stored_like_any_other(kind):
    (X, y), (new, labels) = samples(kind, 60), samples(kind, 40, classes=4, seed=1)
    small = compact(kind).partial_fit(new[:25], labels[:25])
    small.merge(pickle.loads(pickle.dumps(small.blank().fit(new[25:], labels[25:]))))
    small.unlearn(X[:10], y[:10]).save("small.pt")
    expected = small.blank().fit(np.r_[X[10:], new], np.r_[y[10:], labels])
    assert_alike(load("small.pt"), expected, X)
    assert "Compact: 96 columns" in small.summary()
    with pytest.raises(ValueError, match="unlike features"):
        small.merge(whole(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_few_columns_are_nearly_as_good_as_all(kind):
    test = samples(kind, 600, seed=9)
    models = [whole(kind, seed, count=150) for seed in range(3)]
    assert np.mean([m.compact(32).score(*test) - m.score(*test) for m in models]) > -0.03


def test_each_step_takes_the_column_that_most_lowers_the_error(monkeypatch):
    monkeypatch.setattr(choice, "_THRIFT", 0)
    model = whole("vectors", features=16)._learned.model
    scales = [torch.full((sums.width,), 0.3, dtype=torch.float64) for sums in model.sums]
    chosen = choice._forward_selection([*model.sums], scales, costs_of(model.features), 6).tolist()

    means = 0.3 * torch.cat([sums.means() for sums in model.sums], 1)
    between = (means - means.mean(0)).T * 20**0.5
    within = torch.block_diag(*(0.09 * choice.gram.matrix(s.scatter()) for s in model.sums))
    total = within + between @ between.T + torch.eye(len(within))

    def explained(columns):
        weight = torch.linalg.solve(total[columns][:, columns], between[columns])
        return (between[columns] * weight).sum()

    for step, column in enumerate(chosen):
        others = {*range(len(total))} - {*chosen[:step]}
        assert column == max(others, key=lambda other: explained([*chosen[:step], other]))


def test_columns_that_share_a_filter_are_preferred(monkeypatch):
    model = whole("sequences", features=2000)
    thrifty = model.compact(128).device_sizes()
    monkeypatch.setattr(choice, "_THRIFT", 0)
    assert thrifty.operations < 0.8 * model.compact(128).device_sizes().operations


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("columns", [1, 96])
def test_onnx_agrees_and_holds_the_chosen_columns_alone(kind, columns):
    small, (X, _) = compact(kind, columns=columns), samples(kind, 12, seed=1)
    small.export_onnx("small.onnx")
    session = onnxruntime.InferenceSession("small.onnx")
    inputs = {"x": X.astype(float) if "double" in session.get_inputs()[0].type else X}
    if X.ndim == 3:
        inputs["lengths"] = np.array([40, 1, 2, 9, 17, 33] * 2)
        X = [x[:length] for x, length in zip(X, inputs["lengths"], strict=True)]
    np.testing.assert_allclose(
        np.c_[*session.run(None, inputs)], np.c_[small.answers(X)], atol=1e-3
    )
    assert sum(np.prod(each.dims) for each in onnx.load("small.onnx").graph.initializer) < 9000


def test_what_cannot_be_compact_is_refused(caplog):
    classifier = whole("sequences")
    gim = SequenceClassifier("gim-lmn", steps=1, features=20).fit(*samples("sequences", 9))
    for call, cause in [
        (lambda: classifier.compact(0), "at least 1"),
        (lambda: classifier.compact(5000), "at most"),
        (lambda: classifier.compact(8).compact(4), "only once"),
        (copy.copy(classifier).forget([1, 2]).compact, "teach it two"),
        (gim.compact, "only an analytic"),
        (lambda: classifier.export_c("c"), "call compact first"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    assert copy.copy(classifier).set_params(max_novelty=0.6).compact(8).max_novelty is None
    assert "no limit yet" in caplog.text


def test_evaluate_scores_each_folds_own_choice(capsys):
    X, y = samples("sequences", 90)
    classifier, held = SequenceClassifier(features=200, random_state=0), np.arange(60, 90)
    result = evaluate(classifier, X, y, cv=[(np.arange(60), held)], columns=16)
    assert result.predicted == classifier.fit(X[:60], y[:60]).compact(16).predict(X[60:]).tolist()

    np.savez("data.npz", x=X, y=y)
    command = "evaluate data.npz --columns 8,64 --folds 2"
    few, more = json.loads(run(capsys, f"{command} --json --report page.html").out)["columns"]
    assert (few["columns"], few["flash"] < more["flash"], more["accuracy"] > 0.5) == (8, True, True)
    assert f"{more['operations']:,}" in Path("page.html").read_text()
    assert f"{more['operations']:,}" in run(capsys, command).out
