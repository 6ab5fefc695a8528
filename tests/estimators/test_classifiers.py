import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from gestures import CLASSIFIERS, LEVELS, SMALL, gestures, taught
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastcl.data import DataError
from fastcl.estimators import FeatureClassifier, SequenceClassifier, load
from fastcl.experiments import load_model, run_experiment
from fastcl.nn import RidgeHead

every = pytest.mark.parametrize("name", CLASSIFIERS)
KNOWN = ["007", "=1+1", "NA", "wave"]


@parametrize_with_checks([FeatureClassifier(features=200)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("count", [7, 1500])
def test_the_head_is_ridge_regression_however_it_is_fed(count):
    x, y, head = (
        torch.randn(count, 20).double() / 4,
        torch.arange(count) * 5 // count,
        RidgeHead(20, 0.5),
    )
    for rows in torch.arange(count).split(3):
        head.add(x[rows], y[rows])
    expected = torch.linalg.solve(x.T @ x + 0.5 * torch.eye(20), x.T @ torch.eye(5).double()[y])
    torch.testing.assert_close(head.weight, expected, atol=1e-4, rtol=0)
    other = RidgeHead(20, 0.5)
    other.load_state_dict(head.state_dict())
    assert torch.equal(other(x), head(x))


@every
def test_it_learns_on_and_survives_a_file_and_a_pickle(name):
    before, classifier, (X, y) = (
        torch.get_rng_state(),
        taught(CLASSIFIERS[name]),
        gestures(KNOWN, seed=9),
    )
    assert torch.equal(torch.get_rng_state(), before)
    assert (classifier.classes_.tolist(), classifier.class_count_.tolist()) == (
        KNOWN,
        [12, 12, 12, 24],
    )
    assert classifier.score(X, y) == 1
    assert classifier.novelty(gestures(["café"])[0]).min() > np.median(classifier.novelty(X))

    classifier.save("model.pt")
    copies = load("model.pt"), pickle.loads(pickle.dumps(classifier))
    for each in (classifier, *copies):
        each.partial_fit(*gestures(["café"]))
    for each in copies:
        np.testing.assert_allclose(each.predict_proba(X), classifier.predict_proba(X), atol=1e-3)


def vectors(labels, count=12, seed=0):
    X, y = gestures(labels, count, seed)
    return np.stack([x[0] for x in X]), y


@pytest.mark.parametrize(("make", "data"), [(SMALL, gestures), (FeatureClassifier, vectors)])
def test_order_and_split_change_nothing(make, data):
    (X, y), (unseen, _), results = data(LEVELS, seed=1), data(LEVELS, seed=2), []
    order = np.random.default_rng(0).permutation(len(y))
    for calls in ([np.arange(len(y))], np.array_split(order, 7), order[::-1, None]):
        classifier = make(features=150, random_state=0).partial_fit(*data(["wave", "007"]))
        for number, rows in enumerate(calls):
            classifier.partial_fit([X[row] for row in rows], y[rows])
            if number == 3:
                classifier.save("model.pt")
                classifier = load("model.pt")
        results.append(np.c_[classifier.predict_proba(unseen), classifier.novelty(unseen)])
    for result in results[1:]:
        np.testing.assert_allclose(result, results[0], atol=1e-4)


@pytest.mark.parametrize(
    ("make", "data"), [(partial(SMALL, length=8), gestures), (FeatureClassifier, vectors)]
)
def test_a_first_call_of_one_sample_spoils_nothing_and_is_not_kept(make, data):
    X, y = data(LEVELS)
    make(features=150, random_state=0).partial_fit(X[:1], y[:1]).save("model.pt")
    grown, whole = (
        load("model.pt").partial_fit(X[1:], y[1:]),
        make(features=150, random_state=0).fit(X, y),
    )
    np.testing.assert_allclose(grown.predict_proba(X), whole.predict_proba(X), atol=1e-4)
    assert X[0].tobytes() not in pickle.dumps(grown)
    sizes = [len(pickle.dumps(whole.partial_fit(*data(LEVELS, 400)))) for _ in range(2)]
    assert abs(sizes[0] - sizes[1]) < 200


def test_a_class_of_few_samples_is_not_drowned():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(2200, 8)), np.arange(2200) % 2
    X[:, 0] += 3 * y
    X[2000:, 1] += 3
    y[2000:] = 2
    classifier = FeatureClassifier(features=300, random_state=0).fit(X[:2005], y[:2005])
    assert classifier.score(X[2005:], y[2005:]) > 0.6


@every
def test_a_forgotten_label_is_not_predicted_until_it_is_learned_again(name):
    classifier, (X, y) = taught(CLASSIFIERS[name]), gestures(["=1+1"], seed=9)
    before = classifier.novelty(X)
    assert classifier.forget("=1+1").classes_.tolist() == ["007", "NA", "wave"]
    np.testing.assert_allclose(classifier.predict_proba(X).sum(1), 1)
    assert (classifier.novelty(X) > before).all()
    assert classifier.partial_fit(X[:3], y[:3]).score(X, y) == 1


def test_every_container_gives_the_same_answer():
    X, y = gestures(LEVELS, lengths=(6, 7))
    x, frames = np.stack(X), [pd.DataFrame(own, columns=["a", "b", "c"]) for own in X]
    classifier = SMALL().fit(x, y)
    expected, objects = classifier.predict_proba(x), np.fromiter(X, object)
    for form in (X, objects, pd.Series(X), x.tolist(), torch.tensor(x).requires_grad_(), frames):
        np.testing.assert_allclose(SMALL().fit(form, pd.Series(y)).predict_proba(form), expected)
    flipped = x.swapaxes(1, 2)
    np.testing.assert_allclose(
        SMALL(channels_first=True).fit(flipped, y).predict_proba([*flipped]), expected
    )
    reordered = SMALL().fit([own[["c", "a", "b"]] for own in frames], y)
    np.testing.assert_allclose(reordered.predict_proba(frames), expected)
    np.testing.assert_allclose(reordered.predict_proba(x[..., [2, 0, 1]]), expected)
    single = SMALL().fit(pd.DataFrame(x[..., 0]), y)
    np.testing.assert_allclose(single.predict_proba(x[..., 0]), single.predict_proba(x[..., :1]))


def test_scikit_learns_tools_take_ragged_lists():
    X, y = gestures(LEVELS)
    pipeline = make_pipeline(FunctionTransformer(lambda X: [x[:, :2] for x in X]), SMALL())
    assert cross_val_score(pipeline, X, y, cv=3).min() == 1
    search = GridSearchCV(SMALL(), {"features": [1, 100]}, cv=2).fit(X, y)
    assert search.best_params_ == {"features": 100}


def test_whole_numbers_and_their_text_are_one_label():
    X, _ = gestures(["wave", "007"])
    assert SMALL().fit(X, 12 * [10, 2]).partial_fit(X[:2], ["10", "3"]).classes_.tolist() == [
        2,
        3,
        10,
    ]
    assert SMALL().fit(X, 12 * ["1", "2"]).partial_fit(X[:2], [1, 3]).classes_.tolist() == list(
        "123"
    )


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (
            lambda clf, X, y: clf.partial_fit([x[:, :2] for x in X], y),
            "has 2 channels, and the model reads 3",
        ),
        (lambda clf, X, y: clf.partial_fit([*X[1:], X[0] * np.inf], y), "infinity"),
        (lambda clf, X, y: clf.fit([*X[1:], X[0][:0]], y), "sequence 11 must be"),
        (lambda clf, X, y: clf.fit([x[:, :2] for x in X], y[1:]), "12 samples, and y has 11"),
        (lambda clf, X, y: clf.partial_fit(X, np.arange(12)), "all text or all numbers"),
        (lambda clf, X, y: clf.partial_fit(X, np.arange(12) / 7), "continuous"),
        (
            lambda clf, X, y: clf.set_params(method="gim-lmn").partial_fit(X, y),
            "has the method analytic",
        ),
        (lambda clf, X, y: clf.set_params(length=99).partial_fit(X, y), "has the length"),
        (lambda clf, X, y: clf.set_params(method="rocket").fit(X, y), "method must be one of"),
        (lambda clf, X, y: clf.forget(["wave", "café"]), "no label 'café'"),
        (lambda clf, X, y: clf.forget(KNOWN), "all of its labels"),
    ],
)
def test_misuse_is_named_and_changes_nothing(misuse, cause):
    classifier, (X, y) = taught(SMALL), gestures(["café"])
    before = classifier.predict_proba(X)
    with pytest.raises(ValueError, match=cause):
        misuse(classifier, X, y)
    assert np.array_equal(classifier.predict_proba(X), before)


