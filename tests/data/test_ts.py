import pytest

from fastcl.data import DataError, read_ts

CLEAN = """\
#A comment
@problemName Pets
@timeStamps false
@univariate false
@dimensions 2
@equalLength false
@classLabel true cat Dog
@data
1,2,3:4,5,6:cat
0.5,-1e1:7,8:Dog
"""


def write_pair(folder, train=CLEAN, test=None, names=("P_TRAIN.ts", "P_TEST.ts"), encoding="utf-8"):
    for name, text in zip(names, (train, test or train), strict=True):
        (folder / name).write_bytes(text.encode(encoding))
    return folder / names[0]


def assert_is_clean(data, names=("Dog", "cat")):
    assert (data.class_names, data.notes) == (list(names), ())
    for split in (data.train, data.test):
        assert split.frames.tolist() == [[1, 4], [2, 5], [3, 6], [0.5, 7], [-10, 8]]
        assert (split.lengths.tolist(), split.labels.tolist()) == ([3, 2], [1, 0])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN.partition("\n")[2],
        CLEAN.replace("\n", " \n\n"),
        CLEAN.replace("\n", "\n # 1,2:3,4:cat\n% too\n"),
        CLEAN.rstrip(),
        CLEAN.replace("@data", "@DATA").replace("classLabel true", "CLASSLABEL\tTrue"),
        CLEAN.replace(":cat", ":CAT"),
        CLEAN.replace(",", " , ").replace(":", " : "),
        CLEAN.replace("@dimensions 2\n", "@seriesLength -1\n"),
        CLEAN.replace("true cat Dog", "true"),
        CLEAN.replace("1e1:7,8", "1e1,NaN:7,8,?").replace("Length false", "Length true"),
        CLEAN.replace("Stamps false", "Stamps true").partition("1,2")[0]
        + "(0,1),(1,2),(2,3):(0,4),(1,5),(2,6):cat\n(9:00,.5),(9:01,-10):(9:00,7),(9:01,8):Dog",
        CLEAN.replace("Stamps false", "Stamps true").partition("1,2")[0]
        + "(10,3),(0,1),(9,2):(0,4),(9,5),(10,6):cat\n(10:01,-10),(9:00,.5):(9:00,7),(10:01,8):Dog",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert_is_clean(read_ts(write_pair(tmp_path, text)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    path = write_pair(tmp_path, CLEAN.replace("cat", "chèvre"), encoding=encoding)
    assert_is_clean(read_ts(path), ["Dog", "chèvre"])


def test_a_gap_is_interpolated_with_a_note(tmp_path):
    data = read_ts(write_pair(tmp_path, test=CLEAN.replace("1,2,3", "1,?,3")))
    assert data.test.frames[:3, 0].tolist() == [1, 2, 3]
    assert data.notes == ("1 missing values were interpolated from their neighbours.",)


def test_either_file_finds_the_other_in_any_case(tmp_path):
    write_pair(tmp_path, test=CLEAN.upper(), names=("p_train.TS", "P_Test.ts"))
    assert_is_clean(read_ts(tmp_path / "P_Test.ts"))


def test_float_labels_are_the_whole_numbers(tmp_path):
    train, test = (
        CLEAN.replace("cat", a).replace("Dog", b) for a, b in (("10", "2"), ("10.0", "2.000e+00"))
    )
    assert_is_clean(read_ts(write_pair(tmp_path, train, test)), ["2", "10"])


def test_a_lone_file_gets_a_stratified_split(tmp_path):
    (tmp_path / "pets.ts").write_text(CLEAN + 9 * "1:2:cat\n" + 4 * "1:2:Dog\n")
    data = read_ts(tmp_path / "pets.ts")
    assert (data.train.labels.bincount().tolist(), data.test.labels.bincount().tolist()) == (
        [4, 8],
        [1, 2],
    )
    assert "stratified" in data.notes[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "has no @data line"),
        (CLEAN.partition("1,2")[0], "has no rows"),
        (CLEAN.replace("@data\n", ""), "line 8: expected a line with @"),
        (CLEAN[:-2], "line 10: ends in 'Do'"),
        (CLEAN[:-5], "line 10: ends in '7,8'"),
        (CLEAN[:-9], "line 10: has no label"),
        (CLEAN.replace(":7,8", ""), "line 10: has 1 dimensions, not 2"),
        (CLEAN.replace("5,6", "5"), r"line 9: its dimensions differ in length: \[2, 3\]"),
        (CLEAN.replace("Length false", "Length true"), "line 10: has 2 steps, not 3"),
        (CLEAN.replace("4,5,6", "?,?,?"), "line 9: has no value for dimension 2"),
        (CLEAN.replace("5,6", "5,inf"), "line 9: has an infinite value at step 3"),
        (CLEAN.replace("1,2,3", "1;2;3"), "line 9: expected numbers between commas"),
        (CLEAN.replace("@data", "@targetLabel true\n@data"), "regression"),
        (CLEAN.replace("Stamps false", "Stamps no"), "line 3: @timestamps must be true or false"),
        (CLEAN.replace("Dog", "Fox"), "the label 'Fox', which training lacks"),
        ("@classLabel true cat\n@data\n1,2:cat", "has 1 dimensions but P_TRAIN.ts has 2"),
        ("@classLabel false\n@data\n1,2", "has no class labels"),
    ],
)
def test_faults_name_the_file_and_the_line(tmp_path, text, cause):
    with pytest.raises(DataError, match=f"^[^\n]*P_TEST.ts: [^\n]*{cause}[^\n]*$"):
        read_ts(write_pair(tmp_path, test=text))
