from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fastcl.data import DataError
from fastcl.data.any_file import read_recordings
from fastcl.data.recordings import TableOptions

ROWS = [
    "id,time,x,y,label",
    "2,1,0.5,-1,007",
    "2,2,1.5,-2,007",
    "2,13,2.5,-3,007",
    "10,1,1234.5,4,NA",
    "10,2,0.25,5,NA",
]
CLEAN = "\n".join(ROWS) + "\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SERIES = [[[0.5, -1], [1.5, -2], [2.5, -3]], [[1234.5, 4], [0.25, 5]]]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def read(text, name="a.csv", encoding="utf-8", is_training=True, **options):
    Path(name).write_bytes(text.encode(encoding))
    return read_recordings(Path(name), TableOptions(**options), is_training)


def with_times(form, rows=ROWS):
    cells = [row.split(",") for row in rows]
    return "\n".join(
        ",".join([a, form.format(int(t)) if t != "time" else t, *rest]) for a, t, *rest in cells
    )


SHUFFLED = [ROWS[i] for i in (0, 5, 3, 1, 4, 2)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        GERMAN,
        GERMAN.replace("1234,5", "1.234,5"),
        CLEAN.replace("1234.5", '"1,234.5"').replace("-", "\u2212"),
        "\n".join(",".join(f'"{cell}"' for cell in row.split(";")) for row in GERMAN.splitlines()),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "  "),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN.replace("\n", ",,\r\n"),
        "Gestures, by Ann\n\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
        "sep=;\nExport;2024;3;;\n" + GERMAN,
        CLEAN.replace(ROWS[0], "ID,Time,X,Y,LABEL"),
        CLEAN.replace(ROWS[4], f"{ROWS[0]}\n{ROWS[4]}"),
        "\n".join(f"{index - 1 if index else ''},{row}" for index, row in enumerate(ROWS)),
        "\n".join(",".join(row.split(",")[::-1]) for row in ROWS),
        CLEAN.replace("-2,007", "-2,").replace("1.5", ""),
        "\n".join(SHUFFLED),
        *(
            with_times(form, SHUFFLED)
            for form in ("2024-03-{:02} 10:00:00", "{}.03.2024", "3/{}/2024", "9:00:{:02}.5")
        ),
        with_times("17000000000000000{:02}", SHUFFLED),
        with_times("7"),
        "# " + CLEAN + "# the end\n",
        CLEAN.replace(ROWS[0], f"{ROWS[0]}\n,s,m/s2,m/s2,"),
        "\n".join(f'"{index}",{row}' if index else row for index, row in enumerate(ROWS)),
        CLEAN.replace(ROWS[0], f"{ROWS[0]}\n,,-,-,"),
        CLEAN.replace("\n", ";\n"),
        CLEAN + "Total,,1239.25,3,\n",
        "\n".join(f'{row},"{"a" if row == ROWS[0] else "b,c"}\nd"' for row in ROWS),
        CLEAN.replace(",", " ").replace("007", '"007"'),
        *map(with_times, ("0 days 00:00:{:02}", "40:{:02}.5", "2022-10-22 18:33:{:02}:288")),
    ],
)
def test_tables_as_people_save_them(text):
    data = read(text, channels=["x", "y"])
    assert [own.tolist() for own in data.series()] == SERIES
    assert (data.labels, data.keys) == (["007", "NA"], {"id": ["2", "10"]})
    assert sorted(name.lower() for name in read(text).channels) == ["x", "y"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(encoding):
    assert read(CLEAN.replace("NA", "café"), encoding=encoding).labels == ["007", "café"]


def test_another_code_page_is_named_and_never_guessed():
    text = CLEAN.replace("007", "\u3001").replace("NA", "\u3002")
    with pytest.raises(DataError, match="--encoding"):
        read(text, encoding="shift-jis")
    data = read_recordings(Path("a.csv"), TableOptions(encoding="shift_jis"), True)
    assert data.labels == ["\u3001", "\u3002"]


def test_na_is_a_missing_label_beside_another():
    assert read(CLEAN.replace("NA", "b").replace("-2,007", "-2,NA")).labels == ["007", "b"]


def test_a_file_with_no_header_takes_names():
    text = "0.5 1.5 a\n0.25 2.5 a\n"
    with pytest.raises(DataError, match="--names"):
        read(text, "a.txt")
    assert read(text, "a.txt", names=["x", "y", "label"]).series()[0].tolist() == [
        [0.5, 1.5],
        [0.25, 2.5],
    ]


def test_what_was_filled_in_or_left_out_is_said():
    text = "Title\n" + "\n".join(f"{row},{'who' if row == ROWS[0] else 'Ann'}" for row in ROWS)
    assert read(text.replace("1.5", "NaN")).notes == (
        "The lines above the table were taken for titles.",
        "These columns were not read: who.",
        "1 missing values were interpolated from their neighbours.",
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "1\t0.5\tNaN\t2.5\n-1\t3\t4\tNaN\n"),
        ("a.txt", "   1.0000000e+00   5.0e-01  1.5  2.5\n  -1.0000000e+00   3  4\n"),
        ("a.txt", "1,0.5,1.5,2.5\n-1,3,4\n"),
    ],
)
def test_ucr_files(name, text):
    for data in read(text, name, format="ucr"), read(text, name.replace("a.", "a_TRAIN.")):
        assert [series[:, 0].tolist() for series in data.series()] == [[0.5, 1.5, 2.5], [3, 4]]
        assert data.labels == ["1", "-1"]
    for unnamed in name, name.replace("a.", "X_train."):
        with pytest.raises(DataError, match=r"has no header.*--names.*--format ucr"):
            read(text, unnamed)


