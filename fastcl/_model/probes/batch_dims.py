"""Finds where a batch has its samples, by trying each reading on the model and the loss.

Shapes alone cannot tell: a time-major batch may have as many steps as samples. But under the right
cut, a sample's output does not depend on which others stand beside it, nor the loss on their order.
"""

import enum
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastcl._model.batches import Batch, Path, Samples, leaves, shapes_in
from fastcl._model.probes.trials import Run, Trials, are_close

_Result = tuple[list[Tensor], Tensor]  # the output's tensors, and the loss
_MOST_TRIES = 48


class NoCutError(ValueError):
    """A batch cannot be cut into samples."""


class _Fit(enum.Enum):
    WRONG = enum.auto()
    RUNS = (
        enum.auto()
    )  # The shapes follow the cut, but the outputs mix, are random or are one number.
    IN_ORDER = enum.auto()  # The samples are independent, but the model refuses another order.
    FREE = enum.auto()


def probe_sample_dims(guess: Samples, run: Run, for_any_batch: bool) -> Samples:
    """The batch of `guess`, under the cut that the model and the loss bear out.

    Samples that only go through the model alone need less than those that form any new batch.

    Raises:
        NoCutError: If no cut is borne out.
    """
    enough = {_Fit.FREE} if for_any_batch else {_Fit.FREE, _Fit.IN_ORDER}
    if _Judge(run, has_loss=True).fit(guess) in enough:
        return guess
    # A fault of the model shows here. A method that needs no labels may be given none.
    output, loss = run(guess.batch)
    judge = _Judge(run, has_loss=Trials().attempt(loss) is not None)
    can_show_more = any(value.ndim for value in _tensors_in(output))
    for samples in itertools.islice(_readings(guess), _MOST_TRIES if can_show_more else 0):
        if judge.fit(samples) in enough:
            return samples
    do_all_parts_agree = len(guess.dims) == len(shapes_in(guess.batch))
    if do_all_parts_agree and not for_any_batch and judge.fit(guess) is _Fit.RUNS:
        return guess
    shapes = ", ".join(str(list(shape)) for shape in shapes_in(guess.batch).values())
    raise NoCutError(
        f"in a batch of the shapes {shapes}, no dimension gives parts that the model and the loss "
        "treat alone, whatever their neighbours"
    ) from judge.cause


class _Judge(Trials):
    def __init__(self, run: Run, has_loss: bool) -> None:
        super().__init__()
        self._run, self._has_loss = run, has_loss

    def fit(self, samples: Samples) -> _Fit:
        rows = torch.tensor([0, samples.size // 2, samples.size - 1], device="cpu")
        three, two, turned = (
            self.attempt(self._result, samples, taken) for taken in (rows, rows[1:], rows.roll(1))
        )
        if three is None or two is None:
            return _Fit.WRONG
        pairs = [pair for pair in zip(three[0], two[0], strict=False) if pair[0].ndim]
        if not pairs:
            return _Fit.RUNS
        growing = [(a, b) for a, b in pairs if a.shape != b.shape]
        if not growing:
            return _Fit.WRONG
        if all(_ends_with(a, b) for a, b in growing):
            if turned is None:
                return _Fit.IN_ORDER
            if are_close(three[1], turned[1]):
                return _Fit.FREE
        # A contrastive model has an output for each pair of samples.
        are_pairs = any(sum(map(operator.ne, a.shape, b.shape)) > 1 for a, b in growing)
        return _Fit.WRONG if are_pairs else _Fit.RUNS

    def _result(self, samples: Samples, rows: Tensor) -> _Result:
        output, loss = self._run(samples.take(rows).batch)
        return _tensors_in(output), loss() if self._has_loss else torch.zeros(())


def _tensors_in(output: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(output) if isinstance(leaf, Tensor)]


def _readings(guess: Samples) -> Iterator[Samples]:
    """The guess, then the other cuts: first those that leave the fewest parts constant."""
    yield guess
    shapes = shapes_in(guess.batch)
    counts = dict.fromkeys(size for shape in shapes.values() for size in shape[:2] if size)
    readings = []
    for size in counts:
        # A list with one tensor or mapping per sample, as detectors take, is cut as a whole.
        lists = {path: 0 for path, part in _lists_in(guess.batch, shapes) if len(part) == size}
        for fixed in [{}, lists] if lists else [{}]:
            free = [p for p in shapes if not any(p[: len(top)] == top for top in fixed)]
            options = [[*(d for d, n in enumerate(shapes[p]) if n == size), None] for p in free]
            for choice in itertools.islice(itertools.product(*options), _MOST_TRIES):
                dims = fixed | {p: d for p, d in zip(free, choice, strict=True) if d is not None}
                if dims and dims != guess.dims:
                    readings.append((choice.count(None), Samples(guess.batch, dims, size)))
    yield from (samples for _, samples in sorted(readings, key=lambda pair: pair[0]))


def _lists_in(batch: Batch, paths: Iterable[Path]) -> Iterator[tuple[Path, Any]]:
    """The batch's own fields that are lists."""
    fields = {path[:1] for path in paths if len(path) > 1}
    return (
        (p, v) for p, v in leaves(batch, fields) if p in fields and isinstance(v, (tuple, list))
    )


def _ends_with(three: Tensor, two: Tensor) -> bool:
    """Whether, along some dimension, the last two thirds of one are the other."""
    if three.ndim != two.ndim:
        return False
    for dim in range(three.ndim):
        if 2 * three.shape[dim] == 3 * two.shape[dim] > 0:
            tail = three.narrow(dim, two.shape[dim] // 2, two.shape[dim])
            shared = tuple(map(slice, map(min, tail.shape, two.shape)))  # Padding may have shrunk.
            if are_close(tail[shared], two[shared]):
                return True
            by_step = three.unflatten(dim, (-1, 3)).narrow(dim + 1, 1, 2).flatten(dim, dim + 1)
            if by_step.shape == two.shape and are_close(by_step, two):  # time-major, and flattened
                return True
    return False
