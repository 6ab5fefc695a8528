"""The exported C code does what the compact classifier does in Python."""

import re
from pathlib import Path

import firmware as c
import numpy as np
import pandas as pd
import pytest
from commands import run
from device_cases import STEPS, assert_alike, compact, samples, whole
from firmware import LEARN, LOAD, PREDICT, PREDICT_EXPORTED, PUSH, SAVE, UNLEARN, Firmware, each

from fastcl.estimators import SequenceClassifier, load

KINDS = "sequences", "sequences with an offset", "vectors", "vectors with an offset"
DEEP = "clang, sanitized", "cortex-m4"
TARGETS = ["gcc, sanitized", *(pytest.param(target, marks=pytest.mark.deep) for target in DEEP)]
SAVING, LOADING = (SAVE, [], 0), (LOAD, [], 0)


def assert_agrees(answers, small, X):
    """The labels of `small` are the device's numbers."""
    probabilities, novelty = small.answers(X)
    np.testing.assert_allclose(
        answers["probabilities"][:, small.classes_], probabilities, atol=1e-3
    )
    np.testing.assert_allclose(answers["novelty"], novelty, atol=1e-3)
    assert answers["result"].tolist() == answers["probabilities"].argmax(1).tolist()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", KINDS)
def test_it_agrees_with_python_through_ten_thousand_calls(kind, target):
    """The state grows to 3,000 samples, churns, and shrinks to a few again."""
    seed = [*c.COMPILERS].index(target)
    small, (X, y) = compact(kind, seed), samples(kind, 5040, classes=5, seed=7)
    old, test = samples(kind, 60, seed=seed), samples(kind, 60, classes=5, seed=8)[0]
    learning, unlearning = each(LEARN, X, y), each(UNLEARN, X, y)
    churning = [
        call for pair in zip(learning[3040:], unlearning[:2000], strict=True) for call in pair
    ]
    changes = learning[:3040] + churning + unlearning[2040:] + each(UNLEARN, *old)[:9]
    predicting = each(PREDICT, test)
    device = Firmware(small, "c", target)
    answers = device(each(PREDICT_EXPORTED, test) + predicting + changes + [SAVING] + predicting)

    assert np.mean(small.predict_proba(test).max(1) < 0.9) > 0.2
    assert_agrees(answers[:60], small, test)
    assert_agrees(answers[60:120], small, test)
    assert (len(changes) > 10_000, {*answers["result"][120:-60]}) == (True, {c.OK})
    at_home = small.from_device(device.state, [3, 4])
    small.partial_fit(X[2000:2040], y[2000:2040]).unlearn(old[0][:9], old[1][:9])
    assert_agrees(answers[-60:], small, test)
    assert_alike(at_home, small, test)


@pytest.mark.parametrize(("steps", "channels"), [(1, 2), (3, 1), (700, 1), (24, 13)])
def test_any_shape_and_any_signal_agree(steps, channels):
    random = np.random.default_rng(0)
    X = random.normal(size=(30, steps, channels)).cumsum(1).round(1).astype(np.float32)
    small = SequenceClassifier(random_state=0, channels_first=False).fit(X, np.arange(30) % 3)
    small, step = small.compact(64), (X[0] > 0).astype(np.float32)
    test = np.stack([*X[:5], 0 * X[0], 0 * X[0] + 9.81, step, X[1] * 1e6, X[2] * 1e-12])
    assert_agrees(Firmware(small, "c", "gcc, sanitized")(each(PREDICT, test)), small, test)


def test_weights_decay_and_forgetting_carry_over():
    X, y = samples("sequences", 1500, classes=4)
    large = SequenceClassifier(features=100, random_state=0).fit(X, y, 1 + 2 * (y == 1))
    small = large.compact(48).decay(0.01)
    small.save("small.pt")  # That pools the scatter.
    small = load("small.pt").forget(3).partial_fit(X[:1], y[:1], classes=[0, 1, 2, 3])
    answers = Firmware(small, "c")(each(LEARN, X[:8], y[:8]) + each(PREDICT, X[:30]))
    assert_agrees(answers[8:], small.partial_fit(X[:8], y[:8]), X[:30])


