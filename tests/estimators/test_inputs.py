"""Samples and labels in the containers that people have them in."""

import multiprocessing

import numpy as np
import pandas as pd
import pytest
import torch
from gestures import LEVELS, SMALL, gestures

from fastcl.estimators import FeatureClassifier, load

X, Y = gestures(LEVELS, 6, lengths=(6, 7))
X = np.stack(X)
NAMES = [f"case{number}" for number in range(len(Y))]


def assert_same(classifier, inputs, expected=None):
    expected = SMALL().fit(X, Y).predict_proba(X) if expected is None else expected
    np.testing.assert_allclose(classifier.predict_proba(inputs), expected, atol=1e-5)


def panel(instances=NAMES):
    index = pd.MultiIndex.from_product([instances, range(6)], names=["case", "step"])
    return pd.DataFrame(X.reshape(-1, 3), index, [*"abc"])


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(Y, NAMES),
        pd.Series([*Y, "more"], [*NAMES, "another case"]),
        pd.Series(Y.repeat(6), panel().index),
    ],
    ids=["by instance", "with others", "by step"],
)
def test_a_panel_finds_its_labels_and_weights_by_their_index(labels):
    weights, ordered = pd.Series(1 + np.arange(len(Y)) % 4, NAMES), panel().sort_index()
    classifier = SMALL().fit(ordered, labels, weights)
    assert_same(classifier, X, SMALL().fit(X, Y, weights.to_numpy()).predict_proba(X))
    assert classifier.score(ordered, labels) == 1


def test_labels_that_name_other_instances_are_refused():
    with pytest.raises(ValueError, match="index of y must name each instance"):
        SMALL().fit(panel(), pd.Series(Y, [f"{name}!" for name in NAMES]))
    assert_same(SMALL().fit(panel(), pd.Series(Y)), X)


def test_a_series_in_each_cell_is_a_channel():
    nested = pd.DataFrame({name: [pd.Series(x[:, d]) for x in X] for d, name in enumerate("abc")})
    assert_same(SMALL().fit(nested, Y), nested[[*"cab"]])


def test_names_in_the_index_are_channels_with_channels_first():
    frames = [pd.DataFrame(x.T, [*"abc"]) for x in X]
    assert_same(SMALL(channels_first=True).fit(frames, Y), [f.loc[[*"cab"]] for f in frames])


@pytest.mark.parametrize("contain", [np.ma.stack, list])
def test_masked_values_are_filled_from_their_neighbours_and_masked_ends_are_padding(contain):
    filled = X.copy()
    filled[:, 2, 1] = (X[:, 1, 1] + X[:, 3, 1]) / 2
    hidden = np.pad(X, ((0, 0), (0, 2), (0, 0)), constant_values=-9999)
    hidden[:, 2, 1] = -9999
    masked = contain([np.ma.masked_equal(x, -9999) for x in hidden])
    assert_same(SMALL().fit(masked, Y), masked, SMALL().fit(filled, Y).predict_proba(filled))
    with pytest.raises(ValueError, match="masked"):
        FeatureClassifier(features=50).fit(contain([x[2] for x in masked]), Y)


def test_more_channels_than_steps_draw_a_warning_unless_the_layout_is_given():
    with pytest.warns(UserWarning, match="3 steps and 6 channels.*channels_first=True") as caught:
        SMALL().fit(X.swapaxes(1, 2), Y)
    assert caught[0].filename == __file__
    assert SMALL(channels_first=False).fit(X.swapaxes(1, 2), Y).n_features_in_ == 6
    with pytest.raises(ValueError, match="channels_first=True"):
        SMALL().fit([x.T for x in gestures(LEVELS)[0]], 12 * [*LEVELS])


@pytest.mark.parametrize("channels", [1, 3])
def test_one_table_with_the_models_channels_is_one_sequence(channels):
    classifier = SMALL().fit(X[..., :channels], Y)
    assert_same(classifier, X[4, :, :channels], classifier.predict_proba(X[4:5, :, :channels]))


@pytest.mark.parametrize(
    "contain", [pd.Series, lambda rows: pd.DataFrame({"embedding": rows}), list]
)
def test_a_column_of_vectors_is_stacked(contain):
    def fit(vectors):
        return FeatureClassifier(features=50, random_state=0).fit(vectors, Y)

    assert_same(fit(contain([*X[:, 0]])), contain([*X[:, 0]]), fit(X[:, 0]).predict_proba(X[:, 0]))
    with pytest.raises(ValueError, match="vectors of one length"):
        fit(contain([X[0, 0, :2], *X[1:, 0]]))


@pytest.mark.parametrize("first", [np.uint64, object])
def test_large_ids_keep_their_digits(first):
    ids, places = [2**63 + 1, 2**63 + 2, -7, 2**53 + 1, 0], np.arange(len(Y)) % 5
    classifier = SMALL().fit(X[places < 2], np.array(ids[:2], first)[places[places < 2]])
    classifier.partial_fit(X[places >= 2], [ids[place] for place in places[places >= 2]])
    classifier.save("model.pt")
    assert load("model.pt").predict(X[:5]).tolist() == ids
    assert classifier.score(X[:5], [*map(str, ids)]) == 1


def test_dates_are_refused_as_labels():
    with pytest.raises(TypeError, match="numbers or text"):
        SMALL().fit(X, np.arange(len(Y)).astype("datetime64[D]"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_predicts_after_its_parent_has_used_threads():
    threads, many = torch.get_num_threads(), X.repeat(20, 0)
    torch.set_num_threads(2)
    try:
        classifier = SMALL().fit(many, Y.repeat(20))
        classifier.predict(many)
        child = multiprocessing.get_context("fork").Process(target=classifier.predict, args=[many])
        child.start()
        child.join(60)
        status = child.exitcode
        child.kill()
    finally:
        torch.set_num_threads(threads)
    assert status == 0