def test_windows_are_learned_within_a_label_and_predicted_throughout():
    text = "x,label\n" + "".join(f"{n},{label}\n" for n, label in enumerate([*"aaaaa", "", *"bbb"]))
    learned, predicted = (read(text, is_training=own, window=3, hop=2) for own in (True, False))
    assert (learned.keys, learned.labels) == ({"start": [0, 2, 6]}, [*"aab"])
    assert learned.notes == ("1 of 9 rows fall in no window.",)
    assert (predicted.keys, predicted.labels) == ({"start": [0, 2, 4, 6]}, ["a", "a", None, "b"])
    assert predicted.series()[2][:, 0].tolist() == [4, 5, 6]


VALUES = np.random.default_rng(0).normal(size=(40, 3)) / 100
FRAME = pd.DataFrame(VALUES, columns=[*"xyz"])


@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("gap", [0, 1, 10])
def test_a_file_of_pandas_gives_its_frame_back(width, is_named, index, gap):
    frame = pd.DataFrame(VALUES[:, :width].copy(), columns=[*"xyz"[:width]] if is_named else None)
    frame.iloc[5 : 5 + gap] = np.nan
    data = read(frame.to_csv(index=index), default_label="walk")
    (series,) = data.series()
    assert data.channels == [*map(str, frame.columns)]
    np.testing.assert_allclose(series, frame.interpolate(), rtol=1e-12 if gap else 0, atol=1e-17)


def test_numbered_columns_are_no_series():
    text = pd.DataFrame(np.c_[20 * [1, 2], VALUES]).to_csv(index=False)
    assert read(text, format="ucr").labels == 20 * ["1", "2"]


@pytest.mark.parametrize("channels", [["x"], ["x", "y", "z"]], ids=len)
def test_a_long_gap_ends_a_recording(channels):
    frame = FRAME.copy()
    frame.loc[10:20, channels] = np.nan
    data = read(frame.to_csv(index=False), default_label="walk")
    assert [series.tolist() for series in data.series()] == [
        VALUES[:10].tolist(),
        VALUES[21:].tolist(),
    ]
    assert read(frame.to_csv(index=False), default_label="a", window=8).keys["start"] == [0, 21, 29]


def test_a_channel_that_is_mostly_missing_is_named():
    with pytest.raises(DataError, match=r"no window.*'z' has the most gaps"):
        read(FRAME.assign(z=FRAME.z[::15]).to_csv(index=False), default_label="a", window=30)


