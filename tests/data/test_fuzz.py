"""Damaged files must be read or refused in one line. FUZZ_EXAMPLES sets how many are tried."""

import gzip
import io
import os
import zipfile

import data_files as files
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fastcl import data
from fastcl.data._files import reading
from fastcl.data.any_file import read_paths
from fastcl.data.recordings import TableOptions
from fastcl.data.tables.following import follow
from fastcl.data.tables.live import LiveTable

TOKENS = [
    *b"\0 \xff \n \r : , ( ) ? @ - . nan inf 1e999 -1 0 true false \xff\xfe \xef\xbb\xbf".split(
        b" "
    ),
    *(b'"', b";", b"\t", b"#", b"/", b"NA", b"Total", b"1e308", b"label", b"time"),
    *(b" ", b"9" * 30, b"\xff" * 8, b"\x7f\xff\xff\xff", b"@data\n", b"'<U9'", b"'|O'", b"(0,)"),
]
edits = st.lists(
    st.tuples(
        st.integers(0, 2**16),
        st.sampled_from([0, 1, 1, 2, 4, 8, 40, 2**16]),
        st.sampled_from([b"", *TOKENS]) | st.binary(max_size=4),
        st.booleans(),
    ),
    min_size=1,
    max_size=3,
)
TS = b"""@problemName p
@timeStamps false
@univariate false
@dimensions 2
@equalLength false
@classLabel true a 2
@data
1,2:3,4:a
1.5,2,?:0,1,?:2
1:2:a
5:6:2
"""
STAMPED = (
    b"@timeStamps true\n@classLabel true a b\n@data\n"
    + b"(0,1),(1,2):(0,3),(1,4):a\n(0,1):(0,2):b\n" * 2
)


def edited(content, changes):
    for position, removed, inserted, keeps_length in changes:
        start = position % (len(content) + 1)
        content = (
            content[:start]
            + inserted
            + content[start + (len(inserted) if keeps_length else removed) :]
        )
    return content


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


ARRAYS = {
    "x_train.npy": npy(np.ones((4, 2, 2))),
    "y_train.npy": npy(np.array(["a", "b", "a", "b"])),
    "len_train.npy": npy(np.array([1, 2, 2, 1])),
    "x_test.npy": npy(np.ones((2, 2, 2), np.float32)),
    "y_test.npy": npy(np.array(["a", "b"])),
}
STROKES = {
    name: content
    for name, content in files.stroke_files(1).items()
    if "-0-" in name or "labels" in name
}
CLIP = files.clip_record("a", [3], [[1] * 128])
PIXELS = np.zeros((1, 3072), np.uint8)


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(path, members):
    return files.write_tar(path, members, "w").read_bytes()