def test_gim_takes_the_analytic_gate_by_default():
    """These differ only in their rate, with any phase, which autoencoders hardly learn."""
    random, rates = np.random.default_rng(0), np.tile([0.5, 0.8, 1.2, 1.7], 20)
    X, y = np.sin(rates[:, None] * np.arange(60) + random.uniform(0, 7, (80, 1))), np.arange(80) % 4
    classifier, is_new = SequenceClassifier("gim-lmn", steps=20, features=300), np.arange(80) >= 40
    for task in (y < 2, y >= 2):
        classifier.partial_fit(X[task & ~is_new], y[task & ~is_new])
    assert classifier.score(X[is_new], y[is_new]) >= 0.95


@pytest.mark.parametrize(
    "arguments",
    [
        {"gate": "autoencoder"},
        {"hidden_size": 8},
        {"steps": 5},
        {"length": 9, "method": "gim-lmn"},
        {"features": 9, "method": "gim-lmn", "gate": "autoencoder"},
    ],
    ids=str,
)
def test_an_argument_that_would_do_nothing_is_refused(arguments):
    with pytest.raises(ValueError, match=f"^{next(iter(arguments))} does nothing with"):
        SequenceClassifier(**arguments).fit(*gestures(KNOWN))


@pytest.mark.parametrize("change", [{"gate": "autoencoder"}, {"hidden_size": 9}, {"features": 9}])
def test_a_gim_refuses_another_shape_for_a_later_call(change):
    classifier = SequenceClassifier("gim-lmn", steps=1, features=20).fit(*gestures(KNOWN))
    with pytest.raises(ValueError, match=f"the model has the {next(iter(change))} "):
        classifier.set_params(**change).partial_fit(*gestures(KNOWN))


