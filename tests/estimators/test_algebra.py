"""A classifier is a sum: it can be merged, corrected and made to forget."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from gestures import CLASSIFIERS, LEVELS, SMALL, gestures, taught
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError

from fastcl.estimators import FeatureClassifier, SequenceClassifier, load

NAMES = [*LEVELS]


def sequences(labels, count=12, seed=0):
    """The classes overlap, so that probabilities show a difference."""
    X, y = gestures(labels, count, seed)
    shifts = np.random.default_rng(seed).normal(0, 1.5, (len(X), 3))
    return np.fromiter(map(np.add, X, shifts), object), y


def vectors(labels, count=12, seed=0):
    X, y = sequences(labels, count, seed)
    return np.stack([x[0] for x in X]), y


KINDS = {
    "sequences": (lambda: SequenceClassifier(features=100, length=8, random_state=0), sequences),
    "narrow": (lambda: FeatureClassifier(features=60, random_state=0), vectors),
    "wide": (lambda: FeatureClassifier(features=1100, random_state=0), vectors),
}
kinds = pytest.mark.parametrize(("make", "data"), KINDS.values(), ids=KINDS)


def assert_same(actual, expected, X):
    assert actual.classes_.tolist() == expected.classes_.tolist()
    np.testing.assert_allclose(actual.class_count_, expected.class_count_)
    for call in "predict_proba", "novelty":
        answers = (getattr(classifier, call)(X) for classifier in (actual, expected))
        np.testing.assert_allclose(*answers, atol=1e-3, rtol=0)


def reloaded(classifier):
    classifier.save("model.pt")
    return load("model.pt")


CALLS = "learn", "merge", "unlearn", "subtract", "decay", "join", "save", "pickle"
STEPS = st.tuples(st.sampled_from(CALLS), st.sampled_from([1, 4, 30, 140, 600]), st.integers(0, 99))


FIRST_CALLS = {
    "usual": lambda x: x,
    "at rest": lambda x: 0 * x + [0, 0, 9.81] + 1e-3 * np.sin(1e3 * x),
    "other units": lambda x: 1000 * x,
}


@kinds
@pytest.mark.filterwarnings("ignore:.*twice as long")
@settings(derandomize=True, max_examples=30, deadline=None, suppress_health_check=[*HealthCheck])
@given(
    st.sampled_from([*FIRST_CALLS]),
    st.sampled_from([1, 12]),
    st.lists(STEPS, min_size=3, max_size=9),
)
def test_any_order_of_calls_gives_one_fit_on_what_remains(make, data, first, size, steps):
    (X, y), (unseen, _) = data(NAMES, 260), data(NAMES, 4, seed=1)
    for row in range(size):
        X[row] = FIRST_CALLS[first](X[row])
    classifier, weights = make().fit(X[:size], y[:size]), 1.0 * (np.arange(len(y)) < size)
    for call, count, seed in steps:
        random = np.random.default_rng(seed)
        if call in ("learn", "merge") and not weights.all():
            rows = random.permutation(np.flatnonzero(weights == 0))[:count]
            lot = X[rows], y[rows], random.choice([0.5, 1, 3], len(rows))
            if call == "learn":
                classifier.partial_fit(*lot[:2], sample_weight=lot[2])
            else:
                classifier.merge(reloaded(make().fit(*lot)))
            weights[rows] += lot[2]
        elif call in ("unlearn", "subtract") and np.count_nonzero(weights) > 1:
            rows = random.permutation(weights.nonzero()[0])[1 : count + 1]
            lot = X[rows], y[rows], weights[rows]
            if call == "unlearn":
                classifier.unlearn(*lot)
            else:
                classifier.subtract(reloaded(make().fit(*lot)))
            weights[rows] = 0
        elif call == "decay":
            classifier, weights = classifier.decay(0.5), 0.5 * weights
        elif call == "join":
            old, new = random.choice(classifier.classes_, 2)
            classifier, y = classifier.rename({old: new}), np.where(y == old, new, y)
        elif call in ("save", "pickle"):
            classifier = (
                reloaded(classifier) if call == "save" else pickle.loads(pickle.dumps(classifier))
            )
        if seed % 2:  # What it has solved must not go stale.
            classifier.predict(unseen[:1])
    assert_same(classifier, make().fit(X, y, weights), unseen)


@kinds
@pytest.mark.parametrize("count", [70, 500])
def test_one_sample_at_a_time_gives_one_fit(make, data, count):
    X, y = data(NAMES, count)
    classifier = make().fit(X[:-100], y[:-100])
    for row in range(len(y) - 100, len(y)):
        classifier.partial_fit(X[[row]], y[[row]]).predict(X[:1])
    assert_same(classifier, make().fit(X, y), data(NAMES, seed=1)[0])


@kinds
@pytest.mark.parametrize("count", [5, 200])
def test_what_was_never_learned_is_refused(make, data, count):
    (X, y), (unseen, _) = data(NAMES[:2], count), data(NAMES[:2], count, seed=1)
    classifier = make().fit(X, y)
    before = classifier.predict_proba(X)
    for lot in (unseen, y), (X, y[::-1]), (X, y, 2), (X[:1], ["nod"]):
        with pytest.raises(ValueError, match="never learned"):
            classifier.unlearn(*lot)
    assert np.array_equal(classifier.predict_proba(X), before)


def tensors_in(value):
    if isinstance(value, dict):
        value = [*value.values()]
    if isinstance(value, (list, tuple)):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


@kinds
@pytest.mark.parametrize(("others", "count"), [(400, 1), (400, 300), (100, 700)])
def test_a_class_that_was_kept_apart_is_forgotten_without_a_trace(make, data, others, count):
    never = reloaded(make().fit(*data(NAMES[:3], others)))
    once = reloaded(copy.copy(never).partial_fit(*data(NAMES[3:4], count))).forget(NAMES[3])
    once.save("once.pt"), reloaded(never).decay(1).save("never.pt")  # It solves anew, too.
    assert NAMES[3].encode() not in Path("once.pt").read_bytes()
    for ours, theirs in zip(
        *(tensors_in(torch.load(f)) for f in ("once.pt", "never.pt")), strict=True
    ):
        torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-6)


@kinds
def test_a_large_class_that_is_forgotten_does_not_come_back(make, data):
    X, y = gestures(NAMES[:3], 700)
    X = np.fromiter(X, object) if data is sequences else np.stack([x[0] for x in X])
    classifier = reloaded(make().fit(X, y)).forget("NA").partial_fit(X[:1] - 3, ["NA"])
    assert classifier.class_count_.tolist() == [700, 1, 700]
    assert np.mean(classifier.predict(X[y == "NA"]) == "NA") < 0.05


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("labels", [NAMES[:1], NAMES[:2]])
def test_a_file_holds_no_frame(name, labels):
    X, y = gestures(labels, 4)
    CLASSIFIERS[name]().fit(X, y).save("model.pt")
    stored = np.concatenate([t.float().flatten() for t in tensors_in(torch.load("model.pt"))])
    assert np.isin(np.concatenate(X)[:, :2].astype(np.float32), stored).mean() < 0.1


@kinds
@pytest.mark.parametrize("count", [12, 300])
@pytest.mark.parametrize("factor", [1e-6, 1e3])
def test_a_first_lot_in_other_units_is_taken_back_without_harm(make, data, count, factor):
    (X, y), (wrong, labels) = data(NAMES, count), data(NAMES[:2], 10, seed=2)
    classifier = reloaded(make().fit(factor * wrong, labels).partial_fit(X, y))
    classifier.unlearn(factor * wrong, labels)
    assert_same(classifier, make().fit(X, y), data(NAMES, seed=1)[0])


@kinds
@pytest.mark.parametrize("count", [12, 300])
def test_a_glitch_that_is_taken_back_costs_at_most_its_own_column(make, data, count):
    (X, y), test = data(NAMES, count), data(NAMES, 40, seed=1)
    clean = make().fit(X, y)

    def after(factors):
        glitch = [X[0] * factors], y[:1]
        return reloaded(reloaded(clean).partial_fit(*glitch)).unlearn(*glitch)

    def blinded(samples):
        return [x * [0, 1, 1] for x in samples]

    # The first channel has half of the signal, and the last has none.
    assert_same(after([1e4, 1, 1]), clean, test[0])
    assert after([1, 1, 1e25]).score(*test) > clean.score(*test) - 0.05
    without_channel = make().fit(blinded(X), y).score(blinded(test[0]), test[1])
    assert after([1e25, 1, 1]).score(*test) > without_channel


@kinds
@pytest.mark.parametrize("weight", [1e4, 1e9])
def test_a_heavy_sample_is_taken_back(make, data, weight):
    (X, y), (unseen, labels) = data(NAMES), data(NAMES, seed=1)
    classifier = reloaded(
        make().fit(X, y).partial_fit(unseen[:1], labels[:1], sample_weight=weight)
    )
    assert_same(classifier.unlearn(unseen[:1], labels[:1], weight), make().fit(X, y), unseen)


@kinds
def test_a_class_that_decays_for_years_breaks_nothing(make, data):
    classifier, (X, y) = make().fit(*data(NAMES)), data(NAMES[1:], seed=1)
    for _ in range(1500):
        classifier.decay(0.5)
    classifier = reloaded(classifier.partial_fit(X, y))
    assert classifier.classes_.tolist() == sorted(NAMES)
    assert classifier.score(X, y) > make().fit(X, y).score(X, y) - 0.1


@kinds
def test_a_merge_is_undone_though_the_other_has_forgotten_a_pooled_class(make, data):
    classifier, (unseen, _) = make().fit(*data(NAMES[:3])), data(NAMES, seed=1)
    other = make().fit(*data(NAMES[3:4], 1200)).partial_fit(*data(NAMES[4:]))
    other = reloaded(other).forget(NAMES[3])
    assert_same(copy.copy(classifier).merge(other).subtract(other), classifier, unseen)


def test_a_blank_is_untaught_and_keeps_the_features():
    (X, y), first = sequences(NAMES), SMALL().fit(*sequences(["wave"], 3))
    blank = reloaded(first.blank())
    with pytest.raises(NotFittedError, match="blank"):
        blank.predict(X)
    first.partial_fit(X, y).merge(blank).merge(blank.fit(X, y))
    assert first.class_count_.tolist() == [24, 24, 24, 24, 27]
    assert not len(first.subtract(first).classes_)


def test_unlike_models_are_refused():
    X, y = gestures(NAMES)
    ours, named = SMALL().fit(X, y), [pd.DataFrame(x, columns=[*"abc"]) for x in X]
    for other in SMALL(random_state=1).fit(X, y), SMALL(length=99).fit(X, y), SMALL().fit(named, y):
        for call in ours.merge, ours.subtract:
            with pytest.raises(ValueError, match="unlike features"):
                call(other)


def test_renaming_swaps_and_changes_the_kind_of_label():
    classifier, (X, y) = SMALL().fit(*gestures(NAMES[:2])), gestures(NAMES[:2], 1, seed=1)
    assert [*classifier.rename({"wave": "007", "007": "wave"}).predict(X)] == [*y[::-1]]
    assert [*classifier.rename({"007": 1, "wave": 2}).predict(X)] == [1, 2]


def test_decay_lets_a_new_label_take_over():
    X, _ = gestures(["wave"], 100)
    classifier = SMALL().fit(*gestures(NAMES[:2], 100, seed=1))
    assert (
        copy.copy(classifier).partial_fit(X[:30], 30 * ["new"]).score(X[30:], 70 * ["wave"]) > 0.5
    )
    assert (
        classifier.decay(0.01).partial_fit(X[:30], 30 * ["new"]).score(X[30:], 70 * ["new"]) > 0.8
    )


def test_a_gim_refuses_what_it_cannot_do_exactly():
    gim, lot = taught(CLASSIFIERS["gim-lmn"]), gestures(["wave"])
    for call in (
        gim.blank,
        lambda: gim.merge(gim),
        lambda: gim.subtract(gim),
        lambda: gim.unlearn(*lot),
        lambda: gim.decay(0.5),
        lambda: gim.rename({"wave": "NA"}),
        lambda: gim.partial_fit(*lot, sample_weight=2),
    ):
        with pytest.raises(ValueError, match="GIM cannot"):
            call()
    assert gim.rename({"wave": "hello"}).score(lot[0], 12 * ["hello"]) == 1


def test_a_class_that_a_stored_model_hides_goes_when_it_is_learned_or_forgotten():
    path, X = Path(__file__).parents[1] / "stored/classifier-1/features.pt", np.eye(2)
    assert load(path).partial_fit(X, ["c", "c"]).class_count_.tolist() == [4, 4, 2]
    load(path).forget("c").save("model.pt")
    assert torch.load("model.pt")["model"]["labels"] == ["a", "b"]
    assert "only hidden" in load(path).summary()
    assert "only hidden" not in load("model.pt").summary()
