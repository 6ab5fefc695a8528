"""Folders as people keep them, and the kinds of file in them."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from logs import classes_in, log, written

from fastcl.data import DataError
from fastcl.data.any_file import read_paths, read_test_split
from fastcl.data.recordings import TableOptions


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def read(*paths, **options):
    return read_paths([*map(Path, paths)], TableOptions(**options), is_training=True)


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("Training", "Testing")])
def test_splits_are_no_classes(train, test):
    classes_in(f"data/{train}", takes=2)
    classes_in(f"data/{test}", seed=1)
    classes_in("data/val", seed=2)
    assert Counter(read("data").labels) == {"run": 2, "walk": 2}
    assert "2 files were not read: data/val/run/0.csv" in read("data").notes[0]
    assert read_test_split(Path("data"), TableOptions()).keys["file"] == [
        f"data/{test}/{name}/0.csv" for name in ("run", "walk")
    ]


@pytest.mark.parametrize(
    "layout",
    [
        "archive/{split}/{name}/a.csv",
        "{name}/{split}/a.csv",
        "{name}/{split}/Ann/a.csv",
        "{name}_{split}.csv",
    ],
)
def test_other_places_for_the_splits(layout):
    for split, rows in ("train", 200), ("test", 50):
        for name in "walk", "run":
            table = log(name, rows) if "/" in layout else log(name, rows).assign(label=name)
            written(f"data/{layout.format(split=split, name=name)}", table)
    train, test = read("data"), read_test_split(Path("data"), TableOptions())
    assert (train.labels, train.lengths.tolist()) == (["run", "walk"], [200, 200])
    assert (test.labels, test.lengths.tolist()) == (["run", "walk"], [50, 50])


def test_a_lone_split_is_no_class():
    assert read(classes_in("data/test").parent).labels == ["run", "walk"]


def test_train_is_a_class_beside_other_classes():
    written(classes_in("data") / "train/a.csv", log("jump"))
    assert read("data").labels == ["run", "train", "walk"]
    assert read_test_split(Path("data"), TableOptions()) is None


def test_a_given_class_is_for_files_in_no_classes_folder():
    data = read(classes_in("data"), written("a.csv", log("jump")), default_label="jump")
    assert data.labels == ["run", "walk", "jump"]


NOTES = {
    "README.txt": "Recorded on Monday.\n",
    "notes.txt": "Taken at 50 Hz by 3 people\nwith the phone in 1 hand\nand 2 in a pocket\n",
    "empty.csv": "",
    "labels.txt": "1 WALKING\n2 RUNNING\n3 SITTING\n",
    "aborted.csv": "time,x,y\n",
    "Metadata.csv": "version,device,recording time,rate\n3,Phone,2026-06-18 16:48:30,10\n",
    "meta/device.csv": "property,value\nbrand,Acme\nrange,78.4\nresolution,0.002\npower,0.15\n",
    "Annotation.csv": "time,text\n" + "".join(f"{n},step\n" for n in range(20)),
    "info.json": '{"app": 3}',
}


@pytest.mark.parametrize("name", NOTES)
@pytest.mark.parametrize("channels", [None, ["x", "y"]], ids=["new model", "known channels"])
def test_notes_beside_the_data_are_skipped_and_named(name, channels):
    written(classes_in("data") / "run" / name, NOTES[name])
    data = read("data", channels=channels)
    assert (data.labels, data.channels) == (["run", "walk"], ["x", "y"])
    assert data.notes == (f"1 files hold no data: data/run/{name}.",)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("run/b.csv", "time,x,y\n0,1,2\n1,2", "line 3: has 2 cells"),
        ("run/b.csv", log("run").drop(columns="y"), "lacks the channel 'y'"),
        ("run/b.csv", log("run").rename(columns={"x": "p", "y": "q"}), "lacks the .*--join"),
        ("sit/b.csv", "p,q\n1,2\n3,1\n", "lacks the channel 'x'"),
    ],
)
def test_data_that_is_damaged_or_different_is_never_taken_for_notes(name, content, cause):
    written(classes_in("data") / name, content)
    with pytest.raises(DataError, match=f"^data/{name}: {cause}"):
        read("data")


def test_like_notes_are_joined():
    for take, rows in enumerate([45, 47, 40]):
        written(f"data/walk/{take}.csv", log("walk", rows, take))
    assert read("data", window=40).notes == (
        "data/walk/0.csv and 1 more: 12 of 92 rows fall in no window.",
    )


def test_a_column_that_rises_in_only_some_files_is_a_channel():
    for name, slope in ("walk", 0), ("run", 0.01):
        heat, rows = 20 + slope * np.arange(200), np.arange(200)
        written(f"data/{name}/a.csv", log(name).assign(heat=heat, row=rows))
    assert read("data").channels == ["x", "y", "heat"]


def test_a_new_model_takes_the_slowest_rate():
    written("data/run/a.csv", log("run", 400, hertz=100))
    written("data/walk/a.csv", log("walk"))
    data = read("data")
    assert (data.lengths.tolist(), data.period[0]) == ([200, 200], pytest.approx(0.02))


def sensors_in(folder, origin=1.7e9, names=("Left", "Right")):
    """The second starts later, at half the rate. Its x is the time, so interpolation is exact."""
    first, second = log("walk"), log("run", 100, hertz=25)
    second["time"] += 0.11
    second["x"] = np.abs(second.time - 10)
    for name, table in zip(names, (first, second), strict=True):
        written(f"{folder}/{name}.csv", table.assign(time=table.time + origin))
    return first[6:]


@pytest.mark.parametrize(("origin", "names"), [(1.7e9, ("Left", "Right")), (0, ("acc", "gyro"))])
def test_files_that_cover_the_same_instants_are_joined_or_refused(origin, names):
    first = sensors_in("data/walk", origin, [f"walk_{name}" for name in names])
    sensors_in("data/run/monday", origin + 100, names)
    with pytest.raises(DataError, match=r"cover the same instants.* --join"):
        read("data")
    assert len(read("data", join=False).labels) == 4

    data = read("data", join=True)
    assert data.channels == [f"{name}.{axis}" for name in names for axis in "xy"]
    assert data.labels == ["run", "walk"]
    expected = np.c_[first.x, first.y, 10 - first.time]
    np.testing.assert_allclose(data.series()[1][:, :3], expected, atol=1e-5)
    assert read("data", join=True, ignore=[names[1]]).lengths.tolist() == [200, 200]


def test_a_sensor_that_pauses_is_not_drawn_as_a_line():
    written("walk/a.csv", log("walk"))
    written("walk/b.csv", log("run").drop(range(80, 120)))
    assert read("walk", join=True, default_label="walk").lengths.tolist() == [80, 80]


def test_copies_and_successive_takes_do_not_cover_the_same_instants():
    table = log("walk").assign(time=lambda table: table.time + 1.7e9)
    for name, part in ("a", table), ("b", table[50:]), ("c", table.assign(time=table.time + 4)):
        written(f"data/walk/{name}.csv", part)
    assert len(read("data").labels) == 3
    Path("data/walk/b.csv").unlink()
    with pytest.raises(DataError, match="share no time"):
        read("data", join=True)


def sample(path, name):
    values = log(name, 60)[["x", "y"]].to_numpy().tolist()
    payload = {"interval_ms": 16, "sensors": [{"name": "accX"}, {"name": "accY"}], "values": values}
    return written(path, json.dumps({"payload": payload}))


def listing(path, *files):
    entries = [{"path": file, "category": split, "label": label} for file, split, label in files]
    written(path, json.dumps({"version": 1, "files": entries}))


@pytest.mark.parametrize("folders", [("training/", "testing/"), ("", "")], ids=["split", "flat"])
def test_an_export_of_edge_impulse(folders):
    spans = [{"label": "sit", "startIndex": 0, "endIndex": 29}]
    files = [
        (f"{folders[0]}a.1.json", "training", {"type": "label", "label": "walk"}),
        (f"{folders[0]}a.2.json", "training", {"type": "multi-label", "labels": spans}),
        (f"{folders[1]}a.3.json", "testing", {"type": "label", "label": "run"}),
    ]
    for file, *_ in files:
        sample(f"data/{file}", "walk")
    listing("data/info.labels", *files)
    data = read("data", window=30)
    assert (data.labels, data.period) == (["walk", "walk", "sit"], (pytest.approx(0.016), "s"))
    assert data.series()[1].tolist() == log("walk", 60)[["x", "y"]][30:].to_numpy().tolist()
    assert read_test_split(Path("data"), TableOptions()).labels == ["run"]


def test_a_recording_of_edge_impulse_with_no_listing_is_labelled_by_its_name():
    assert read(sample("run.1.json", "run")).labels == ["run"]


TAKES = pd.concat(
    [log(name, 30).assign(id=n, label=name) for n, name in enumerate(["walk", "run"])]
)


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
@pytest.mark.parametrize("index", [None, "time", "dates"])
def test_excel_and_parquet_give_what_their_csv_gives(suffix, index):
    table = TAKES.reset_index(drop=True).assign(
        label=lambda table: table.label.replace("run", "007")
    )
    table.loc[7, "x"] = np.nan
    if index == "dates":
        table = table.set_index(pd.to_datetime(table.pop("time"), unit="s").rename(None))
    elif index:
        table = table.set_index(index)
    table.to_csv("a.csv")
    (table.to_excel if suffix == "xlsx" else table.to_parquet)(f"a.{suffix}")
    ours, theirs = read(f"a.{suffix}"), read("a.csv")
    assert ours.frames.tolist() == theirs.frames.tolist()
    assert (ours.labels, ours.channels) == (["walk", "007"], ["x", "y"])
    assert ours.period[0] == pytest.approx(0.02)


def test_a_workbook_with_two_tables_needs_its_sheet():
    def write(*names):
        with pd.ExcelWriter("a.xlsx") as book:
            pd.DataFrame({"property": ["brand", "range"], "value": ["Acme", 78]}).to_excel(book)
            for count, name in enumerate(names, 1):
                TAKES[: 30 * count].to_excel(book, sheet_name=name, startrow=2)

    write("Monday")
    assert read("a.xlsx").labels == ["walk"]
    write("Monday", "Tuesday")
    with pytest.raises(DataError, match="sheets Monday, Tuesday; choose one with --sheet"):
        read("a.xlsx")
    assert read("a.xlsx", sheet="tuesday").labels == ["walk", "run"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.wav", "is a sound"),
        ("a.JPG", "is an image"),
        ("a.xls", "must be saved as .xlsx"),
        ("a.csv.gz", "must be unpacked"),
        ("a.qqq", "is a .qqq file"),
        ("a.xlsx", "is no Excel workbook"),
        ("a.parquet", "is no Parquet file"),
        ("a.json", "is JSON, but no recording of Edge Impulse"),
    ],
)
def test_a_file_is_refused_as_what_it_is(name, cause):
    written(f"data/walk/{name}", "[1, 2]")
    for path in "data", f"data/walk/{name}":
        with pytest.raises(DataError, match=f"{cause}|holds no table of numbers"):
            read(path, default_label="a")
    with pytest.raises(DataError, match=cause):
        read(f"data/walk/{name}", default_label="a")
