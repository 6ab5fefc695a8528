import gzip
import os
import pickle
import struct
import tarfile

import data_files as files
import numpy as np
import pytest

from fastcl.data import DataError, read_audioset, read_cifar, read_idx, read_mnist, read_strokes


def unpack(folder, members):
    for name, content in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def refusal(read, path, *arguments):
    with pytest.raises(DataError) as caught:
        read(path, *arguments)
    (line,) = str(caught.value).splitlines()
    assert line.startswith(str(path))
    return line


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("code", "kind"), [(8, "u1"), (9, "i1"), (11, "i2"), (12, "i4"), (14, "f8")]
)
def test_idx(tmp_path, pack, code, kind):
    array = np.arange(24).reshape(2, 3, 4).astype(kind)
    (tmp_path / "any name").write_bytes(pack(files.idx_bytes(array, code)))
    np.testing.assert_array_equal(read_idx(tmp_path / "any name"), array, strict=True)


WHOLE = files.idx_bytes(np.arange(200, dtype="u1"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an IDX file"),
        (b"<html>", "not an IDX file"),
        (WHOLE[:6], "truncated within its header"),
        (WHOLE[:-1], "is truncated"),
        (WHOLE + b"0", "is too long"),
        (gzip.compress(WHOLE)[:-9], "is truncated"),
        (gzip.compress(WHOLE)[:-8] + bytes(8), "CRC check failed"),
        (b"\0\0\x08\x02" + struct.pack(">2I", 10**6, 10**6), "claims 1,000,000,000,000 bytes"),
        (b"\0\0\x08\x04" + struct.pack(">4I", 0, *[2**32 - 1] * 3), "its header claims"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_idx(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    assert cause in refusal(read_idx, tmp_path / "file")


def test_mnist_under_either_spelling(tmp_path):
    folder = files.write_mnist(tmp_path)
    (folder / "train-images-idx3-ubyte").rename(folder / "train-images.idx3-ubyte")
    data, (pixels, labels) = read_mnist(folder), files.class_images(200, 10, (6, 6))
    assert data.train.pixels[:, 0].tolist() == pixels.tolist()
    assert data.train.labels.tolist() == labels.tolist()
    assert data.train[3][0].max() == pytest.approx(pixels[3].max() / 255)

    (folder / "t10k-labels-idx1-ubyte").write_bytes(files.idx_bytes(labels))
    assert "50 images but y_test has 200 labels" in refusal(read_mnist, folder)
    (folder / "t10k-labels-idx1-ubyte").unlink()
    assert "lacks t10k-labels-idx1-ubyte" in refusal(read_mnist, folder)


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("version", ["binary", None, 2, 4, 5])
def test_cifar_versions_agree(tmp_path, classes, version):
    members = (
        files.binary_cifar(classes)
        if version == "binary"
        else files.pickled_cifar(classes, version)
    )
    *train, (test_pixels, _) = files.cifar_batches(classes).values()
    for path in (
        files.write_tar(tmp_path / "a.tar", members, "w"),
        unpack(tmp_path / "b", members),
    ):
        data = read_cifar(path)
        assert data.train.labels.tolist() == np.concatenate([y for _, y in train]).tolist()
        # Red, green and blue planes, each row by row.
        assert data.test.pixels[7, 1, 2, 3] == test_pixels[7, 1024 + 2 * 32 + 3]
        assert np.array_equal(data.test.pixels.flatten(1), test_pixels)


@pytest.mark.filterwarnings("ignore")
def test_python2_sample_is_a_true_pickle():
    pixels, labels = files.class_images(3, 10, (3072,))
    loaded = pickle.loads(files.python2_batch(pixels, labels, "labels"), encoding="bytes")
    assert np.array_equal(loaded[b"data"], pixels)


def test_cifar_class_names(tmp_path):
    names = [f"name{number}" for number in range(10)]
    binary = files.binary_cifar(10) | {
        "cifar/batches.meta.txt": "\n".join(names).encode() + b"\n\n"
    }
    meta = pickle.dumps({b"label_names": [name.encode() for name in names]})
    for members in (binary, files.pickled_cifar(10) | {"cifar/batches.meta": meta}):
        assert read_cifar(files.write_tar(tmp_path / "a", members)).class_names == names


def test_pickled_code_is_never_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    members = files.pickled_cifar(10) | {"cifar/test_batch": pickle.dumps(MakesAFolder())}
    assert "mkdir" in refusal(read_cifar, files.write_tar(tmp_path / "a", members))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cifar/data_batch_2.bin": None}, "lacks data_batch_2"),
        ({"cifar/test_batch.bin": bytes(3074)}, "test_batch.bin: is truncated"),
        ({"cifar/test_batch.bin": b"\x0a" + bytes(3072)}, "labels outside 0..9"),
        ({"other/test_batch": b""}, "holds both"),
        ({"../test_batch.bin": b""}, "leads out of the archive"),
        *(
            ({"cifar/test_batch.bin": None, "cifar/test_batch": content}, cause)
            for content, cause in [
                (files.pickled_cifar(10)["cifar/test_batch"][:-40], "truncated or damaged pickle"),
                (pickle.dumps([1]), "must hold a dict"),
                (pickle.dumps({"data": np.array([None])}), "not of integers"),
                (
                    pickle.dumps({"data": np.zeros((2, 3072), "u1"), "labels": [1]}),
                    "one integer for",
                ),
                (b"\x80\4\x8e" + struct.pack("<Q", 2**40), "truncated or damaged pickle"),
                (b"\x80\2Nr\xff\xff\xff\x7f.", "damaged pickle"),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_cifar(tmp_path, changes, cause):
    members = {k: v for k, v in (files.binary_cifar(10) | changes).items() if v is not None}
    assert cause in refusal(read_cifar, files.write_tar(tmp_path / "a", members))


def test_member_that_claims_a_terabyte(tmp_path):
    member = tarfile.TarInfo("train.bin")
    member.size = 10**12
    (tmp_path / "a").write_bytes(member.tobuf(tarfile.GNU_FORMAT) + bytes(10240))
    assert "claims 1,000,000,000,000 bytes" in refusal(read_cifar, tmp_path / "a")


def test_strokes_in_mnist_order(tmp_path):
    members = dict(reversed(files.stroke_files().items()))
    windows = {
        name: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") for name, text in members.items()
    }
    windows["sequences/._trainimg-0-inputdata.txt"] = b"\0\5"
    for path in (files.write_tar(tmp_path / "a", members), unpack(tmp_path / "b", windows)):
        data = read_strokes(path)
        assert data.notes == ()
        assert data.test.labels.tolist() == 3 * [0, 7, 4, 1, 8, 5, 2, 9, 6, 3]
        assert data.train[10][0].tolist() == [
            [1, 5, 0, 0],
            [1, 0, 0, 0],
            [1, 0, 0, 0],
            [0, 0, 1, 1],
        ]


def test_stroke_label_lists_outrank_target_files(tmp_path):
    members = files.stroke_files()
    members["sequences/testimg-1-targetdata.txt"] = members["sequences/testimg-0-targetdata.txt"]
    assert read_strokes(files.write_tar(tmp_path / "a", members)).test.labels[1] == 7

    del members["sequences/testlabels.txt"], members["sequences/testimg-2-targetdata.txt"]
    data = read_strokes(files.write_tar(tmp_path / "a", members))
    assert data.test.labels[:3].tolist() == [0, 0, 1]
    assert "1 test digits have no label" in data.notes[0]
    assert "wrong labels" in data.notes[1]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("trainimg-3-inputdata.txt", b"1 2 0 0\n1 0 0 0\n", "is truncated"),
        ("trainimg-3-inputdata.txt", b"1 2 0 0\n1 0", "rows of 4 finite numbers"),
        ("trainimg-3-inputdata.txt", b"nan 0 1 1\n", "rows of 4 finite numbers"),
        ("trainimg-3-inputdata.txt", b"", "rows of 4 finite numbers"),
        ("trainlabels.txt", b"1\n2\n", "has no label for digit 2"),
        ("trainlabels.txt", b"11\n", "one digit per line"),
    ],
)
def test_bad_strokes(tmp_path, name, content, cause):
    path = files.write_tar(tmp_path / "a", files.stroke_files() | {f"sequences/{name}": content})
    line = refusal(read_strokes, path)
    assert name in line
    assert cause in line


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_cut_archive_never_passes_for_a_smaller_one(tmp_path, mode):
    whole = files.write_tar(tmp_path / "a", files.audioset_files([4, 525]), mode).read_bytes()
    end = len(whole) if mode == "w:gz" else len(whole.rstrip(b"\0")) + 512
    for cut in {*range(0, end, 512), *range(1, end, end // 20), end - 1}:
        (tmp_path / "a").write_bytes(whole[:cut])
        assert "truncated" in refusal(read_audioset, tmp_path / "a", [4, 525])


def test_audioset_keeps_single_label_clips_of_the_classes(tmp_path):
    members, frame = files.audioset_files([525, 4, 9]), [1] * 128
    members["audioset_v1_embeddings/eval/bb.tfrecord"] = files.clip_record("e", [4, 525], [frame])
    data = read_audioset(files.write_tar(tmp_path / "a", members), [4, 525])
    assert data.class_names == ["4", "525"]
    assert (data.train.labels.tolist(), data.train.lengths.tolist()) == (3 * [1, 0], 3 * [1, 2])
    assert data.test.frames.tolist() == [[0] * 128, [6] * 128, [6] * 128]


CLIP = files.clip_record("a", [4], [[1] * 128])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("eval/x", CLIP[:-1], "is truncated"),
        ("eval/x", CLIP[:99] + b"?" + CLIP[100:], "bad checksum"),
        ("eval/x", files.tfrecord(b"\xff"), "record 0 is not a SequenceExample"),
        ("eval/x", CLIP + files.tfrecord(b""), "record 1 lacks"),
        ("eval/x", files.clip_record("a", [4], [[1] * 127]), "frames of 128 bytes"),
        ("eval/x", files.clip_record("a", [4], []), "frames of 128 bytes"),
        ("other/x", CLIP, "must be in a folder named"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_audioset(tmp_path, name, content, cause):
    path = files.write_tar(tmp_path / "a", {f"{name}.tfrecord": content})
    line = refusal(read_audioset, path, [4])
    assert f"{name}.tfrecord" in line
    assert cause in line
