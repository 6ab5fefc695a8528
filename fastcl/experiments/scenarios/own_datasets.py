"""The user's own `Dataset`s: a pair `(train, test)`, or one such pair for each task."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from fastcl._model.batches import leaves
from fastcl.data import DataError, LabelledData, Sequences
from fastcl.data._labels import label_order, label_texts
from fastcl.data.samples import SampleSet
from fastcl.data.tasks import plain_label, size_of
from fastcl.experiments.recipe import DATASETS, SEQUENCES, Recipe
from fastcl.experiments.scenarios.images import suits_convolutions
from fastcl.experiments.scenarios.scenario import Scenario, default_task_count, own_presets
from fastcl.experiments.scenarios.sequences import sequence_stream
from fastcl.experiments.scenarios.stream import Batch, Stream, classes_in, split_into_tasks

Collate = Callable[[list[Any]], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class _DatasetSamples(SampleSet):
    """Loads each sample when it is needed, so the data set's own transforms run every time."""

    dataset: Any
    collate: Collate
    rows: Tensor
    labels: Tensor
    checksums: Tensor
    task: int | None = None  # If set, batches hold it before the labels.

    def take(self, indices: Tensor) -> Self:
        taken = {name: getattr(self, name)[indices] for name in ("rows", "labels", "checksums")}
        return dataclasses.replace(self, **taken)

    def batch(self, indices: Tensor) -> Batch:
        *inputs, _ = self.collate([self.dataset[row] for row in self.rows[indices].tolist()])
        y = self.labels[indices]
        return (*inputs, y) if self.task is None else (*inputs, torch.full_like(y, self.task), y)


@dataclasses.dataclass(frozen=True)
class _Survey:
    """What one pass over a data set shows."""

    dataset: Any
    labels: list[str]
    checksums: list[int]
    shapes: set[tuple[int, ...] | None]  # None for a sample whose input is not one array of floats


def dataset_scenario(
    source: Any, kind: str | None, collate: Collate | None, has_model: bool
) -> Scenario:
    pairs = _pairs_in(source)
    surveys = [_survey(dataset) for pair in pairs for dataset in pair]
    names = _class_names(surveys, has_model)
    shapes = {shape for survey in surveys for shape in survey.shapes}
    is_sequences = kind == SEQUENCES or (
        kind is None and collate is None and _look_like_sequences(surveys, has_model)
    )
    if is_sequences and (collate or not _can_be_sequences(shapes)):
        raise DataError(
            "sequences are samples (x, label) with floats [T, D] or [T], and no collate"
        )
    if not is_sequences and not has_model and (None in shapes or len(shapes) > 1):
        raise DataError("the built-in networks read one array of floats of one shape; pass model=")

    index = {name: position for position, name in enumerate(names)}
    make = _as_sequences if is_sequences else partial(_as_given, collate=collate or _stacked)
    sets = [make(own, torch.tensor([index[name] for name in own.labels])) for own in surveys]
    notes = ("The samples were read once, as sequences [T, D].",) if is_sequences else ()
    parts = [LabelledData(sets[i], sets[i + 1], names, notes) for i in range(0, len(sets), 2)]
    is_one_pair = pairs[0] is source
    return Scenario(
        "your own data sets",
        SEQUENCES if is_sequences else DATASETS,
        own_presets(tasks=default_task_count(parts[0]) if is_one_pair else len(parts)),
        lambda _: parts,
        sequence_stream if is_sequences else partial(_stream, has_model=has_model),
        splits_classes=is_one_pair,
    )


def _stream(parts: list[LabelledData[Any]], recipe: Recipe, seed: int, has_model: bool) -> Stream:
    tasks = split_into_tasks(parts, recipe, seed, classes_in(parts[0]))
    if recipe.task_incremental:
        tasks = [task.mapped(partial(dataclasses.replace, task=i)) for i, task in enumerate(tasks)]
    stream = Stream(DATASETS, tasks, parts[0].class_names)
    is_convolutional = not has_model and suits_convolutions(stream.input_shape)
    return dataclasses.replace(stream, is_convolutional=is_convolutional)


