from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fastcl.data import DataError
from fastcl.data.any_file import read_paths
from fastcl.data.recordings import TableOptions

N = np.arange(120)
X = np.sin(N).round(3)
DATES = pd.date_range("2024-03-01 23:59:30", periods=120, freq="s")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def read(columns, **options):
    pd.DataFrame({"x": X, **columns}).to_csv("a.csv", index=False)
    return read_paths([Path("a.csv")], TableOptions(**options), is_training=False)


CLOCKS = {
    "epoch (ms)": 1_600_000_000_000 + 80 * N,
    "Zeit": (N / 50 + np.random.default_rng(0).uniform(0, 0.015, 120)).round(4),
    "nanoseconds": 1_700_000_000_000_000_000 + N,
    "packet": (65_000 + 20 * N) % 65_536,
    "coarse": N // 8,
    "when": DATES.strftime("%d.%m.%Y %H:%M:%S"),
    "of day": DATES.strftime("%H:%M:%S"),
    "half day": DATES.strftime("%I:%M:%S"),
    "month": pd.date_range("2020-03-01", periods=120, freq="MS").strftime("%Y-%m-%d"),
}


@pytest.mark.parametrize("name", CLOCKS)
@pytest.mark.parametrize("is_named", [False, True])
def test_a_clock_is_no_channel_and_leaves_the_rows_in_order(name, is_named):
    data = read({name: CLOCKS[name], "row": N}, time=name if is_named else None)
    assert (data.channels, data.frames[:, 0].tolist()) == (["x"], X.tolist())
    assert len(data.labels) == (2 if is_named and name == "packet" else 1)  # It restarts.


