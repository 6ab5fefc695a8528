"""What the classifiers of texts, photos and sounds share, in Python and on the command line."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import column, run
from helpers import run_python
from media_cases import LABELS, samples, untaught, write_folder
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

from fastcl.estimators import FeatureClassifier, evaluate, load


def assert_alike(first, second, X):
    assert first.classes_.tolist() == second.classes_.tolist()
    np.testing.assert_allclose(np.c_[first.answers(X)], np.c_[second.answers(X)], atol=1e-3)


def flags(medium, encoders):
    return f"--encoder {encoders[medium]}" if medium in encoders else ""


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_calls_gives_the_model_of_one_fit(medium, encoders, seed):
    (X, y), test = samples(medium, seed=seed), samples(medium, seed=9)
    whole = untaught(medium, encoders, random_state=seed).fit(X, y)
    assert whole.score(*test) == 1

    wrong = samples(medium, count=3, seed=5)[0], 9 * ["loans"]
    pieces = untaught(medium, encoders, random_state=seed).fit(X[16:], y[16:])
    pieces.partial_fit(X[:4] + wrong[0], y[:4] + wrong[1])
    pieces.merge(pickle.loads(pickle.dumps(clone(pieces).fit(X[4:16], y[4:16]))))
    for sample in wrong[0]:  # Alone, each is rounded otherwise than in its batch.
        pieces.unlearn([sample], ["loans"])
    assert_alike(pieces, whole, test[0])
    with pytest.raises(ValueError, match="never learned"):
        pieces.unlearn(test[0][:3], 3 * ["cards"])

    pieces.subtract(pieces.blank().fit(X[16:], y[16:]))
    assert_alike(pieces, whole.forget("trips"), test[0])


def test_a_saved_model_answers_alike_and_goes_on_learning(medium, encoders):
    X, y = samples(medium)
    classifier = untaught(medium, encoders).fit(X[:16], y[:16])
    classifier.set_max_novelty(samples(medium, LABELS[:2], 10, seed=1)[0]).save("model.pt")
    loaded = load("model.pt")
    assert (type(loaded), loaded.get_params()) == (type(classifier), classifier.get_params())
    answers = loaded.predict(X, unknown="?").tolist()
    assert (answers, "?" in answers[16:]) == (classifier.predict(X, unknown="?").tolist(), True)
    assert_alike(loaded.partial_fit(X[16:], y[16:]), classifier.fit(X, y), X)
    assert loaded.usual_ranges() is None


def test_evaluate_equals_refitting(medium, encoders):
    X, y = samples(medium)
    y[0], y[9] = y[9], y[0]
    folds = [(np.flatnonzero(np.arange(24) % 3 != k), np.arange(k, 24, 3)) for k in range(3)]
    result = evaluate(untaught(medium, encoders), X, y, cv=folds)
    refitted = cross_val_score(untaught(medium, encoders), X, y, cv=folds)
    assert result.accuracy == pytest.approx(refitted.mean())
    assert {0, 9} <= {result.samples[entry] for entry in result.mistakes}
    assert np.all(np.diff([result.probabilities[entry] for entry in result.mistakes]) <= 0)


def test_the_program_around_it_changes_nothing(medium, encoders):
    X, y = samples(medium)
    expected, before = untaught(medium, encoders).fit(X, y), torch.get_rng_state()
    with torch.autocast("cpu"), torch.device("meta"):
        classifier = untaught(medium, encoders).fit(X, y)
    assert torch.equal(torch.get_rng_state(), before)
    with ThreadPoolExecutor(4) as pool:
        for probabilities in pool.map(classifier.predict_proba, 8 * [X]):
            np.testing.assert_allclose(probabilities, expected.predict_proba(X), atol=1e-5)


def test_a_model_of_another_kind_is_not_merged(medium, encoders):
    classifier = untaught(medium, encoders).fit(*samples(medium))
    with pytest.raises(ValueError, match="FeatureClassifier have unlike features"):
        classifier.merge(FeatureClassifier().fit(np.eye(32)[:3], LABELS))


def test_the_commands_need_no_flag_for_a_folder(medium, encoders, capsys):
    (X, y), test = samples(medium), samples(medium, seed=1)
    first = write_folder("first", medium, X[:16], y[:16])
    write_folder("later", medium, X[16:], y[16:])
    write_folder("check", medium, *test)
    Path("first/README.txt").write_text("These were gathered on Monday.")

    out, err = run(capsys, f"learn a.pt first {flags(medium, encoders)}")
    assert "New classes: cards (8), loans (8)" in out
    assert "README.txt" in err
    assert "Already learned" in run(capsys, "learn a.pt first").out
    assert "trips  100.0% of 8" in run(capsys, "learn b.pt later --like a.pt --test check").out
    run(capsys, "merge all.pt a.pt b.pt")
    assert column(run(capsys, "predict all.pt check").out, "label") == test[1]
    assert f"Method: {medium}" in run(capsys, "inspect all.pt").out
    assert json.loads(run(capsys, "evaluate check --model all.pt --json").out)["accuracy"] == 1

    run(capsys, f"unlearn all.pt b.pt {first[0]}")
    assert "never learned" in run(capsys, f"unlearn all.pt {first[0]}", 1).err
    assert_alike(load("all.pt"), clone(load("all.pt")).fit(X[1:16], y[1:16]), test[0])


def test_inspect_lists_every_file_that_can_be_taken_back(capsys):
    paths = write_folder("many", "sound", *samples("sound", count=20))
    run(capsys, "learn m.pt many")
    out = run(capsys, "inspect m.pt").out
    assert all(f"{path.parent.name}/{path.name}" in out for path in paths)


def test_the_page_shows_what_is_wrongly_labelled_first(medium, encoders, capsys):
    X, y = samples(medium, count=12)
    y[0] = "trips"
    paths = write_folder("all", medium, X, y)
    run(capsys, f"evaluate all --report page.html {flags(medium, encoders)}")
    first = Path("page.html").read_text().split("<figure>")[1].split("</figure>")[0]
    assert "Labelled <b>trips</b>, and taken for <b>cards</b>" in first
    assert str(paths[0]) in first
    assert {"text": X[0], "images": "data:image/jpeg;base64,", "sound": ""}[medium] in first


@pytest.mark.parametrize("damage", ["cut short", "noise"])
@pytest.mark.parametrize("medium", ["images", "sound"])
def test_a_broken_file_is_named_and_nothing_is_lost(medium, damage, encoders, capsys):
    write_folder("first", medium, *samples(medium))
    run(capsys, f"learn m.pt first {flags(medium, encoders)}")
    before, (X, y) = Path("m.pt").read_bytes(), samples(medium, seed=1)
    paths = write_folder("later", medium, X, y)
    content = paths[-1].read_bytes()
    paths[-1].write_bytes(content[: len(content) // 2] if damage == "cut short" else content[::-1])
    assert f"error: {paths[-1]}: is " in run(capsys, "learn m.pt later", 1).err
    assert Path("m.pt").read_bytes() == before

    classifier = load("m.pt")
    with pytest.raises(ValueError, match=paths[-1].name):
        classifier.partial_fit(paths, y)
    assert classifier.class_count_.tolist() == [8, 8, 8]


def test_files_of_another_kind_are_refused(encoders, capsys):
    write_folder("mixed", "images", *samples("images"))
    sounds = write_folder("mixed", "sound", *samples("sound"))
    assert "as many photos as sounds" in run(capsys, "learn m.pt mixed", 1).err
    assert "24 files were not read" in run(capsys, "learn m.pt mixed --method sound").err
    photo = sounds[0].with_suffix(".PNG")
    assert "is an image; a model of sounds reads" in run(capsys, f"predict m.pt {photo}", 1).err
    assert "--channels does not apply" in run(capsys, "learn m.pt mixed --channels x", 1).err
    assert "has no encoder" in run(capsys, "learn m.pt mixed --encoder any", 1).err
    assert "has no label" in run(capsys, f"learn m.pt {sounds[0]}", 1).err


def test_each_missing_extra_is_named():
    for medium in "text", "images", "sound":
        write_folder(medium, medium, *samples(medium))
    hidden = dict.fromkeys(["PIL", "sentence_transformers", "transformers", "soundfile", "onnx"])
    result = run_python(
        f"import sys; sys.modules.update({hidden}); from fastcl.cli import main\n"
        "print([main(['learn', 'm.pt', medium]) for medium in ('text', 'images', 'sound')])"
    )
    assert result.stdout.endswith("[1, 1, 1]\n"), result.stderr
    named = [line.split()[-1] for line in result.stderr.splitlines()]
    assert named == ["'.[text]'", "'.[images]'", "'.[sound]'"]