@pytest.mark.parametrize("target", TARGETS)
def test_a_call_that_fails_changes_nothing(target):
    """With fewer samples than a block has columns, the sums show any that never came."""
    small, (X, y) = whole("sequences", count=18).compact(96), samples("sequences", 21, seed=1)
    spoilt = X[0].copy()
    spoilt[7, 1] = np.nan
    failures = [
        *((kind, spoilt, 0, c.BAD_WINDOW) for kind in (LEARN, UNLEARN, PREDICT)),
        (LEARN, np.inf + X[0], 0, c.BAD_WINDOW),
        (LEARN, 1e30 * X[0], 0, c.BAD_WINDOW),
        *((kind, X[0], label, c.BAD_LABEL) for kind in (LEARN, UNLEARN) for label in (-1, 7)),
        (UNLEARN, X[1], 3, c.NEVER_LEARNED),  # It has one other sample.
        (UNLEARN, X[0], 4, c.NEVER_LEARNED),  # It has none.
        *((UNLEARN, x, label, c.NEVER_LEARNED) for x, label in zip(X, y, strict=True)),
    ]
    calls = [(LEARN, X[0], 3), *(failure[:3] for failure in failures), SAVING]
    answers = Firmware(small, "c", target)(calls)
    assert answers["result"].tolist() == [c.OK, *(failure[3] for failure in failures), c.OK]
    assert len({*answers["checksum"]}) == 1


def test_a_wrong_label_is_not_unlearned_from_a_larger_model():
    random, y = np.random.default_rng(0), np.arange(600) % 2
    X = np.sin(np.outer(0.3 + 0.5 * y, np.arange(STEPS))) + random.normal(0, 0.1, (600, STEPS))
    small = SequenceClassifier(features=400, random_state=0).fit(X, y).compact(64)
    answers = Firmware(small, "c")(
        each(UNLEARN, X[:20], 1 - y[:20]) + each(UNLEARN, X[:20], y[:20])
    )
    assert answers["result"].tolist() == 20 * [c.NEVER_LEARNED] + 20 * [c.OK]


def test_a_class_goes_with_its_last_sample():
    small, (X, y) = compact("sequences"), samples("sequences", 60)
    calls = each(UNLEARN, X, y) + each(PREDICT, X[:1]) + each(LEARN, X[:2], [5, 1])
    answers = Firmware(small, "c", "gcc, sanitized")(calls + each(PREDICT, X[:9]))
    assert answers["result"][:63].tolist() == [*60 * [c.OK], c.NO_CLASS, c.OK, c.OK]
    assert_agrees(answers[63:], small.blank().fit(X[:2], [5, 1]), X[:9])


def test_a_state_that_is_torn_or_foreign_is_refused():
    small, (X, _) = compact("vectors"), samples("vectors", 1)
    ours = Firmware(small, "ours")
    later = compact("vectors").partial_fit(X, [0])
    theirs, _ = Firmware(later, "theirs"), ours([SAVING])
    theirs([SAVING])
    before = ours.state
    ours([(LEARN, X[0], 0), SAVING])
    assert ours([LOADING])["result"].tolist() == [c.OK]
    torn, flipped = ours.state[:2048] + before[2048:], before[:-1] + bytes([before[-1] ^ 1])
    for state in theirs.state, torn, flipped, bytes(len(before)), len(before) * b"\xff":
        Path("ours/state.bin").write_bytes(state)
        calls = [LOADING, *((kind, X[0], 0) for kind in (PREDICT, LEARN, UNLEARN))]
        assert {*ours(calls)["result"]} == {c.BAD_STATE}
        with pytest.raises(ValueError, match="wrong checksum"):
            small.from_device(state)
    with pytest.raises(ValueError, match="no state of this model"):
        small.from_device(before[:-1])


