"""Sounds, as recorders save them, and as a microphone gives them."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import soundfile
from commands import column, run
from media_cases import LABELS, samples, sound, untaught
from scipy.signal import resample_poly

from fastcl.data import DataError
from fastcl.data.media.sounds import read_sound
from fastcl.estimators import load

X, Y = samples("sound")


@pytest.fixture(scope="module")
def classifier():
    return untaught("sound", {}).fit(X, Y)


def hum(hertz, seconds, seed=0):
    t = np.arange(int(16000 * seconds)) / 16000
    return 0.2 * np.sin(2 * np.pi * hertz * t) + np.random.default_rng(seed).normal(0, 0.02, len(t))


@pytest.mark.parametrize("suffix", ["WAV", "flac", "ogg", "mp3"])
@pytest.mark.parametrize("rate", [8000, 22050, 48000])
def test_any_format_and_rate_in_stereo_is_heard_alike(classifier, suffix, rate):
    for label in LABELS:
        waveform = resample_poly(sound(label, np.random.default_rng(1)), rate, 16000)
        soundfile.write(f"a.{suffix}", np.c_[0 * waveform, waveform], rate)
        assert classifier.predict(f"a.{suffix}").tolist() == [label]


def test_neither_volume_nor_offset_nor_type_nor_layout_matters(classifier):
    x = X[0]
    forms = x / 100, x + 0.1, (2**30 * x).astype(np.int32), np.c_[x, x], np.stack([x, x])
    expected = np.c_[classifier.answers(x)]
    for answers in np.c_[classifier.answers(forms)]:
        np.testing.assert_allclose(answers, expected[0], atol=2e-3)


def test_silence_around_a_sound_does_not_matter(classifier):
    first, second = classifier.predict_proba([np.pad(X[0], 480), np.pad(X[0], (16000, 32000))])
    np.testing.assert_allclose(first, second, atol=1e-6)
    assert (
        classifier.novelty(np.zeros(4000))[0]
        > classifier.novelty(samples("sound", seed=1)[0]).max()
    )


def test_a_background_is_cut_from_the_ends_and_a_steady_sound_is_kept(classifier):
    noise = np.random.default_rng(0).normal(0, 0.02, 2 * 16000 + len(X[0]))
    sounds = np.pad(X[0], 16000), np.pad(X[0], 16000) + noise, hum(440, 1), noise[:16000]
    in_silence, in_noise, *steady = classifier._read(sounds, classifier._learned).lengths.tolist()
    assert (abs(in_noise - in_silence) <= 1, min(steady) >= 98) == (True, True)


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3", "aiff"])
def test_a_file_that_is_cut_short_is_refused(suffix):
    soundfile.write(path := Path(f"a.{suffix}"), hum(440, 10), 16000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DataError, match=r"cut short|damaged"):
        read_sound(path, 16000)


def test_a_recorder_that_writes_no_length_is_no_fault():
    soundfile.write(path := Path("a.wav"), X[0], 16000)
    content = path.read_bytes()
    path.write_bytes(content[:40] + 4 * b"\xff" + content[44:])
    assert len(read_sound(path, 16000)[0]) == len(X[0])


def test_the_limits_are_named(classifier):
    soundfile.write("long.wav", np.zeros(3601), 1)
    for bad, cause in [
        ("long.wav", r"long\.wav: lasts 3,601\.000 seconds"),
        (X[0][:100], r"sound 0: lasts 0\.006 seconds"),
        (np.full(999, np.nan), "NaN"),
        (np.ones(999, np.int64), "int16"),
    ]:
        with pytest.raises(ValueError, match=cause):
            classifier.predict([bad])
    with pytest.warns(RuntimeWarning, match="cut them into windows"):
        classifier.predict(hum(440, 3))


def test_a_model_keeps_its_rate(classifier):
    other = untaught("sound", {}, rate=8000).fit(X, Y)
    assert not other.has_features_of(classifier)
    with pytest.raises(ValueError, match="unlike rates"):
        other.merge(classifier)
    with pytest.raises(ValueError, match="has the rate 8000"):
        other.set_params(rate=16000).partial_fit(X, Y)


@pytest.fixture
def machine(capsys):
    for label, hertz in ("idle", 200), ("loaded", 260):
        Path("hums", label).mkdir(parents=True)
        soundfile.write(f"hums/{label}/a.wav", hum(hertz, 4.1), 16000)
    assert "idle (15), loaded (15)" in run(capsys, "learn m.pt hums --window .5 --hop 0.25").out
    soundfile.write("day.wav", np.r_[hum(200, 1, seed=1), hum(260, 1, seed=2)], 16000)


@pytest.mark.usefixtures("machine")
def test_windows_in_seconds_cut_long_recordings(capsys):
    out = run(capsys, "predict m.pt day.wav --hop 0.5").out
    assert column(out, "time") == ["0.0", "0.5", "1.0", "1.5"]
    assert column(out, "label") == ["idle", "idle", "loaded", "loaded"]
    assert "New classes" not in (out := run(capsys, "learn m.pt hums --hop 0.1").out)
    assert "More of" not in out
    run(capsys, "unlearn m.pt hums/idle/a.wav")
    assert load("m.pt").classes_.tolist() == ["loaded"]
    assert "window of 0.2 seconds" in run(capsys, "evaluate hums --window 0.2,0.3").out


@pytest.mark.usefixtures("machine")
def test_a_stream_answers_as_the_file_does_however_it_is_cut(capsys):
    expected = column(run(capsys, "predict m.pt day.wav").out, "probability")
    samples = soundfile.read("day.wav", dtype="int16")[0]
    for parts in [samples], [samples[0], samples[1:]], np.array_split(np.c_[samples, samples], 77):
        stream = load("m.pt").stream(smoothing=0)
        answers = [*itertools.chain(*map(stream.push, parts))]
        assert [answer.start for answer in answers] == [*range(0, 24001, 4000)]
        assert [str(round(answer.probability, 4)) for answer in answers] == expected
