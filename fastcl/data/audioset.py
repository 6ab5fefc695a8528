"""Reads the frame embeddings of AudioSet (Gemmeke et al., 2017)."""

from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

import numpy as np
import torch

from fastcl._checks import checked_labels
from fastcl.data._files import AnyPath, members, reading
from fastcl.data._tfrecord import sequence_examples
from fastcl.data.samples import DataError, LabelledData
from fastcl.data.sequences import Sequences

_FEATURES = 128
_SPLITS = {"bal_train": "train", "unbal_train": "train", "eval": "test"}


def read_audioset(path: AnyPath, classes: Iterable[int]) -> LabelledData[Sequences]:
    """Reads AudioSet's clips that have exactly one label. Their features are in 0..255.

    Args:
        path: `features.tar.gz`, or its unpacked folder. Prefer the archive: the names of its shards
            differ only by case, and on macOS and Windows they overwrite each other.
        classes: The labels to keep, as indices in AudioSet's `class_labels_indices.csv`. Their
            order numbers the classes.
    """
    positions = {label: index for index, label in enumerate(checked_labels("classes", classes))}
    clips: dict[str, list[tuple[bytes, bytes, int]]] = {"train": [], "test": []}
    with reading(path):
        for name, content in members(path, lambda name: name.suffix == ".tfrecord"):
            with reading(name):
                if (folder := PurePosixPath(name).parent.name) not in _SPLITS:
                    raise DataError(f"must be in a folder named {' or '.join(_SPLITS)}")
                clips[_SPLITS[folder]] += _read_clips(content, positions)
        for split, own in clips.items():
            if not own:
                raise DataError(f"holds no {split} clip of these classes")
    return LabelledData(_joined(clips["train"]), _joined(clips["test"]), list(map(str, positions)))


def _read_clips(content: bytes, positions: dict[int, int]) -> Iterator[tuple[bytes, bytes, int]]:
    """Each wanted clip's id, frames and class."""
    for number, (context, lists) in enumerate(sequence_examples(content)):
        if not {b"labels", b"video_id"} <= context.keys() or b"audio_embedding" not in lists:
            raise DataError(f"record {number} lacks video_id, labels or audio_embedding")
        labels = context[b"labels"].integers.values
        if len(labels) == 1 and labels[0] in positions:
            frames = [b"".join(frame.strings.values) for frame in lists[b"audio_embedding"]]
            if {len(frame) for frame in frames} != {_FEATURES}:
                raise DataError(f"record {number} must have frames of {_FEATURES} bytes")
            clip_id = b"".join(context[b"video_id"].strings.values)
            yield clip_id, b"".join(frames), positions[labels[0]]


def _joined(clips: list[tuple[bytes, bytes, int]]) -> Sequences:
    _, contents, labels = zip(*sorted(clips), strict=True)  # An archive's order is chance.
    frames = np.frombuffer(b"".join(contents), np.uint8).reshape(-1, _FEATURES)
    lengths = torch.tensor([len(content) // _FEATURES for content in contents], device="cpu")
    return Sequences(torch.from_numpy(frames.copy()), lengths, torch.tensor(labels, device="cpu"))
