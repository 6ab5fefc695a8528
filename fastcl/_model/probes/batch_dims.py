"""Finds where a batch has its samples, by trying each reading on the model and the loss.

Shapes alone cannot tell: a time-major batch may have as many steps as samples. But under the right
cut, a sample's output does not depend on which others stand beside it, nor the loss on their order.
"""

import enum
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastcl._model.batches import Batch, Path, Samples, leaves, shapes_in
from fastcl._model.probes.trials import Run, Trials, are_close

_Result = tuple[list[Tensor], Tensor]  # the output's tensors, and the loss
_MOST_TRIES = 48


class _Fit(enum.IntEnum):
    WRONG = 0
    RANDOM = 1  # The shapes follow the cut, and the model is random even in eval mode.
    SYMMETRIC = 2  # The samples mix, as under batch statistics, but their order does not matter.
    INDEPENDENT = 3


def probe_sample_dims(guess: Samples, run: Run) -> Samples:
    """The batch of `guess`, under the cut that the model and the loss bear out."""
    if (fit := _Judge(run, has_loss=True).fit(guess)) is _Fit.INDEPENDENT:
        return guess
    # A fault of the model shows here. A method that needs no labels may be given none.
    output, loss = run(guess.batch)
    judge = _Judge(run, has_loss=Trials().attempt(loss) is not None)
    is_plain = len(guess.dims) == len(shapes_in(guess.batch))
    if fit and is_plain and not any(value.ndim for value in _tensors_in(output)):
        return guess  # From a lone number, no other cut could be shown to be better.

    fits = []
    for samples in itertools.islice(_readings(guess), _MOST_TRIES):
        if (fit := judge.fit(samples)) is _Fit.INDEPENDENT:
            return samples
        fits.append((fit, samples))
    best = max(fit for fit, _ in fits)
    equals = [samples for fit, samples in fits if fit == best]
    if best and (len({s.size for s in equals}) == 1 or (is_plain and equals[0] is guess)):
        return equals[0]
    if not best and is_plain and judge.is_symmetric(guess):
        return guess  # The model takes batches of one size alone.
    shapes = ", ".join(str(list(shape)) for shape in shapes_in(guess.batch).values())
    raise ValueError(
        f"a batch of the shapes {shapes} cannot be cut into samples: no dimension gives parts "
        "that the model and the loss treat alone. Give each tensor one entry per sample, and "
        "flatten or pack it inside forward; or name the dimension with batch_dim="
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
        growing = [(a, b) for a, b in pairs if a.shape != b.shape]
        if pairs and not growing:
            return _Fit.WRONG
        # A model that packs its sequences may refuse another order.
        is_loss_alike = turned is None or are_close(three[1], turned[1])
        if growing and is_loss_alike and all(_ends_with(a, b) for a, b in growing):
            return _Fit.INDEPENDENT
        takes_effect = bool(growing) or samples.size == 1 or not _same_values(three, two)
        if turned is not None and takes_effect and _same_values(three, turned):
            return _Fit.SYMMETRIC
        return _Fit.WRONG if _same_values(three, self._result(samples, rows)) else _Fit.RANDOM

    def is_symmetric(self, samples: Samples) -> bool:
        order = torch.arange(samples.size, device="cpu")
        turned = self.attempt(self._result, samples, order.roll(1))
        return turned is not None and _same_values(self._result(samples, order), turned)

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
    return False


def _same_values(first: _Result, second: _Result) -> bool:
    """In any order. Of a vocabulary's logits, a few are enough."""

    def in_order(value: Tensor) -> Tensor:
        is_wide = value.ndim > 1 and value.shape[-1] > 4096
        return (value[..., :64] if is_wide else value).flatten().sort().values

    pairs = zip([*first[0], first[1]], [*second[0], second[1]], strict=False)
    return all(a.shape == b.shape and are_close(in_order(a), in_order(b)) for a, b in pairs)