@pytest.mark.parametrize("between", ["\n", "\n\n\n", "x,y,z\n", "# next\n", " \n"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r\r\n"])
def test_takes_are_parted_by_empty_lines_however_the_file_is_spaced(between, line_end):
    takes = (FRAME[rows].to_csv(index=False, header=False) for rows in np.s_[:15, 15:22, 22:])
    text = ("x,y,z\n" + between.join(takes) + "\n").replace("\n", line_end)
    assert read(text, default_label="a").lengths.tolist() == [15, 7, 18]
    assert read(text, default_label="a", window=8).keys["start"] == [0, 22, 30]


def test_a_label_that_gets_no_window_is_named():
    notes = read("x,label\n1,Walk\n3,walk\n2,walk\n", window=2).notes
    assert "These labels never last for a whole window: 'Walk'." in notes


def test_the_stamps_of_a_serial_monitor_hide_no_channel():
    lines = ["x,y", "1,2", "3,1", "", "2,2", "0,5"]
    data = read("".join(f"12:00:01.250 -> {line}\n" for line in lines), default_label="a")
    assert [series.tolist() for series in data.series()] == [[[1, 2], [3, 1]], [[2, 2], [0, 5]]]


def test_a_shuffled_index_is_no_channel_and_an_index_finger_is_one():
    shuffled = FRAME.sample(frac=1, random_state=0).reset_index()
    for index, channels in (shuffled["index"], [*"xyz"]), (shuffled["index"] % 7, [*shuffled]):
        text = shuffled.assign(index=index).to_csv(index=False)
        assert read(text, default_label="a").channels == channels


def test_sensors_that_take_turns_are_not_one_recording():
    text = FRAME.assign(time=FRAME.index // 2, sensor=20 * ["acc", "gyro"]).to_csv(index=False)
    with pytest.raises(DataError, match="take turns by the column 'sensor'"):
        read(text, default_label="a")
    assert read(text, default_label="a", id="sensor").lengths.tolist() == [20, 20]


def test_each_take_may_have_a_label_of_its_own():
    assert read("x,label\n1,a\n3,a\n\n2,b\n1,\n").labels == ["a", "b"]


def test_an_ambiguous_number_needs_the_decimal_mark():
    text = "id;x;label\n1;1,234;a\n1;2;a\n"
    with pytest.raises(DataError, match=r"line 2: '1,234' could have .* --decimal"):
        read(text)
    assert [read(text, decimal=mark).series()[0][0, 0] for mark in ",."] == [1.234, 1234]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (ROWS[0], "has no rows"),
        ("\n".join(ROWS[1:]), "has no header"),
        (CLEAN.replace("1.5", "1.5 g"), "line 3: '1.5 g' in x is not a number"),
        (CLEAN.replace("1.5", "inf"), "line 3: 'inf' in x is infinite"),
        (GERMAN.replace("1,5", "1.5"), "line 3: '1.5' is not a number with the decimal mark ','"),
        (CLEAN.replace("1.5", "1,5"), "line 3: has a value in column 6, which has no name"),
        (
            CLEAN.replace("-1", "(1)").replace("-2", "2-").replace("-3", "(3)"),
            r"line 2: '\(1\)' in y",
        ),
        (CLEAN.replace("1.5", '"1.5'), "line 3: has a quote that is not closed"),
        (CLEAN[:-6], "line 6: has 3 cells, and the header 5"),
        (CLEAN.replace(",y,", ",X,"), "two columns called 'x'"),
        (CLEAN.replace("id,", "take,"), "tells its recordings apart with --id"),
        ("x,label\n1,a\n2,b\n", "one continuous recording; name that column with --id"),
        (CLEAN.replace("label", "gesture"), "name the one that holds the classes with --label"),
        (CLEAN.replace("-2,007", "-2,NA"), "the id '2' has the labels '007' and 'NA'"),
        (CLEAN.replace("NA", ""), "the id '10' has no label"),
        (
            CLEAN.replace(",4,", ",,").replace(",5,", ",,"),
            "the id '10' has no value for the channel 'y'",
        ),
        (CLEAN + ",,1239.25,3,\n", "line 7: has no id"),
        (CLEAN + "10,1,0,0,NA\n", "line 7: repeats the time of line 5"),
        ("\n".join(SHUFFLED).replace("time", "z"), "the id '2' comes back.*--time"),
        ("id,time,x,label\n1,01/02/2024,0,a\n1,02/01/2024,1,a", "the day or the month"),
        (with_times("2024-03-{:02}").replace("2024-03-13", "soon"), "line 4: 'soon' is not a time"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(text, cause):
    with pytest.raises(DataError, match=f"^a.csv: [^\n]*{cause}[^\n]*$"):
        read(text)
