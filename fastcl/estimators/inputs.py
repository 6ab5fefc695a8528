"""Reads `X`: sequences or vectors, in any container."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils import check_array
from torch import Tensor

from fastcl.data import DataError, Sequences
from fastcl.data._text import without_gaps

Array = NDArray[Any]


class Samples(Protocol):
    """What a classifier makes of `X`: `Sequences`, or samples that an encoder has yet to see."""

    @property
    def lengths(self) -> Tensor: ...

    def __len__(self) -> int: ...

    def take(self, indices: Tensor) -> Self: ...

    def bounded_batches(self, size: int, dtype: torch.dtype) -> Iterator[tuple[Tensor, ...]]: ...


def plain(values: Any) -> Any:
    """A tensor as an array, whatever its device, precision or graph."""
    if not isinstance(values, Tensor):
        return values
    return (values.cpu().double() if values.is_floating_point() else values).numpy(force=True)


def is_panel(X: Any) -> bool:
    """Whether it is a table indexed by instance and step, as sktime has them."""
    return getattr(getattr(X, "index", None), "nlevels", 1) > 1


def is_table_of_numbers(X: Any) -> bool:
    return not (is_panel(X) or _has_nested_cells(X))


def instances_of(panel: Any) -> Any:
    """Its sequences, in the order in which they first appear."""
    levels = [*range(panel.index.nlevels - 1)]
    return panel.groupby(level=levels if levels[1:] else 0, sort=False, dropna=False)


def sequences_of(
    X: Any, channels_first: bool, channels: Sequence[str] | None
) -> tuple[Sequences, list[str] | None]:
    """With the names of the channels, if it has any. They are then read in the known order."""
    X = plain(X)
    if is_panel(X):
        return _of_items([sequence for _, sequence in instances_of(X)], False, channels)
    if _has_nested_cells(X):
        return _of_items(_unnested(X), False, channels)
    is_masked = np.ma.is_masked(X) and X.ndim > 1
    if isinstance(X, (list, tuple)) or _is_column_of_objects(X) or is_masked:
        return _of_items(list(X), channels_first, channels)

    # On a single sequence, scikit-learn's check would take a fifth of a prediction.
    is_sound = type(X) is np.ndarray and X.ndim > 1 and X.dtype.kind == "f" and np.isfinite(X).all()
    x = X if is_sound else check_array(X, allow_nd=True, dtype=np.float64, input_name="X")
    if x.ndim > 3 or not x.size:
        raise ValueError(f"X must be [N, T, D] or [N, T] with T >= 1, got {list(x.shape)}")
    x = x[..., None] if x.ndim == 2 else x.swapaxes(1, 2) if channels_first else x
    return _unlabelled(x.reshape(-1, x.shape[2]), len(x) * [x.shape[1]]), None


def warn_if_transposed(samples: Sequences) -> None:
    """For a user who has not said where the channels are."""
    longest, channels = int(samples.lengths.max()), samples.frames.shape[1]
    if channels > longest == int(samples.lengths.min()):
        warnings.warn(
            f"X was read as sequences of {longest:,} steps and {channels:,} channels. If it is "
            "[N, D, T], pass channels_first=True, and otherwise channels_first=False",
            UserWarning,
            stacklevel=8,
        )


def stacked(X: Any) -> Any:
    """Vectors as one array, if each lies in a cell of a column."""
    X = plain(X)
    if _has_nested_cells(X) and X.shape[1] == 1:
        X = X.iloc[:, 0]
    if _is_column_of_objects(X) or isinstance(X, (list, tuple)):
        rows = [plain(row) for row in X]
        if len(shapes := {np.shape(row) for row in rows}) > 1:
            raise ValueError(f"X must hold vectors of one length, got the shapes {sorted(shapes)}")
        X = np.ma.stack(rows) if any(map(np.ma.is_masked, rows)) else rows
    if np.ma.is_masked(X):
        raise ValueError("X has masked values, and a vector has no neighbours to fill them from")
    return X


def vectors_of(x: Array) -> Sequences:
    return _unlabelled(x, len(x) * [1])


def _of_items(
    items: list[Any], channels_first: bool, channels: Sequence[str] | None
) -> tuple[Sequences, list[str] | None]:
    items = [item.T if channels_first and hasattr(item, "columns") else item for item in items]
    names = None
    if items and all(map(_has_names, items)):
        names = [*(map(str, items[0].columns) if channels is None else channels)]
        items = [_in_order(item, names) for item in items]
        channels_first = False

    parts = [_frames_of(item, index, channels_first) for index, item in enumerate(items)]
    if len(widths := {part.shape[1] for part in parts}) != 1:
        layout = "[D, T]" if channels_first else "[T, D], or [D, T] with channels_first=True"
        raise ValueError(
            f"X must hold sequences with one number of channels, got {sorted(widths)}; "
            f"each must be {layout}"
        )
    return _unlabelled(np.concatenate(parts), [len(part) for part in parts]), names


def _in_order(table: Any, names: list[str]) -> Array:
    columns = [*map(str, table.columns)]
    if sorted(columns) != sorted({*names}):
        raise ValueError(f"each sequence must have the channels {names} once, got {columns}")
    return np.asarray(table, np.float64)[:, [columns.index(name) for name in names]]


def _frames_of(item: Any, index: int, channels_first: bool) -> Array:
    """[T, D]. Masked values are filled from their neighbours, as the gaps in a file are."""
    x = np.asarray(plain(item), np.float64)
    if x.ndim not in (1, 2) or not x.size:
        raise ValueError(f"sequence {index} must be [T, D] or [T] with T >= 1, got {list(x.shape)}")
    is_masked = np.ma.getmask(item)
    if not (np.isfinite(x) | is_masked).all():
        raise ValueError(f"sequence {index} contains NaN or infinity")
    x = np.where(is_masked, np.nan, x) if is_masked.any() else x
    x = x[:, None] if x.ndim == 1 else x.T if channels_first and not hasattr(item, "columns") else x
    try:
        return without_gaps(x)[0] if is_masked.any() else x
    except DataError as error:
        raise ValueError(f"sequence {index} {error}, since all of it is masked") from None


def _is_column_of_objects(X: Any) -> bool:
    return getattr(X, "ndim", 0) == 1 and X.dtype == object


def _has_nested_cells(X: Any) -> bool:
    return hasattr(X, "columns") and hasattr(X, "iat") and X.size > 0 and np.ndim(X.iat[0, 0]) > 0


def _unnested(table: Any) -> list[Any]:
    """Each row has a series in each cell, as the loaders of sktime give them."""
    sequences = []
    for index, row in enumerate(table.to_numpy()):
        if len({np.shape(cell) for cell in row}) > 1:
            raise ValueError(f"the cells of row {index} must hold series of one length")
        frames = np.column_stack([*row])
        is_named = frames.shape[1] == len(row)  # A single cell may hold all channels.
        sequences.append(type(table)(frames, columns=table.columns) if is_named else frames)
    return sequences


def _has_names(item: Any) -> bool:
    """The numbers 0, 1, 2, ... are what pandas gives to columns with no names."""
    return hasattr(item, "columns") and [*item.columns] != [*range(len(item.columns))]


def _unlabelled(frames: Array, lengths: list[int]) -> Sequences:
    counts = np.array(lengths, np.int64)
    parts = np.array(frames, np.float64, order="C"), counts, np.zeros_like(counts)
    return Sequences(*map(torch.from_numpy, parts))