def _pairs_in(source: Any) -> list[Any]:
    def is_pair(value: Any) -> bool:
        return isinstance(value, (tuple, list)) and len(value) == 2 and all(map(_is_dataset, value))

    if isinstance(source, (tuple, list)) and source and all(map(is_pair, source)):
        return list(source)
    if not is_pair(source):
        parts = source if isinstance(source, (tuple, list)) else [source]
        found = ", ".join(type(part).__name__ for part in parts[:4])
        raise DataError(
            "a scenario is a name, a path, a pair (train, test) of Datasets with a length and "
            f"indices, or a list of such pairs; got {found}"
        )
    return [source]


def _is_dataset(value: Any) -> bool:
    if isinstance(value, (tuple, list)):  # A list of samples will do, but one sample will not.
        return not value or (isinstance(value[0], (tuple, list)) and not np.isscalar(value[-1]))
    is_indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return is_indexed and not isinstance(value, (str, Mapping, Tensor, np.ndarray))


def _survey(dataset: Any) -> _Survey:
    labels, checksums = [], []
    shapes: set[tuple[int, ...] | None] = set()
    for row in range(size_of(dataset)):
        sample = dataset[row]
        if not isinstance(sample, (tuple, list)) or len(sample) < 2:
            raise DataError(f"a sample must be (input, ..., label), got {sample!r:.60}")
        *inputs, label = sample
        labels.append(plain_label(label))
        if isinstance(labels[-1], float) and not labels[-1].is_integer():
            raise DataError(f"a label must name a class, got {labels[-1]} in sample {row}")
        arrays = [
            torch.as_tensor(v) for _, v in leaves(inputs) if isinstance(v, (Tensor, np.ndarray))
        ]
        content = b"".join(own.detach().cpu().double().numpy().tobytes() for own in arrays)
        checksums.append(zlib.crc32(content))
        is_one = len(inputs) == 1 and isinstance(inputs[0], (Tensor, np.ndarray))
        shapes.add(tuple(arrays[0].shape) if is_one and arrays[0].is_floating_point() else None)
    return _Survey(dataset, label_texts("the labels", np.array(labels)), checksums, shapes)


def _class_names(surveys: list[_Survey], has_model: bool) -> list[str]:
    """For the user's own model, a label that is a whole number stays the index of its output."""
    trained = {label for survey in surveys[::2] for label in survey.labels}
    if unseen := {label for survey in surveys[1::2] for label in survey.labels} - trained:
        raise DataError(f"the test data has the label {min(unseen)!r}, which training lacks")
    if has_model and all(label.isdecimal() and label == str(int(label)) for label in trained):
        if (highest := max(map(int, trained))) >= 2**24:
            raise DataError(f"a label is the index of the model's output, got {highest}")
        return [str(label) for label in range(highest + 1)]
    return sorted(trained, key=label_order)


def _look_like_sequences(surveys: list[_Survey], has_model: bool) -> bool:
    """Those of one length go to the user's own model as they are."""
    shapes = {shape for survey in surveys for shape in survey.shapes}
    if not _can_be_sequences(shapes):
        return False
    is_matrix = all(shape and len(shape) == 2 for shape in shapes)
    return (
        len(shapes) > 1
        or isinstance(surveys[0].dataset, Sequences)
        or (is_matrix and not has_model)
    )


def _can_be_sequences(shapes: set[tuple[int, ...] | None]) -> bool:
    frames = {shape[1:] if shape and shape[0] and len(shape) < 3 else None for shape in shapes}
    return len(frames) == 1 and None not in frames


def _as_sequences(survey: _Survey, labels: Tensor) -> SampleSet:
    xs = [torch.as_tensor(survey.dataset[row][0]).detach().cpu() for row in range(len(labels))]
    frames = torch.cat([x.reshape(len(x), -1).double() for x in xs])
    if not frames.isfinite().all():
        row = next(row for row, x in enumerate(xs) if not x.isfinite().all())
        raise DataError(f"sample {row} has a NaN or infinite value")
    return Sequences(frames, torch.tensor([len(x) for x in xs]), labels)


def _as_given(survey: _Survey, labels: Tensor, collate: Collate) -> SampleSet:
    rows, checksums = torch.arange(len(labels)), torch.tensor(survey.checksums)
    return _DatasetSamples(survey.dataset, collate, rows, labels, checksums)


def _stacked(samples: list[Any]) -> Any:
    try:
        return default_collate([(*sample[:-1], 0) for sample in samples])
    except (RuntimeError, TypeError) as error:
        raise DataError(f"the samples cannot be stacked ({error}); pass collate=") from None
