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
    assert (data.channels, data.series()[0][:, 0].tolist()) == (["x"], X.tolist())


def test_signals_are_no_clocks_and_a_clock_can_be_asked_for():
    signals = {"t": np.cos(N / 3), "warming": 1 - np.exp(-N / 30), "seconds": X, "flat": 0 * N}
    assert read(signals).channels == ["x", *signals]
    assert read({"row": N}, channels=["row"]).channels == ["row"]


@pytest.mark.parametrize("order", [N[::-1], np.r_[N[60:], N[:60]], np.r_[N[:50], 51, 50, N[52:]]])
def test_rows_out_of_order_go_to_their_places(order):
    assert read({"x": X[order], "time": order}).series()[0][:, 0].tolist() == X.tolist()


@pytest.mark.parametrize("second", [0.005 + N[:70] / 100, N[:70] / 100, 3600 + N[:70] / 100])
def test_no_window_spans_a_restart_or_a_pause(second):
    data = read({"time": np.r_[N[:50] / 100, second]}, window=20)
    assert data.keys["start"] == [0, 20, 50, 70, 90]
    assert data.series()[2][:, 0].tolist() == X[50:70].tolist()
    assert data.period == (pytest.approx(0.01), "")


def test_rows_that_are_stamped_in_packets_have_no_pauses():
    assert len(read({"time (ms)": N // 8 * 160 + N % 8}, window=40).labels) == 3


def test_faster_data_is_resampled_and_slower_data_refused():
    data = read({"time (ms)": 10 * N}, window=20, period=(0.02, "s"))
    assert (data.keys["start"], data.series()[1][:, 0].tolist()) == (
        [0, 40, 80],
        X[40:80:2].tolist(),
    )
    with pytest.raises(
        DataError, match=r"a row every 0\.04 s where the model has one every 0\.02 s"
    ):
        read({"time (ms)": 40 * N}, period=(0.02, "s"))
    assert len(read({"time": 20 * N}, period=(0.02, "")).frames) == 120
