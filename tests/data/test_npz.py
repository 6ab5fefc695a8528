import io
import re
import zipfile

import numpy as np
import pytest

from fastcl.data import DataError, read_image_npz, read_npz

FRAMES = np.arange(12).reshape(6, 2)
RAGGED = {"x": FRAMES, "len": np.array([1, 3, 2]), "y": np.array([10, 2, 10])}


def save(folder, split=RAGGED, **changes):
    arrays = {f"{key}_{part}": value for key, value in split.items() for part in ("train", "test")}
    arrays = {name: value for name, value in (arrays | changes).items() if value is not None}
    np.savez_compressed(folder / "data.npz", **arrays)
    return folder / "data.npz"


def with_nan_padding():
    x = np.full((3, 4, 2), np.nan)
    x[np.arange(4) < RAGGED["len"][:, None]] = FRAMES
    return x


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"x": with_nan_padding()},
        {"x": np.asfortranarray(FRAMES.astype(">f4"))},
        {"len": np.array([[1.0], [3.0], [2.0]])},
        {"y": np.array([[10.0], [2.0], [10.0]])},
        {"y": np.array(["10", "2", "10"])},
        {"y": np.array([[10, 2, 10]])},
        {"y": np.array(["10.0", "2", "10"])},
        {"len": None, "Lengths": RAGGED["len"]},
        {"y": np.array([b"10", b"2", b"10"])},
    ],
)
def test_ragged_forms_agree(tmp_path, change):
    data = read_npz(save(tmp_path, RAGGED | change))
    assert data.class_names == ["2", "10"]
    for split in (data.train, data.test):
        assert split.frames.tolist() == FRAMES.tolist()
        assert (split.lengths.tolist(), split.labels.tolist()) == ([1, 3, 2], [1, 0, 1])


@pytest.mark.parametrize(("shape", "features"), [((3, 2, 2), 2), ((3, 4), 1), ((3, 1, 4), 4)])
def test_equal_lengths(tmp_path, shape, features):
    data = read_npz(save(tmp_path, {"X": FRAMES.reshape(shape), "y": RAGGED["y"]}))
    assert data.train.frames.tolist() == FRAMES.reshape(-1, features).tolist()
    assert data.train.lengths.tolist() == [shape[1]] * 3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"y_test": None}, "lacks y_test; it holds"),
        ({"X_train": FRAMES}, "two arrays are named x_train"),
        ({"len_train": None}, "6 sequences but y_train has 3 labels; ragged sequences need len_"),
        ({"len_train": [1, 3, 3]}, "len_train has 3 lengths that add up to 7"),
        ({"len_test": [0, 4, 2]}, "len_test must hold whole numbers .* got 0 for sequence 0"),
        ({"len_test": [1.5, 2.5, 2]}, "got 1.5"),
        ({"x_test": np.zeros((3, 2, 2))}, "len_test reaches 3, but x_test has 2 steps"),
        ({"x_test": FRAMES[:, :1]}, "x_train has 2 channels but x_test has 1"),
        ({"x_train": np.where(FRAMES == 9, np.inf, FRAMES)}, "infinite value in sequence 2"),
        ({"x_train": np.zeros((3, 2, 2, 2))}, r"x_train must be \[N, T, D\]"),
        ({"x_train": np.zeros((0, 2))}, "x_train is empty"),
        ({"x_train": FRAMES.astype(str)}, "x_train must hold real numbers"),
        ({"x_train": np.array([[1], [1, 2]], dtype=object)}, "x_train holds Python objects"),
        ({"y_train": np.eye(3)}, "y_train must have one value per sample"),
        ({"y_train": [1, np.nan, 2]}, "y_train has a NaN"),
        ({"y_test": [2, 2, 7]}, "the test split has the label '7', which training lacks"),
    ],
)
def test_malformed_arrays_are_named(tmp_path, changes, cause):
    path = save(tmp_path, **changes)
    with pytest.raises(DataError, match=f"^{re.escape(str(path))}: .*{cause}"):
        read_npz(path)


@pytest.mark.parametrize("suffix", ["", "_train"])
def test_with_no_test_split_one_is_made_and_noted(tmp_path, suffix):
    x, y = np.arange(30.0).reshape(15, 2), np.array([3] * 10 + [8] * 5)
    np.savez(tmp_path / "a.npz", **{f"X{suffix}": x, f"y{suffix}": y, "test_x": x})
    data = read_npz(tmp_path / "a.npz")
    assert data.test.labels.tolist() == [0, 0, 1]
    assert (
        sorted(data.train.frames.tolist() + data.test.frames.tolist()) == x.reshape(-1, 1).tolist()
    )
    assert "stratified fifth was held out: 3 of 15" in data.notes[0]
    assert data.notes[1] == "These arrays were not read: test_x."


@pytest.mark.parametrize(
    "arrange", [lambda x: x, lambda x: x / 255, lambda x: x.transpose(0, 3, 1, 2)]
)
def test_images(tmp_path, arrange):
    pixels = np.arange(180, dtype=np.uint8).reshape(2, 5, 6, 3)
    data = read_image_npz(
        save(tmp_path, {"x": arrange(pixels), "y": [1, 0]}, class_names=["b", "a"])
    )
    assert data.test.pixels.permute(0, 2, 3, 1).tolist() == pixels.tolist()
    assert data.class_names == ["b", "a"]


def test_header_that_claims_a_terabyte(tmp_path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(member := io.BytesIO(), header)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x_train.npy", member.getvalue())
    with pytest.raises(DataError, match="x_train is truncated: it claims shape"):
        read_npz(tmp_path / "a.npz")


@pytest.mark.parametrize("code", [0x110000, 0xD800])
def test_labels_that_are_not_unicode(tmp_path, code):
    labels = np.array([97, code], np.uint32).view("U1")
    np.savez(tmp_path / "a.npz", x=np.ones((2, 3)), y=labels)
    with pytest.raises(DataError, match="y is damaged: its text is not Unicode"):
        read_npz(tmp_path / "a.npz")


def test_an_array_with_bytes_to_spare(tmp_path):
    np.save(member := io.BytesIO(), np.ones((2, 3)))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", member.getvalue().replace(b"(2, 3)", b"(2, 2)"))
    with pytest.raises(DataError, match="x is damaged: it has more bytes"):
        read_npz(tmp_path / "a.npz")


def test_any_damage_gives_the_right_data_or_one_line(tmp_path):
    path = save(tmp_path)
    whole, refusals = path.read_bytes(), []
    cuts = [whole[:end] for end in range(0, len(whole), 7)]
    flips = [whole[:i] + bytes([whole[i] ^ 0x55]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in cuts + flips:
        path.write_bytes(damaged)
        try:
            assert read_npz(path).train.frames.tolist() == FRAMES.tolist()
        except DataError as error:
            refusals.append(str(error))
    assert len(refusals) > len(cuts)
    assert not any("\n" in message for message in refusals)
