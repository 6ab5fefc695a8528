"""`fastcl predict MODEL -`: a stream gives the answers that its text gives as a file."""

import io
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from commands import column, run
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from logs import classes_in, log, written

from fastcl.cli import main
from fastcl.estimators import SequenceClassifier


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    X = [log("walk", 40)[["x", "y"]]]
    SequenceClassifier(features=150, random_state=0).fit(X, ["a"]).blank().save(folder / "m.pt")
    command = ["learn", f"{folder}/m.pt", str(classes_in(folder / "data", 2)), "--window", "40"]
    assert main(command) == 0
    return folder / "m.pt"


@pytest.fixture
def live(model, capsys, monkeypatch):
    def answer(text, flags="", status=0):
        content = text if isinstance(text, bytes) else text.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        return run(capsys, f"predict {model} - --smoothing 0 --novelty {flags}", status)

    return answer


@pytest.fixture
def assert_as_file(model, live, capsys):
    def check(text, flags=""):
        status = main(f"predict {model} {written('a.csv', text)} --novelty {flags}".split())
        from_file = capsys.readouterr().out
        from_stream = live(text, flags, status).out
        if status == 0:
            ours, theirs = (pd.read_csv(io.StringIO(out)) for out in (from_stream, from_file))
            if "id" in ours:  # A file is answered id by id.
                ours = ours.sort_values(["id", "start"], ignore_index=True).assign(
                    index=theirs.index
                )
            pd.testing.assert_frame_equal(ours, theirs, atol=2e-3)
        return from_stream

    return check


def in_bursts(times, size):
    burst, place = np.divmod(np.arange(len(times)), size)
    return (times[(burst * size + size - 1).clip(max=len(times) - 1)] + place * 1e-4).round(6)


mishaps = st.lists(
    st.tuples(
        st.sampled_from(
            ["gap", "one gap", "pause", "restart", "empty line", "late", "lost", "stall"]
        ),
        st.integers(45, 390),
        st.sampled_from([1, 2, 9, 10, 11, 12, 30]),
    ),
    max_size=4,
)


@settings(
    derandomize=True,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 80)),
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=[*HealthCheck],
)
@given(
    mishaps,
    st.sampled_from(["steady", "jittery", "bursts", "coarse", "dates", "none", "twice as fast"]),
    st.sampled_from([{}, {"sep": ";", "decimal": ","}, {"header": False}, {"sep": "\t"}]),
    st.sampled_from([13, 40, 55]),
)
def test_a_stream_gives_the_answers_of_a_file(assert_as_file, mishaps, clock, form, hop):
    table = log("walk", 400, hertz=100 if clock == "twice as fast" else 50)
    table.loc[200:, ["x", "y"]] = log("run", 400, 1).loc[200:, ["x", "y"]]
    times, step = table.time.to_numpy().copy(), table.time[1]
    if clock == "jittery":
        times += np.random.default_rng(0).uniform(0, 0.9 * step, 400)
    if clock in ("bursts", "coarse"):
        times = in_bursts(times, 12) if clock == "bursts" else np.floor(times * 2) / 2
    empty_lines, lost = [], []
    for kind, row, size in mishaps:
        if kind in ("gap", "one gap"):
            table.loc[row : row + size - 1, ["x", "y"] if kind == "gap" else ["y"]] = np.nan
        elif kind in ("pause", "restart"):
            times[row:] += 60 * size if kind == "pause" else -times[row] - 1
        elif kind == "late" and clock == "steady":
            times[[row, row + 1]] = times[[row + 1, row]]
        elif kind == "stall":
            times[row : row + 3 * size] = times[: row + 3 * size][-1]
        elif kind == "lost":
            lost += range(row, min(row + size, 400))
        elif kind == "empty line":
            empty_lines.append(row)
    table["time"] = pd.to_datetime(1000 + times, unit="s") if clock == "dates" else times.round(6)
    table = table.drop(index=lost, columns=["time"] if clock == "none" else [])
    lines = table.to_csv(index=False, **form).splitlines()
    for row in empty_lines:
        lines.insert(row, "")
    assert_as_file("\n".join(lines) + "\n", f"--hop {hop}")


@pytest.mark.parametrize("hertz", [75, 200, 1000])
def test_a_faster_stream_is_resampled_as_a_file_is(assert_as_file, hertz):
    out = assert_as_file(log("run", 8 * hertz, hertz=hertz).to_csv(index=False))
    assert column(out, "label") == 10 * ["run"]


def test_a_slower_stream_is_refused(live):
    assert "sampling rate" in live(log("run", hertz=20).to_csv(index=False), status=1).err


def test_ids_that_take_turns_are_followed_apart(assert_as_file):
    tables = [log(name, 120).assign(id=name) for name in ("walk", "run")]
    out = assert_as_file(pd.concat(tables).sort_index(kind="stable").to_csv(index=False))
    assert column(out, "label") == column(out, "id") == 3 * ["walk", "run"]


