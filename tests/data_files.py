"""Writes small files in each published format, without the code that reads them."""

import io
import pickle
import struct
import tarfile

import google_crc32c
import numpy as np


def idx_bytes(array, code=0x08):
    header = bytes([0, 0, code, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def class_images(count, classes, shape):
    """Noise around one pattern per class."""
    random, labels = np.random.default_rng(count), np.arange(count) % classes
    patterns = np.random.default_rng(0).integers(0, 2, (classes, *shape)) * 200
    pixels = patterns[labels] + random.integers(0, 50, (count, *shape))
    return pixels.astype(np.uint8), labels.astype(np.uint8)


def write_mnist(folder, side=6):
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 200), ("t10k", 50)):
        pixels, labels = class_images(count, 10, (side, side))
        (folder / f"{split}-images-idx3-ubyte").write_bytes(idx_bytes(pixels))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    return folder


def write_tar(path, files, mode="w:gz"):
    with tarfile.open(path, mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def cifar_batches(classes):
    """The pixels [N, 3072] and labels in each file, by its name."""
    names = ["train", "test"]
    if classes == 10:
        names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    return {name: class_images(classes + n, classes, (3072,)) for n, name in enumerate(names)}


def binary_cifar(classes):
    files = {}
    for name, (pixels, labels) in cifar_batches(classes).items():
        coarse = [labels // 5] if classes == 100 else []
        files[f"cifar/{name}.bin"] = np.column_stack([*coarse, labels, pixels]).tobytes()
    return files


def python2_batch(pixels, labels, key):
    """The opcodes that Python 2 wrote, where strings are bytes and NumPy has `core`."""

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\0K\1\x87R(K\3" + text(b"|")
    dtype += b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    )
    shape = b"".join(b"M" + struct.pack("<H", size) for size in pixels.shape) + b"\x86"
    array += b"(K\1" + shape + dtype + b"\x89" + text(pixels.tobytes()) + b"tb"
    numbers = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\2}(" + text(b"data") + array + text(key.encode()) + numbers + b"u."


def pickled_cifar(classes, protocol=None):
    key, files = "labels" if classes == 10 else "fine_labels", {}
    for name, (pixels, labels) in cifar_batches(classes).items():
        files[f"cifar/{name}"] = (
            python2_batch(pixels, labels, key)
            if protocol is None
            else pickle.dumps({"data": pixels, key: labels.tolist()}, protocol)
        )
    return files


def stroke_files(per_class=3):
    """Digit d starts at column d + 1, and takes d + 2 steps to the right."""
    files = {}
    for split in ("train", "test"):
        labels = [(7 * number) % 10 for number in range(10 * per_class)]
        files[f"sequences/{split}labels.txt"] = "".join(f"{label}\n" for label in labels).encode()
        for number, label in enumerate(labels):
            rows = [f"{label + 1} 5 0 0", *["1 0 0 0"] * (label + 2), "0 0 1 1"]
            one_hot = " ".join(str(int(digit == label)) for digit in range(10))
            stem = f"sequences/{split}img-{number}"
            files[f"{stem}-inputdata.txt"] = "\n".join(rows).encode() + b"\n"
            files[f"{stem}-targetdata.txt"] = "".join(f"{one_hot} {r}\n" for r in rows).encode()
    return files


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _entry(key, value):
    return _field(1, _field(1, key) + _field(2, value))


def clip_record(clip_id, labels, frames):
    context = _entry(b"start_time_seconds", _field(2, _field(1, struct.pack("<f", 30))))
    context += _entry(b"labels", _field(3, _field(1, b"".join(map(_varint, labels)))))
    context += _entry(b"video_id", _field(1, _field(1, clip_id.encode())))
    embedding = b"".join(_field(1, _field(1, _field(1, bytes(frame)))) for frame in frames)
    return tfrecord(_field(1, context) + _field(2, _entry(b"audio_embedding", embedding)))


def tfrecord(content):
    def checked(part):
        crc = google_crc32c.value(part)
        return part + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)

    return checked(struct.pack("<Q", len(content))) + checked(content)


def audioset_files(classes):
    def shard(prefix):
        frames = [[[6 * n % 256] * 128] * (1 + n % 10) for n in range(len(classes))]
        return b"".join(
            clip_record(f"{prefix}{n:02}", [label], frames[n]) for n, label in enumerate(classes)
        )

    names = {"bal_train/aa": "a", "bal_train/AA": "b", "unbal_train/aa": "c", "eval/aa": "d"}
    return {f"audioset_v1_embeddings/{name}.tfrecord": shard(p) for name, p in names.items()}


def write_own_npz(path, labels=("ant", "bee", "cat", "dog")):
    """Four classes of short ragged sequences, far from unit scale."""
    random, arrays = np.random.default_rng(0), {}
    for split, count in (("train", 80), ("test", 40)):
        y, lengths = np.arange(count) % 4, random.integers(2, 6, count)
        x = np.array([[0, 0], [0, 9], [2, 0], [2, 9]])[y.repeat(lengths)]
        x = x + 0.1 * random.normal(size=x.shape)
        arrays |= {f"x_{split}": 1e4 * x + 1e6, f"len_{split}": lengths}
        arrays[f"y_{split}"] = np.array(labels)[y]
    np.savez(path, **arrays)
    return path
