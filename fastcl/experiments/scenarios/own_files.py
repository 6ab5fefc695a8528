"""The user's own file of sequences or images."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fastcl.data import LabelledData, Sequences, read_image_npz, read_npz, read_ts
from fastcl.data._files import reading
from fastcl.data._labels import Unnumbered, labelled
from fastcl.data.any_file import read_paths, read_test_split
from fastcl.data.npz import holds_images
from fastcl.data.recordings import TABLES, Recordings, checked_options
from fastcl.experiments.recipe import IMAGES, SEQUENCES, SettingError
from fastcl.experiments.scenarios.images import split_images, suits_convolutions
from fastcl.experiments.scenarios.scenario import Scenario, default_task_count, own_presets
from fastcl.experiments.scenarios.sequences import sequence_stream


def file_scenario(path: Path, kind: str | None, table: Mapping[str, Any]) -> Scenario:
    if path.is_dir():
        found = [p for p in sorted(path.iterdir()) if p.name.lower().endswith("train.ts")]
        path = found[0] if len(found) == 1 else path
    is_ts, is_table = path.suffix.lower() == ".ts", path.suffix.lower() in TABLES or path.is_dir()
    if not is_table and (unused := table.keys() - {"encoding"} if is_ts else table):
        raise SettingError(f"{min(unused)} applies to tables, and {path} is none")
    if kind == IMAGES or (kind is None and not (is_ts or is_table) and holds_images(path)):
        images = read_image_npz(path)
        is_convolutional = suits_convolutions(images.train.pixels.shape[1:])
        presets = own_presets(
            tasks=default_task_count(images), hidden_size=32 if is_convolutional else 64
        )
        build = partial(split_images, is_convolutional=is_convolutional)
        return Scenario(path.name, IMAGES, presets, lambda _: [images], build)
    data = (
        _read_text(path, table) if is_table or table else read_ts(path) if is_ts else read_npz(path)
    )
    presets = own_presets(tasks=default_task_count(data))
    return Scenario(path.name, SEQUENCES, presets, lambda _: [data], sequence_stream)


def _read_text(path: Path, table: Mapping[str, Any]) -> LabelledData[Sequences]:
    options = checked_options(table, {})
    train = read_paths([path], options, is_training=True)
    test = read_test_split(path, options.after(train))
    notes = [*train.notes, *(test.notes if test else ())]
    if options.window and not test:
        notes.append("Windows of one recording are alike, so held-out ones flatter the accuracy.")
    with reading(path):
        data = labelled(_unnumbered(train), _unnumbered(test) if test else None)
    return dataclasses.replace(data, notes=(*data.notes, *notes))


def _unnumbered(data: Recordings) -> Unnumbered[Sequences]:
    sequences = data.sequences()
    return partial(Sequences, sequences.frames, sequences.lengths), [*map(str, data.labels)]