def test_signals_are_no_clocks_and_a_clock_can_be_asked_for():
    signals = {"t": np.cos(N / 3), "reaction time": X, "seconds": X, "flat": 0 * N}
    signals |= dict.fromkeys(["altimeter", "joystick", "section", "speed (m/s)"], N // 60)
    assert read(signals).channels == ["x", *signals]
    assert read({"row": N}, channels=["row"]).channels == ["row"]


@pytest.mark.parametrize("name", ["Time since start in ms", "loggingTime", "Zeit (ms)", "t"])
def test_a_clock_has_its_name_as_a_whole_word(name):
    assert read({name: 20 * N}).period[0] == pytest.approx(0.02 if "ms" in name else 20)


def test_a_clock_that_cannot_be_read_is_named():
    assert "No clock could be read" in read({"timestamp": 120 * ["soon"]}).notes[1]


def test_a_column_that_counts_from_1970_is_a_clock():
    assert read({"when": 1.7e9 + N / 50}).period == (pytest.approx(0.02), "s")


def test_a_counter_is_left_out_and_gives_no_order_rate_or_pause():
    data = read({"odometer": np.r_[N[:50], 1000 + N[:70] ** 2]}, window=40)
    assert (data.channels, data.period, data.keys) == (["x"], None, {"start": [0, 40, 80]})
    assert "count up in every recording, and were left out: odometer" in data.notes[0]


@pytest.mark.parametrize("role", ["id", "label"])
def test_a_column_that_rests_in_one_recording_is_no_counter(role):
    assert "heat" in read({"heat": N.clip(max=59), role: N // 60}, window=20).channels


@pytest.mark.parametrize("form", ["%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d %b %Y", "%Y%m%d"])
@pytest.mark.parametrize("every", ["MS", "D"])
def test_days_and_months_are_read_as_a_steady_clock(form, every):
    dates = pd.date_range("2020-01-01", periods=120, freq=every).strftime(form)
    assert read({"date": dates}, window=40).keys["start"] == [0, 40, 80]


def test_an_index_of_dates_with_no_name_is_a_clock():
    pd.DataFrame({"x": X}, DATES).to_csv("a.csv")
    assert read_paths([Path("a.csv")], TableOptions(), is_training=False).period == (1, "s")


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("window", [None, 20])
def test_two_recordings_whose_clocks_restart_are_never_interleaved(seed, window):
    random = np.random.default_rng(seed)
    steps = np.where(N % 2, random.uniform(0, 2, 120), random.uniform(36, 44, 120))
    data = read({"time": steps.reshape(2, 60).cumsum(1).ravel().round(2)}, window=window)
    assert (data.frames[:, 0].tolist(), len(data.labels)) == (X.tolist(), 6 if window else 2)


@pytest.mark.parametrize("order", [N[::-1], np.r_[N[60:], N[:60]], np.r_[N[:50], 51, 50, N[52:]]])
def test_rows_out_of_order_go_to_their_places(order):
    assert read({"x": X[order], "time": order}).series()[0][:, 0].tolist() == X.tolist()


@pytest.mark.parametrize("second", [0.005 + N[:70] / 100, N[:70] / 100, 3600 + N[:70] / 100])
def test_no_window_spans_a_restart_or_a_pause(second):
    data = read({"time": np.r_[N[:50] / 100, second]}, window=20)
    assert data.keys["start"] == [0, 20, 50, 70, 90]
    assert data.series()[2][:, 0].tolist() == X[50:70].tolist()
    assert data.period == (pytest.approx(0.01), "")


@pytest.mark.parametrize("period", [None, (0.02, "s")])
@pytest.mark.parametrize("size", [2, 8, 20, 30])
@pytest.mark.parametrize("within", [0, 0.1])
def test_rows_that_are_stamped_in_packets_have_no_pauses(period, size, within):
    times = (N + 3) // size * size * 20 + (N + 3) % size * within
    data = read({"time (ms)": times}, window=40, period=period)
    assert data.frames[:, 0].tolist() == X.tolist()
    assert data.keys["start"] == [0, 40, 80]


def test_a_burst_after_a_pause_does_not_change_the_rate():
    times = np.r_[N[:40], np.full(30, 5000), 5001 + N[:50]] / 50
    assert read({"time": times}, window=20).period[0] == pytest.approx(0.02)


def test_a_stall_is_no_pause_if_its_rows_follow_it():
    times = np.r_[N[:30], np.full(70, 99), N[100:]] / 50
    assert read({"time": times}, window=40).keys["start"] == [0, 40, 80]


@pytest.mark.parametrize("factor", [3, 1 / 3])
def test_rows_at_another_rate_are_left_out(factor):
    steps = np.r_[np.ones(800), np.full(300, factor), np.ones(400)]
    data = read({"x": np.sin(np.arange(1500)), "time": steps.cumsum() / 50}, window=100)
    assert data.keys["start"] == [*range(0, 800, 100), *range(1100, 1500, 100)]
    assert any("the sampling rate changes" in note for note in data.notes)


@pytest.mark.parametrize("hertz", [125, 400, 1023])
@pytest.mark.parametrize("clock", ["time", "time (s)"])
def test_resampling_keeps_low_tones_and_levels_and_removes_high_tones(hertz, clock):
    def tone(frequency, rate):
        return np.sin(2 * np.pi * frequency * np.arange(2 * rate) / rate)

    def frames(x):
        period = 0.01, "s" if "(s)" in clock else ""
        return read({"x": x, clock: np.arange(2 * hertz) / hertz}, period=period).frames[:, 0]

    np.testing.assert_allclose(frames(tone(1, hertz))[10:190], tone(1, 100)[10:190], atol=0.04)
    np.testing.assert_allclose(frames(np.full(2 * hertz, 99_100.5)), 99_100.5, rtol=1e-12)
    assert np.abs(frames(tone(61, hertz))[10:190]).max() < 0.01


def test_faster_data_is_resampled_and_slower_data_refused():
    data = read({"time (ms)": 10 * N}, window=20, period=(0.02, "s"))
    assert data.keys["start"] == [0, 40, 80]
    np.testing.assert_allclose(data.series()[1][:, 0], X[40:80:2], atol=0.005)
    with pytest.raises(
        DataError, match=r"a row every 0\.04 s where the model has one every 0\.02 s"
    ):
        read({"time (ms)": 40 * N}, period=(0.02, "s"))
    assert len(read({"time": 20 * N}, period=(0.02, "")).frames) == 120
