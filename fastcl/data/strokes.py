"""Reads Sequential Stroke MNIST (de Jong, 2016): each digit as pen moves `dx dy eos eod`."""

import re

import numpy as np
import torch

from fastcl.data._files import AnyPath, members, reading
from fastcl.data._labels import Array
from fastcl.data.samples import DataError, LabelledData
from fastcl.data.sequences import Sequences

_FILES = re.compile(r"(train|test)(?:img-(\d{1,9})-(input|target)data|labels)\.txt")


def read_strokes(path: AnyPath) -> LabelledData[Sequences]:
    """Reads MNIST's digits as pen strokes, in MNIST's order.

    Labels come from `trainlabels.txt` and `testlabels.txt`, or else from each `targetdata` file.

    Args:
        path: `sequences.tar.gz`, or its unpacked folder.
    """
    digits: dict[str, dict[int, Array]] = {"train": {}, "test": {}}
    targets: dict[str, dict[int, bytes]] = {"train": {}, "test": {}}
    listed: dict[str, dict[int, int]] = {}
    with reading(path):
        for name, content in members(path, lambda name: _FILES.fullmatch(name.name)):
            split, number, kind = _FILES.findall(name.rpartition("/")[2])[0]
            if kind == "input":
                if int(number) in digits[split]:
                    raise DataError(f"holds {split} digit {number} twice")
                digits[split][int(number)] = _read_digit(name, content)
            elif kind == "target":
                targets[split][int(number)] = content.lstrip().partition(b"\n")[0]
            else:
                listed[split] = _read_label_list(name, content)

        splits, notes = [], []
        for split, own in digits.items():
            if not own:
                raise DataError(f"holds no {split}img-N-inputdata.txt")
            labels = listed.get(split) or {
                number: _target_label(f"{split}img-{number}-targetdata.txt", row)
                for number, row in targets[split].items()
            }
            unlabelled = own.keys() - labels.keys()
            if unlabelled and (split in listed or len(unlabelled) == len(own)):
                raise DataError(f"{split}labels.txt has no label for digit {min(unlabelled)}")
            if unlabelled:
                notes.append(f"{len(unlabelled)} {split} digits have no label, and were left out.")
            splits.append(_joined(own, labels))
    if "test" not in listed:
        notes.append("There is no testlabels.txt. Older archives have wrong labels in targetdata.")
    return LabelledData(splits[0], splits[1], list("0123456789"), tuple(notes))


def _joined(digits: dict[int, Array], labels: dict[int, int]) -> Sequences:
    numbers = sorted(digits.keys() & labels.keys())
    frames = torch.from_numpy(np.concatenate([digits[number] for number in numbers]))
    lengths = torch.tensor([len(digits[number]) for number in numbers], device="cpu")
    return Sequences(
        frames, lengths, torch.tensor([labels[number] for number in numbers], device="cpu")
    )


def _read_table(name: str, content: bytes, columns: int) -> Array:
    rows = [line.split() for line in content.decode("utf-8-sig", "replace").splitlines()]
    rows = [row for row in rows if row]
    try:
        table = np.array(rows, np.float64).reshape(len(rows), columns)
    except ValueError:
        table = np.empty((0, columns))
    if not len(table) or not (np.abs(table) < 1e6).all():
        raise DataError(f"{name} must have rows of {columns} finite numbers")
    return table.astype(np.float32)


def _read_digit(name: str, content: bytes) -> Array:
    rows = _read_table(name, content, 4)
    if rows[-1, 3] != 1:
        raise DataError(f"{name} is truncated: its last row does not end the digit")
    return rows


def _read_label_list(name: str, content: bytes) -> dict[int, int]:
    labels = _read_table(name, content, 1)[:, 0]
    if not np.isin(labels, range(10)).all():
        raise DataError(f"{name} must hold one digit per line")
    return dict(enumerate(labels.astype(int).tolist()))


def _target_label(name: str, first_row: bytes) -> int:
    one_hot = _read_table(name, first_row, 14)[0, :10]
    if sorted(one_hot) != [0] * 9 + [1]:
        raise DataError(f"{name} must start with a one-hot label")
    return int(one_hot.argmax())