@pytest.mark.parametrize("hop", [7, 40, 55])
def test_live_frames_get_the_answers_of_a_stream(hop):
    small, (X, _) = compact("sequences"), samples("sequences", 30, seed=1)
    frames = X.reshape(-1, 3)
    novelties = np.sort([answer.novelty for answer in small.stream(hop=hop).push(frames)])
    small.max_novelty = novelties[-4:-2].mean()
    expected = small.stream(hop=hop).push(frames)
    answers = Firmware(small, "c", "gcc, sanitized", hop=hop)(each(PUSH, frames))
    ends = np.flatnonzero(answers["result"] != c.WAITING)
    starts, labels, probabilities, _ = zip(*expected, strict=True)
    assert ((ends + 1 - STEPS).tolist(), None in labels) == ([*starts], True)
    assert answers["result"][ends].tolist() == [c.UNKNOWN if k is None else k for k in labels]
    np.testing.assert_allclose(answers["probabilities"][ends].max(1), probabilities, atol=1e-3)


def test_names_stay_text_and_channels_keep_the_users_order():
    X, y = samples("sequences", 30)
    names = np.array(['*/ "model_x" \\ ??/ %s', "caf\u00e91\n", "model_y"])
    frames = [pd.DataFrame(x, columns=["z", "model.h", "a"]) for x in X]
    small = SequenceClassifier(features=100, random_state=0).fit(frames, names[y]).compact(32)
    device = Firmware(small, "c")
    answers = device(each(PREDICT_EXPORTED, X))
    np.testing.assert_allclose(answers["probabilities"][:, :3], small.predict_proba(X), atol=1e-3)
    assert device.printed.decode().split("|")[:-1] == small.classes_.tolist()
    small.export_c("c", name="wrist")
    assert '"model_y"' in Path("c/wrist.c").read_text()


@pytest.mark.parametrize("kind", ["sequences", "vectors"])
@pytest.mark.parametrize("compiler", ["g++", pytest.param("clang++", marks=pytest.mark.deep)])
def test_two_models_and_the_sketch_compile_as_cpp(compiler, kind):
    compact(kind).export_c("c", name="wrist", spare_classes=1)
    compact(kind, columns=1).export_c("c", name="ankle", spare_classes=0)
    Path("main.cpp").write_text("void setup(), loop();\nint main() { setup(); loop(); }\n")
    sources = "c/examples/Teach/Teach.ino main.cpp c/wrist.c c/ankle.c"
    command = f"{compiler} -std=c++11 -O2 {c.WARNINGS} -Ic -x c++ {sources} -include"
    c.checked(command, c.HERE / "arduino.h")
    c.checked("./a.out")


def test_it_has_no_global_state_and_needs_only_libm_and_the_header_is_right():
    small = compact("sequences")
    device = Firmware(small, "c")
    device([SAVING])
    assert f"{len(device.state):,} bytes" in Path("c/model.h").read_text()
    c.checked("gcc -std=c99 -O0 -fno-pic -fno-stack-protector -c c/model.c")
    symbols = [line.split() for line in c.checked("nm -S model.o").decode().splitlines()]
    assert {symbol[-2] for symbol in symbols} == {*"UTtRr"}
    needed = {symbol[-1] for symbol in symbols if symbol[-2] == "U"}
    assert needed - {"memcpy"} <= {"cosf", "sinf", "expf", "logf", "sqrtf"}
    constants = sum(int(symbol[1], 16) for symbol in symbols if symbol[-2] == "r")
    sizes = small.device_sizes()
    assert constants == pytest.approx(sizes.flash + sizes.flash_to_learn, abs=16)
    assert not re.search(r"\bdouble\b", Path("c/model.c").read_text())


def test_a_program_that_never_learns_links_no_sums():
    compact("sequences").export_c("c")
    program = "static float w[120];\nint main(void) { return model_predict(0, w, 0, 0); }"
    Path("main.c").write_text(f'#include "c/model.h"\n{program}')
    c.checked("gcc -ffunction-sections -fdata-sections -Wl,--gc-sections main.c c/model.c -lm")
    symbols = c.checked("nm a.out")
    assert (b"EXPORTED_READOUT" in symbols, b"EXPORTED_SUMS" in symbols) == (True, False)


