"""The user's own file of sequences or images."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastcl.data import DataError, LabelledData, Sequences, kinds, read_image_npz, read_npz, read_ts
from fastcl.data._files import reading
from fastcl.data._labels import Unnumbered, labelled
from fastcl.data.any_file import read_paths, read_test_split
from fastcl.data.holding_out import folds_of
from fastcl.data.notes import some_of
from fastcl.data.npz import holds_images
from fastcl.data.recordings import Recordings, checked_options
from fastcl.experiments.recipe import IMAGES, SEQUENCES, Recipe, SettingError
from fastcl.experiments.scenarios.images import split_images, suits_convolutions
from fastcl.experiments.scenarios.scenario import Scenario, default_task_count, own_presets
from fastcl.experiments.scenarios.sequences import sequence_stream
from fastcl.experiments.scenarios.stream import Stream


def file_scenario(path: Path, kind: str | None, table: Mapping[str, Any]) -> Scenario:
    if path.is_dir():
        found = [p for p in sorted(path.iterdir()) if p.name.lower().endswith("train.ts")]
        path = found[0] if len(found) == 1 else path
    is_ts, is_table = path.suffix.lower() == ".ts", kinds.is_table(path) or path.is_dir()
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
    validation = None
    if is_table or table:
        data, validation = _read_text(path, table)
    else:
        data = read_ts(path) if is_ts else read_npz(path)
    presets = own_presets(tasks=default_task_count(data))
    return Scenario(path.name, SEQUENCES, presets, lambda _: [data], partial(_stream, validation))


def _stream(
    validation: Callable[[], LabelledData[Sequences]] | None,
    parts: list[LabelledData[Sequences]],
    recipe: Recipe,
    seed: int,
) -> Stream:
    """Windows are validated on whole recordings too."""
    if recipe.validation and validation:
        parts, recipe = [validation()], dataclasses.replace(recipe, validation=False)
    return sequence_stream(parts, recipe, seed)


def _read_text(
    path: Path, table: Mapping[str, Any]
) -> tuple[LabelledData[Sequences], Callable[[], LabelledData[Sequences]] | None]:
    """For windows, also how to split the training data again."""
    options = checked_options(table, {})
    train = read_paths([path], options, is_training=True)
    test = read_test_split(path, options.after(train))
    notes = [*dict.fromkeys([*train.notes, *(test.notes if test else ())])]
    if test is None and options.window:
        with reading(path):
            train, test, remarks = _held_out(train)
        notes += remarks
    if test and (unknown := sorted({*map(str, test.labels)} - {*train.labels})):
        notes.append(
            f"These test classes have no training data, and were left out: {some_of(unknown, 5)}."
        )
        test = test.take(np.flatnonzero(~np.isin(np.array(test.labels), unknown)))

    def validation() -> LabelledData[Sequences]:
        with reading(path):
            learned, scored, _ = _held_out(train)
            return labelled(_unnumbered(learned), _unnumbered(scored))

    with reading(path):
        if test and not test.labels:
            raise DataError("its test split has none of the classes of its training split")
        data = labelled(_unnumbered(train), _unnumbered(test) if test else None)
    data = dataclasses.replace(data, notes=(*data.notes, *notes))
    return data, validation if options.window else None


def _held_out(data: Recordings) -> tuple[Recordings, Recordings, list[str]]:
    """The first fold of `fastcl evaluate`."""
    folds = folds_of(data)
    learned, scored = folds.splits[0]
    note = (
        f"The data has no test split, so {folds.held_out} were held out: "
        f"{len(scored):,} of {len(data.labels):,} windows."
    )
    return data.take(learned), data.take(scored), [note, *map(str, folds.notes)]


def _unnumbered(data: Recordings) -> Unnumbered[Sequences]:
    sequences = data.sequences()
    return partial(Sequences, sequences.frames, sequences.lengths), [*map(str, data.labels)]
