"""What the releases pickled opens, and answers as it did.

`pickle-1` is from commit 2316f51, `pickle-2` from 4efdf8d, and `pickle-3` and
`strategy-pickle-1` from f4cbd25.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import run
from helpers import assert_near

from fastcl.estimators import load

STORED = Path(__file__).with_name("stored")


def waves(*shape):
    return torch.arange(np.prod(shape)).float().square().sin().view(shape)


PROBE = 0.6 * waves(8, 6, 2).flip(0) + torch.linspace(-1, 2, 8)[:, None, None]


def opened(release, name):
    folder = STORED / f"pickle-{release}"
    expected = json.loads((folder / "expected.json").read_text())[name]
    return pickle.loads((folder / f"{name}.pickle").read_bytes()), expected


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("release", "name"),
    [
        *(
            (release, name)
            for release in (2, 3)
            for name in ("analytic", "held", "features", "gim-lmn")
        ),
        (2, "unsolved"),
        *((3, name) for name in ("gim-held", "pooled", "taught-by-files")),
    ],
)
def test_a_classifier_answers_as_it_did_and_learns_on(release, name, tmp_path):
    classifier, (probabilities, novelty) = opened(release, name)
    x = (PROBE[:, 0] if classifier.method == "features" else PROBE).double().numpy()
    classifier.save(tmp_path / "model.pt")
    for each in classifier, load(tmp_path / "model.pt"), pickle.loads(pickle.dumps(classifier)):
        assert_close(each.novelty(x), novelty)
        if release == 3 or "gim" in name:  # That release had a new rule for probabilities.
            assert_close(each.predict_proba(x), probabilities)
        assert each.predict_proba(x).argmax(1).tolist() == np.argmax(probabilities, 1).tolist()

    y = np.arange(4) % 2
    learned = 0.3 * waves(4, 6, 2).double().numpy() + y[:, None, None]
    assert learned[0].tobytes() not in (tmp_path / "model.pt").read_bytes()
    classifier.partial_fit(x - 9, 8 * ["z"])
    if name not in ("gim-held", "taught-by-files"):
        assert classifier.score(x - 9, 8 * ["z"]) == 1
        assert (
            classifier.score(learned if x.ndim == 3 else learned[:, 0], np.array([*"ab"])[y]) == 1
        )


@pytest.mark.parametrize("release", [1, 2, 3])
def test_a_gim_answers_as_it_did_and_learns_on(release):
    gim, (probabilities, novelty) = opened(release, "gim")
    assert_close(gim.predict_proba(PROBE), probabilities)
    if novelty:
        assert_close(gim.novelty(PROBE), novelty)
    gim.add_task([9])
    gim.end_task([(PROBE - 9, torch.full((8,), 9))])
    assert gim.route(PROBE - 9).tolist() == 8 * [2]


@pytest.mark.parametrize("release", [1, 2, 3])
def test_a_gate_that_had_learned_nothing_takes_features_that_need_no_data(release):
    (gate, _), y = opened(release, "untaught-gate"), torch.arange(8) // 4
    gate.learn_task([(1e6 * PROBE, None, y)], 2)
    assert torch.equal(gate.scores(1e6 * PROBE).argmax(1), y)


@pytest.mark.parametrize("release", [2, 3])
def test_a_runs_model_and_a_head_answer_as_they_did(release):
    model, (expected,) = opened(release, "saved-model")
    assert_close(model.gim.predict_proba(model.inputs(PROBE)), expected)
    head, (expected,) = opened(release, "head")
    assert_close(head(PROBE[:, 0]), expected)
    head.decay(1)  # It solves anew.
    assert_close(head(PROBE[:, 0]), expected)


def test_a_stream_goes_on_where_it_was():
    stream, expected = opened(3, "stream")
    (answer,) = stream.push(PROBE[0, 4:])
    assert_close([[answer.probability], [answer.novelty]], expected)


def test_a_limit_lasts_until_the_sums_change_and_then_goes_with_a_word(caplog):
    classifier, (_, novelty) = opened(3, "taught-by-files")
    assert_close(classifier.rename({"a": "d"}).novelty(PROBE), novelty)
    assert (classifier.max_novelty, caplog.text) == (0.5, "")
    assert classifier.partial_fit(PROBE, 8 * ["e"]).max_novelty is None
    assert "limit on novelty" in caplog.text


def test_a_stored_record_of_files_still_serves(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    opened(3, "taught-by-files")[0].save("m.pt")
    rows = np.r_[np.arange(120).reshape(60, 2) % 7 / 10 + 1, waves(12, 2)]
    np.savetxt("b.csv", rows, "%.1f", ",", header="x,y", comments="")
    assert "not counted twice: b (10)" in run(capsys, "learn m.pt b.csv --class b").out
    run(capsys, "unlearn m.pt b.csv --class b")
    assert load("m.pt").classes_.tolist() == ["a"]


@pytest.mark.parametrize("name", ["gem", "replay", "der++", "ewc exact", "lwf"])
def test_a_strategy_goes_on_as_it_did(name):
    saved = torch.load(STORED / "strategy-pickle-1/strategies.pt", weights_only=True)[name]
    strategy, batch = pickle.loads(saved["pickle"]), saved["batch"]
    weights = [weight for weight in strategy.model.parameters() if weight.requires_grad]
    strategy.step(batch, torch.optim.SGD(weights, 0))
    assert_near(weights[0].grad, saved["gradient"], 1e-3)
    strategy.end_task([batch])
    strategy.load_state_dict(pickle.loads(pickle.dumps(strategy)).state_dict())
    assert strategy.step(batch, torch.optim.SGD(weights, 0)).isfinite()