def test_a_decimal_comma_may_first_show_after_a_still_start(assert_as_file):
    table = log("walk").drop(columns="time")
    table.loc[:39] = 0
    text = table.to_csv(index=False, sep=";", decimal=",", float_format="%g")
    assert column(assert_as_file(text), "label") == ["", *4 * ["walk"]]


def test_a_backlog_at_the_start_does_not_set_the_rate(assert_as_file):
    table = log("walk", 400)
    table.loc[:59, "time"] = (table.time[59] + (np.arange(60) - 59) * 1e-4).round(6)
    assert column(assert_as_file(table.to_csv(index=False)), "label") == 10 * ["walk"]


@pytest.mark.parametrize("factor", [3, 1 / 3])
def test_a_rate_that_changes_is_noted_and_gets_no_answers(live, factor):
    table = pd.concat([log("walk"), log("run", 600, hertz=50 * factor).eval("time = time + 4")])
    out, err = live(table.to_csv(index=False))
    assert 5 <= len(column(out, "label")) <= 6
    assert "sampling rate changes" in err


@pytest.mark.parametrize("value", [np.nan, 0, 0.7])
def test_a_dead_sensor_gets_no_label(assert_as_file, live, value):
    table = log("walk", 240)
    table.loc[80:159, ["x", "y"]] = value
    out = assert_as_file(table.to_csv(index=False))
    answers = dict(zip(column(out, "start"), column(out, "label"), strict=True))
    assert [start for start, label in answers.items() if label] == ["0", "40", "160", "200"]
    assert "no value" in (err := live(table.to_csv(index=False)).err) or "no channel moves" in err


@pytest.mark.parametrize(
    "line",
    [
        b"rst:0x1 (POWERON_RESET)",
        b"1.98,0.1",
        b"1.98,0.1#3,0.2",
        b'1.9,"0,1',
        b"\xff\x00,\xfe,1",
        b"1,2,3,4",
        b"a,b,c",
        b"1.98,inf,0",
    ],
)
@pytest.mark.parametrize("place", [2, 20, 41, 100])
def test_a_garbled_line_is_skipped_and_named(live, line, place):
    lines = log("walk").to_csv(index=False).encode().splitlines(keepends=True)
    out, err = live(b"".join([*lines[:place], line + b"\n", *lines[place:]]))
    assert out == live(b"".join(lines)).out
    assert f"Skipped line {place + 1}: " in err


@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize(
    "start",
    [
        "",
        "0.42\n",
        "31,0.42\n",
        ",y\n",
        "ets Jun  8 2016 00:22:57\n\nrst:0x1,boot:0x13\nIMU at 50 Hz\n",
    ],
)
def test_a_stream_may_be_joined_in_mid_line_or_as_its_board_starts(live, start, has_header):
    table = log("walk")
    text = start + table.to_csv(index=False, header=has_header).replace("\n", "\r\n")
    assert live(text).out == live(table.to_csv(index=False)).out


def test_no_window_spans_many_garbled_lines(live):
    lines = log("walk").drop(columns="time").to_csv(index=False).splitlines()
    lines[51:71] = 20 * ["?#!"]
    out, err = live("\n".join(lines))
    assert column(out, "start") == ["0", "50", "90", "130"]
    assert (err.count("Skipped line"), "20 lines were skipped in all" in err) == (10, True)


def test_a_stream_of_nothing_but_noise_is_refused(live):
    assert "before any row of 2 numbers" in live("hello\n", status=1).err
    assert "in its first 10,000 lines" in live(20_000 * "\x80?\n", status=1).err


def test_other_units_draw_a_note_with_the_ranges(model, live, capsys):
    table = log("walk")
    assert "unlike every class" not in live(table.to_csv(index=False)).err
    table["y"] *= 1000
    in_file = run(capsys, f"predict {model} {written('a.csv', table)}").err
    for err in in_file, live(table.to_csv(index=False)).err:
        assert "5 of 5 samples are unlike every class" in err
        assert "ranges:\n  y runs from -1." in err
        assert "and in the model from -1.4" in err


def test_each_window_is_answered_as_soon_as_it_is_whole(model):
    lines = written("a.csv", log("run")).read_bytes().splitlines(keepends=True)
    command = [sys.executable, "-m", "fastcl", "predict", model, "-"]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"".join(lines[:41]) + lines[41][:5])  # It stalls within a line.
        assert b"label" in process.stdout.readline()
        assert b'0,0,"0.0","run"' in process.stdout.readline()
        process.stdin.write(lines[41][5:] + b"".join(lines[42:81]))
        assert b'1,40,"0.8","run"' in process.stdout.readline()
