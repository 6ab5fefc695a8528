"""Folders, several files, and streams in Python."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import column, run
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fastcl.estimators import SequenceClassifier, load
from fastcl.experiments import run_experiment

RATES = {"row": 0.3, "curl": 0.9, "jump": 1.7}


def frames(name, rows, seed=0):
    random = np.random.default_rng(seed)
    angles = RATES[name] * np.arange(rows)[:, None] + random.uniform(0, 6, 2)
    return (np.sin(angles) + random.normal(0, 0.1, angles.shape)).round(4)


def write(path, name, rows=200, seed=0, step=20, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame(frames(name, rows, seed), columns=["x", "y"])
    table.assign(millis=step * table.index).to_csv(path, index=False, **options)
    return path


@pytest.fixture
def folder():
    for seed in range(6):
        name = ["row", "curl"][seed % 2]
        write(f"data/{name}/{seed}.csv", name, seed=seed)
    for stray in "data/README.txt", "data/row/.DS_Store", "data/row/photo.jpg":
        Path(stray).write_text("hello")


@pytest.fixture
def model(folder, capsys):
    out, err = run(capsys, "learn m.pt data --window 40")
    assert "New classes: curl (15), row (15)" in out
    assert "2 files were not read" in err


def test_a_file_is_one_sequence_and_each_answer_names_it(folder, capsys):
    assert "curl (3), row (3)" in run(capsys, "learn m.pt data").out
    out, _ = run(capsys, f"predict m.pt {write('new.csv', 'curl', seed=9)} data/row")
    assert column(out, "file")[:2] == ["new.csv", str(Path("data/row/0.csv"))]
    assert column(out, "label") == ["curl", "row", "row", "row"]


def test_a_class_is_added_and_a_mistake_taken_back(model, capsys):
    files = f"{write('a.csv', 'jump')} {write('b.csv', 'jump', seed=1)} {write('c.csv', 'jump', 9)}"
    assert "--class" in run(capsys, f"learn m.pt {files}", 1).err
    assert (
        "c.csv: No window was cut from 9 rows" in run(capsys, f"learn m.pt {files} --class row").err
    )
    run(capsys, "unlearn m.pt a.csv b.csv --class row")
    copy = write("copy.csv", "jump")
    assert (
        "not counted twice: jump (5)" in run(capsys, f"learn m.pt {files} {copy} --class jump").out
    )
    assert load("m.pt").class_count_.tolist() == [15, 10, 15]


def test_the_model_remembers_its_rate_and_its_columns(capsys):
    for name in "row", "curl":
        write(f"data/{name}/a.txt", name, header=False)
    run(capsys, "learn m.pt data --window 20 --names x,y,ms_time --ignore y")
    assert load("m.pt").feature_names_in_.tolist() == ["x"]
    out, _ = run(capsys, f"predict m.pt {write('a.txt', 'curl', header=False)}")
    assert column(out, "label") == 10 * ["curl"]
    assert "sampling rate" in run(capsys, f"predict m.pt {write('b.csv', 'row', step=40)}", 1).err


def test_a_table_of_features_has_a_sample_in_each_row(capsys):
    y = np.arange(40) % 2
    table = pd.DataFrame(np.random.default_rng(0).normal(3 * np.eye(3)[y], 0.3), columns=[*"abc"])
    table.assign(label=y).to_csv("a.csv", index=False)
    table[[*"cba"]].to_csv("b.csv", index=False)
    run(capsys, "learn m.pt a.csv --method features")
    assert column(run(capsys, "predict m.pt b.csv").out, "label") == [*map(str, y)]


def test_a_label_in_another_spelling_draws_a_note(model, capsys):
    assert (
        "'ROW' and 'row'"
        in run(capsys, f"learn m.pt {write('a.csv', 'row', seed=9)} --class ROW").err
    )


def test_a_run_reads_a_folder(folder):
    results = run_experiment("data", "analytic", table={"window": 40}, tasks=1, gate_features=100)
    assert results.mean("analytic") == 1


def test_memory_does_not_follow_the_overlap(capsys):
    X = np.stack([frames(name, 800, seed) for seed in range(5) for name in RATES])
    SequenceClassifier(features=40).fit(X, 5 * [*RATES]).save("m.pt")
    tracemalloc.start()
    run(capsys, f"predict m.pt {write('a.csv', 'row', 6000)} --window 800 --hop 1")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5201 * X[0].nbytes / 3


@pytest.fixture(scope="module")
def classifier():
    X = [frames(name, 40, seed) for seed in range(10) for name in RATES]
    return SequenceClassifier(features=150, random_state=0).fit(X, 10 * [*RATES])


LIVE = np.concatenate([frames("row", 130), frames("jump", 130)])


@settings(derandomize=True, max_examples=15, deadline=None, suppress_health_check=[*HealthCheck])
@given(st.lists(st.integers(0, 260)), st.sampled_from([7, 40, 55]))
def test_a_streams_answers_do_not_depend_on_its_cuts(classifier, cuts, hop):
    stream, whole = classifier.stream(hop=hop), classifier.stream(40, hop).push(LIVE)
    assert [a for part in np.split(LIVE, sorted(cuts)) for a in stream.push(part)] == whole
    assert [answer.start for answer in whole] == [*range(0, 221, hop)]
    assert (whole[0].label, whole[-1].label) == ("row", "jump")


def test_smoothing_rides_out_a_blip_and_can_be_turned_off(classifier):
    x = np.concatenate([frames("row", 100), frames("curl", 32), frames("row", 100)])
    smooth, raw = (classifier.stream(hop=4, smoothing=size).push(x) for size in (5, 0))
    assert [a.label for a in raw] == [*classifier.predict([x[a.start :][:40] for a in raw])]
    assert sum(a.label != "row" for a in smooth) < sum(a.label != "row" for a in raw)


@pytest.mark.parametrize(("strange_windows", "changes"), [(3, False), (6, True)])
def test_a_strange_window_counts_for_little_unless_all_are(
    classifier, monkeypatch, strange_windows, changes
):
    sure_of = 0.997 * np.eye(len(classifier.classes_)) + 0.001
    script = iter(6 * [(sure_of[:1], [0.5])] + strange_windows * [(sure_of[1:2], [0.8])])
    monkeypatch.setattr(classifier, "_answers", lambda *_, **__: next(script))
    answers = classifier.stream(hop=10).push(frames("row", 30 + 10 * (6 + strange_windows)))
    assert answers[-1].label == classifier.classes_[int(changes)]


def test_a_stream_refuses_the_unknown_survives_bad_frames_and_keeps_little(classifier, monkeypatch):
    monkeypatch.setattr(classifier, "max_novelty", 0.5)
    stream = classifier.stream()
    for bad in [0, np.nan], np.ones((4, 3)):
        with pytest.raises(ValueError, match="frames"):
            stream.push(bad)
    noise = np.random.default_rng(0).normal(size=(40, 2))
    answers = [a for frame in [*LIVE[:40], *noise, *LIVE[:5]] for a in stream.push(frame)]
    assert ([a.label for a in answers], len(stream._frames)) == (["row", None], 5)