@pytest.mark.parametrize("method", ["gim-lmn", "analytic"])
def test_a_runs_model_answers_as_it_was_scored_and_learns_on(method, monkeypatch):
    monkeypatch.setattr("fastcl.experiments.report.render_page", lambda _: "")
    X, y = gestures(KNOWN, lengths=(6, 7))
    np.savez("a.npz", x_train=X, y_train=y, x_test=X, y_test=y)
    settings = {"gate_features": 150} if method == "analytic" else {"steps": 60}
    results = run_experiment("a.npz", method, out="run", **settings)
    classifier = load("run")
    assert isinstance(classifier, SequenceClassifier)
    assert (classifier.method, classifier.score(X, y)) == (method, results.mean(method))
    classifier.set_params(steps=settings.get("steps")).partial_fit(*gestures(["café"]))
    assert classifier.score(*gestures(LEVELS, seed=5, lengths=(6, 7))) == 1
    if method == "analytic":
        with pytest.raises(DataError, match=r"open it with fastcl\.estimators\.load"):
            load_model("run")


@pytest.mark.parametrize(
    ("change", "cause"), [({"format": 5}, "upgrade"), ({"model": {}}, "damaged")]
)
def test_a_file_that_cannot_be_opened_says_why(change, cause):
    taught(SMALL).save("model.pt")
    torch.save(torch.load("model.pt") | change, "model.pt")
    with pytest.raises(DataError, match=cause):
        load(Path("model.pt"))