def with_one_edited(members, changes):
    name = list(members)[changes[0][0] // 7 % len(members)]
    return members | {name: edited(members[name], changes)}


def cifar(path, changes):
    # Most of a batch is pixels, where any byte is legal, so the edits go around them.
    head, tail = files.python2_batch(PIXELS, [1], "fine_labels").split(PIXELS.tobytes())
    parts = with_one_edited({"head": head, "tail": tail}, changes)
    batch = parts["head"] + PIXELS.tobytes() + parts["tail"]
    return tarred(path, {"c/train": batch, "c/test": batch})


def audioset(path, record):
    return tarred(path, {"a/bal_train/a.tfrecord": record, "a/eval/a.tfrecord": CLIP})


def read_clips(path):
    return data.read_audioset(path, [3])


TABLE = b"id,time,stamp,x,y,label\n" + b"".join(
    b'%d,%d.5,"2024-03-01 10:00:%02d",%d.25,-1,%c\n' % (n // 13, n, n, n * n % 7, 97 + n // 13)
    for n in range(26)
)
GERMAN = b"Titel\n" + TABLE.replace(b",", b";").replace(b".", b",").replace(b"time", b"ms")


FRAME = pd.read_csv(io.BytesIO(TABLE))
PARQUET = FRAME.to_parquet()
FRAME.to_excel(workbook := io.BytesIO(), index=False)
with zipfile.ZipFile(workbook) as archive:  # The properties hold the time of writing.
    SHEETS = {name: archive.read(name) for name in archive.namelist() if "docProps" not in name}
JSON = (
    b'{"payload":{"interval_ms":16,"sensors":[{"name":"x"},{"name":"y"}],"values":[[1,2],[0,4]]}}'
)


def table_reader(suffix=".txt", **options):
    def read(path):
        path.with_suffix(suffix).write_bytes(path.read_bytes())
        read_paths([path.with_suffix(suffix)], TableOptions(**options), is_training=True)

    return read


def read_live(path):
    options = TableOptions(window=3, channels=["x", "y"], period=(1, ""))
    with reading(path), open(path, errors="replace") as lines:
        table = LiveTable(lines, options, 2, str)
        for _, frames in follow(table, options, lambda _: 2, str):
            assert frames is None or np.isfinite(frames.values).all()


def read_folder(path):
    """A damaged file beside a sound one."""
    folder = path.with_suffix(".folder") / "walk"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "a.csv").write_bytes(TABLE.replace(b"id", b"take"))
    (folder / "b.csv").write_bytes(path.read_bytes())
    read_paths([folder.parent], TableOptions(window=3, join=True), is_training=True)


IDX = files.idx_bytes(np.ones((2, 2, 2), np.uint8))
# Each reader, and how to make a damaged file for it. Some edits go inside the checksums.
CASES = {
    "ts": (data.read_ts, lambda _, e: edited(TS, e)),
    "stamped ts": (data.read_ts, lambda _, e: edited(STAMPED, e)),
    "table": (table_reader(), lambda _, e: edited(TABLE, e)),
    "windows": (table_reader(window=3, period=(0.002, "s")), lambda _, e: edited(GERMAN, e)),
    "ucr": (table_reader(format="ucr"), lambda _, e: edited(3 * b"1 .5 NaN 2\n2 3 4e1 5\n", e)),
    "no header": (table_reader(default_label="a"), lambda _, e: edited(TABLE[24:], e)),
    "live": (read_live, lambda _, e: edited(TABLE, e)),
    "joined": (read_folder, lambda _, e: edited(TABLE.replace(b"id", b"take"), e)),
    "json": (table_reader(".json", default_label="a"), lambda _, e: edited(JSON, e)),
    "parquet": (table_reader(".parquet"), lambda _, e: edited(PARQUET, e)),
    "xlsx": (table_reader(".xlsx"), lambda _, e: zipped(with_one_edited(SHEETS, e))),
    "idx": (data.read_idx, lambda _, e: edited(IDX, e)),
    "gzip": (data.read_idx, lambda _, e: edited(gzip.compress(IDX, mtime=0), e)),
    "zip": (data.read_npz, lambda _, e: edited(zipped(ARRAYS), e)),
    "npy": (data.read_npz, lambda _, e: zipped(with_one_edited(ARRAYS, e))),
    "image npy": (data.read_image_npz, lambda _, e: zipped(with_one_edited(ARRAYS, e))),
    "tar": (data.read_strokes, lambda path, e: edited(tarred(path, STROKES)[:7168], e)),
    "strokes": (data.read_strokes, lambda path, e: tarred(path, with_one_edited(STROKES, e))),
    "cifar": (data.read_cifar, cifar),
    "tfrecord": (read_clips, lambda path, e: audioset(path, edited(CLIP, e))),
    "example": (read_clips, lambda path, e: audioset(path, files.tfrecord(edited(CLIP[12:-4], e)))),
}


def fault_in(name, path, changes):
    read, make = CASES[name]
    path.write_bytes(make(path, changes))
    try:
        read(path)
    except data.DataError as error:
        return str(error)
    return None


@pytest.mark.parametrize("name", CASES)
def test_the_undamaged_file_is_read(name, tmp_path):
    assert fault_in(name, tmp_path / "file", [(0, 0, b"", False)]) is None


@pytest.mark.parametrize("name", CASES)
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 50)),
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(changes=edits)
def test_damage_is_one_line_that_names_the_file(name, tmp_path, changes):
    if fault := fault_in(name, tmp_path / "file", changes):
        assert fault.startswith(str(tmp_path / "file"))
        assert len(fault.splitlines()) == 1
