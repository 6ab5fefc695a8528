"""The record of what was learned: no row counts twice, and only what is held is taken back."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import run

from fastcl.estimators import load

ROWS = np.random.default_rng(0).normal(size=(2000, 2)).round(4)


def log(path, rows, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows, columns=["x", "y"]).assign(**columns).to_csv(path, index=False)
    return path


def counts(path="m.pt"):
    classifier = load(path)
    return dict(zip(classifier.classes_.tolist(), classifier.class_count_.tolist(), strict=True))


def assert_same_model(first, second, X):
    answers = [load(path).predict_proba(X) for path in (first, second)]
    np.testing.assert_allclose(*answers, atol=1e-3)


@pytest.fixture
def model(capsys):
    log("data/walk/a.csv", ROWS[1000:1200])
    log("data/run/a.csv", 2 * ROWS[1200:1400])
    run(capsys, "learn m.pt data --window 20")
    shutil.copy("m.pt", "first.pt")


@pytest.mark.parametrize("hop", [7, 20, 33])
@pytest.mark.parametrize("pause", [0, 90])
def test_a_log_that_grows_gives_the_model_of_one_reading(model, capsys, hop, pause):
    rows = ROWS[:600].copy()
    rows[50 : 50 + pause] = 0
    for count in 205, 205, 411, 600:
        run(capsys, f"learn m.pt {log('log.csv', rows[:count])} --class jump --hop {hop}")
    run(capsys, f"learn once.pt log.csv --class jump --hop {hop} --like first.pt")
    assert counts()["jump"] == counts("once.pt")["jump"] == len(range(0, 581, hop))
    run(capsys, "unlearn m.pt log.csv --hop 5")
    assert_same_model("m.pt", "first.pt", ROWS.reshape(-1, 20, 2))


@pytest.mark.parametrize("hop", [3, 10, 30])
def test_another_hop_counts_no_row_twice(model, capsys, hop):
    run(capsys, f"learn m.pt {log('log.csv', ROWS[:215])} --class jump")
    run(capsys, f"learn m.pt log.csv --class jump --hop {hop}")
    assert counts()["jump"] == 10


def test_rows_are_known_under_any_name_and_in_any_file(model, capsys):
    run(capsys, "learn m.pt --rename walk=stroll")
    Path("data/run").rename("data/jog")
    assert "holds rows of jog/a.csv as 'run'" in run(capsys, "learn m.pt data").err
    joined = log("all.csv", np.r_[ROWS[1060:1200], ROWS[:40]])
    run(capsys, f"learn m.pt {joined} --class stroll")
    assert counts() == {"run": 10, "stroll": 12}


def test_a_still_stretch_does_not_make_two_files_one(model, capsys):
    for name, rows in ("a", ROWS[:100]), ("b", ROWS[100:200]):
        run(
            capsys,
            f"learn {name}.pt {log('log.csv', np.r_[0 * rows, rows])} --class sit --window 20",
        )
    run(capsys, "merge m.pt m.pt a.pt b.pt")
    run(capsys, "learn a.pt log.csv --class sit")
    assert counts()["sit"] == counts("a.pt")["sit"] == 20


@pytest.mark.parametrize("flags", ["--method features", "--id take"])
def test_a_table_that_grows_adds_only_its_new_samples(capsys, flags):
    def table(count):
        size = 1 if "features" in flags else 10
        samples = np.arange(count) // size
        ids = {} if "features" in flags else {"take": samples}
        return log("log.csv", ROWS[:count], label=samples % 3, **ids)

    other = log("other.csv", ROWS[-9:], label="z", **({} if "features" in flags else {"take": 0}))
    run(capsys, f"learn m.pt {other} {flags}")
    shutil.copy("m.pt", "first.pt")
    for count in 90, 90, 300:
        run(capsys, f"learn m.pt {table(count)} {flags}")
    each = 100 if "features" in flags else 10
    assert [counts()[label] for label in "012"] == 3 * [each]
    run(capsys, f"unlearn m.pt {table(360)}")
    assert counts() == counts("first.pt")


def test_a_sequence_that_grows_is_not_learned_again_and_can_be_taken_back(capsys):
    run(capsys, f"learn m.pt {log('a.csv', ROWS[100:150])} --class walk")
    run(capsys, f"learn m.pt {log('b.csv', ROWS[:40])} --class jump")
    assert (
        "unlearn the file first"
        in run(capsys, f"learn m.pt {log('b.csv', ROWS[:60])} --class jump").err
    )
    assert counts() == {"jump": 1, "walk": 1}
    run(capsys, "unlearn m.pt b.csv")
    assert counts() == {"walk": 1}


def test_a_weight_is_recorded_and_taken_back(model, capsys):
    run(capsys, f"learn m.pt {log('log.csv', ROWS[:100])} --class run --weight 2.5")
    assert counts() == {"run": 22.5, "walk": 10}
    *_, source = load("m.pt").provenance_.sources
    assert (source.file, source.label, source.weight) == ("log.csv", "run", 2.5)
    assert "weight of 12.5" in run(capsys, "unlearn m.pt log.csv").out
    assert_same_model("m.pt", "first.pt", ROWS.reshape(-1, 20, 2))
    assert load("m.pt").provenance_.files == ["run/a.csv", "walk/a.csv"]
    assert "--weight must be above 0" in run(capsys, "learn m.pt log.csv --weight 0", 1).err


@pytest.mark.parametrize(
    ("what", "cause"),
    [
        ("new.csv --class run", "never learned this file"),
        ("part.csv --class walk", "never learned this file"),
        ("m.pt", "nothing would be left"),
        ("first.pt", "nothing would be left"),
        ("phone.pt", "no such merge"),
    ],
)
def test_unlearn_refuses_what_the_model_does_not_hold(model, capsys, what, cause):
    run(capsys, f"learn phone.pt {log('new.csv', ROWS[:40])} --class run --like m.pt")
    log("part.csv", ROWS[1000:1100])
    assert cause in run(capsys, f"unlearn m.pt {what}", 1).err
    assert Path("m.pt").read_bytes() == Path("first.pt").read_bytes()


@pytest.mark.parametrize("change", ["--decay 0.5", "--rename jump=run", "--forget sit"])
def test_a_merged_model_is_taken_back_as_it_is_now(model, capsys, change):
    phone = load("m.pt").blank().fit(ROWS[:400].reshape(-1, 20, 2), 10 * ["jump", "sit"])
    phone.save("phone.pt")
    run(capsys, "learn m.pt --max-novelty 0.7")
    run(capsys, "merge m.pt phone.pt m.pt")
    run(capsys, f"learn m.pt {change}")
    run(capsys, "unlearn m.pt phone.pt")
    assert counts() == dict.fromkeys(["run", "walk"], 5 if "decay" in change else 10)
    assert load("m.pt").max_novelty == 0.7
    assert "no such merge" in run(capsys, "unlearn m.pt phone.pt", 1).err


def test_flat_samples_draw_a_note_on_vectors_unless_the_method_is_given(capsys):
    np.savez("a.npz", x=ROWS.reshape(-1, 100), y=20 * [0, 1])
    assert "--method features" in run(capsys, "learn a.pt a.npz").err
    assert "--method features" not in run(capsys, "learn b.pt a.npz --method analytic").err
    table = log("a.csv", ROWS[:20], label=10 * ["a", "b"])
    assert "--method features" in run(capsys, f"learn c.pt {table}", 1).err
