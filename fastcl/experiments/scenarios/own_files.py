"""The user's own file of sequences or images."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

from fastcl.data import DataError, LabelledData, Sequences, read_image_npz, read_npz, read_ts
from fastcl.data._files import reading
from fastcl.data._labels import labelled
from fastcl.data.any_file import read_recordings, read_test_split
from fastcl.data.npz import holds_images
from fastcl.data.recordings import TABLES, TableOptions
from fastcl.experiments.recipe import IMAGES, SEQUENCES
from fastcl.experiments.scenarios.images import split_images, suits_convolutions
from fastcl.experiments.scenarios.scenario import Scenario, default_task_count, own_presets
from fastcl.experiments.scenarios.sequences import sequence_stream


def file_scenario(path: Path, kind: str | None) -> Scenario:
    if path.is_dir():
        found = [p for p in sorted(path.iterdir()) if p.name.lower().endswith("train.ts")]
        if len(found) != 1:
            raise DataError(f"{path}: is a directory; name an .npz or a .ts file")
        path = found[0]
    is_ts, is_table = path.suffix.lower() == ".ts", path.suffix.lower() in TABLES
    if kind == IMAGES or (kind is None and not (is_ts or is_table) and holds_images(path)):
        images = read_image_npz(path)
        is_convolutional = suits_convolutions(images.train.pixels.shape[1:])
        presets = own_presets(
            tasks=default_task_count(images), hidden_size=32 if is_convolutional else 64
        )
        build = partial(split_images, is_convolutional=is_convolutional)
        return Scenario(path.name, IMAGES, presets, lambda _: [images], build)
    data = read_ts(path) if is_ts else _read_table(path) if is_table else read_npz(path)
    presets = own_presets(tasks=default_task_count(data))
    return Scenario(path.name, SEQUENCES, presets, lambda _: [data], sequence_stream)


def _read_table(path: Path) -> LabelledData[Sequences]:
    train = read_recordings(path, TableOptions(), is_training=True)
    test = read_test_split(path, TableOptions(channels=train.channels))
    splits: list[Any] = [
        own and (partial(Sequences, own.sequences.frames, own.sequences.lengths), own.labels)
        for own in (train, test)
    ]
    with reading(path):
        data = labelled(*splits)
    return dataclasses.replace(
        data, notes=(*data.notes, *train.notes, *(test.notes if test else ()))
    )