def test_a_bad_name_or_an_unknown_window_is_refused():
    X, y = samples("sequences", 9)
    ragged = compact("sequences").partial_fit(X[:, :30], y)
    for call, cause in [
        (lambda: compact("vectors").export_c("c", name="../up"), "name must be"),
        (lambda: compact("vectors").export_c("c", spare_classes=-1), "spare_classes"),
        (lambda: ragged.export_c("c"), "no window of its own"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    assert not Path("c").exists()


def test_a_later_export_does_not_strand_the_devices_of_an_earlier_one():
    device = Firmware(compact("vectors"), "c")
    device([SAVING])
    fingerprint = re.search(r"FINGERPRINT 0x(\w{8})", Path("c/model.c").read_text())[1]
    compact("vectors", seed=1).export_c("c")
    earlier = load(f"c/extras/history/model-{fingerprint}.pt")
    assert_alike(earlier.from_device(device.state), earlier, samples("vectors", 9)[0])


@pytest.mark.parametrize("kind", ["sequences", "vectors"])
def test_a_stored_state_comes_home_and_goes_on_a_device_again(kind):
    stored, X = Path(__file__).parents[2] / "stored/device-state-1", samples(kind, 4, seed=2)[0]
    small, state = load(stored / f"{kind}.pt"), (stored / f"{kind}.bin").read_bytes()
    expected = np.loadtxt(stored / f"{kind}.txt")
    np.testing.assert_allclose(np.c_[small.from_device(state, [3]).answers(X)], expected, atol=1e-3)
    device = Firmware(small, "c", spare_classes=1)
    Path("c/state.bin").write_bytes(state)
    answers = device([LOADING, *each(PREDICT, X)])[1:]
    np.testing.assert_allclose(answers["probabilities"], expected[:, :-1], atol=1e-3)


def test_an_export_is_tested_and_given_its_limit_on_novelty(capsys, caplog):
    old, (X, y) = samples("sequences", 60), samples("sequences", 40, seed=1)
    np.savez("old.npz", x=old[0], y=old[1])
    np.savez("check.npz", x=X, y=y)
    run(capsys, "learn model.pt old.npz --max-novelty 0.99")
    saved = Path("model.pt").read_bytes()

    export = "export model.pt shipped --c --columns 64 --false-refusals 0.1"
    assert "pass --test" in run(capsys, export, 1).err
    assert not Path("shipped").exists()

    assert "Recall on the test data" in run(capsys, f"{export} --test check.npz").out
    expected = load("model.pt").set_params(max_novelty=None).compact(64).set_max_novelty(X, 0.1)
    assert load("shipped/extras/model.pt").max_novelty == pytest.approx(expected.max_novelty)
    assert (Path("model.pt").read_bytes(), caplog.text) == (saved, "")


def test_a_fleet_is_gathered_at_home(capsys):
    old, (X, y) = samples("sequences", 60), samples("sequences", 40, classes=4, seed=1)
    np.savez("old.npz", x=old[0], y=old[1])
    run(capsys, "learn model.pt old.npz")
    run(capsys, "export model.pt shipped --c --columns 64 --spare-classes 2")
    small = load("shipped/extras/model.pt")
    device = Firmware(small, "c", spare_classes=2)
    assert Path("c/model.h").read_text() == Path("shipped/model.h").read_text()
    for name, rows in ("a", slice(20)), ("b", slice(20, 40)):
        mistake = each(UNLEARN, *old)[rows.start or 0]
        device([*each(LEARN, X[rows], y[rows]), mistake, SAVING])
        Path(f"{name}.bin").write_bytes(device.state)

    command = "gather fleet.pt shipped/extras/model.pt a.bin b.bin"
    assert "a.bin: the device has taught spare" in run(capsys, command, 1).err
    run(capsys, f"{command} --labels wave --labels nod")
    labels = np.where(y < 3, y.astype(str), np.repeat(["wave", "nod"], 20))
    small.partial_fit(X, labels).unlearn(old[0][[0, 20]], ["0", "2"])
    fleet = load("fleet.pt")
    assert_alike(fleet, small, X)
    assert_alike(fleet.unlearn(X[:9], labels[:9]), small.unlearn(X[:9], labels[:9]), X)
    assert fleet.provenance_.files == ["old.npz"]
