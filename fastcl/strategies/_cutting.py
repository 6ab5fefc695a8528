"""Finds where a batch has its samples, by trying each reading on the model and the loss.

Shapes alone cannot tell: a time-major batch may have as many steps as samples. But under the right
cut, a sample's output does not depend on which others stand beside it, nor the loss on their order.
"""

import enum
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastcl._batches import Batch, Dims, Path, Samples, batches_of, leaves, shapes_in
from fastcl._model import trial_pass
from fastcl._precision import FLOATS

if TYPE_CHECKING:
    from fastcl.strategies.base import Strategy

_MOST_TRIES = 48


class _Fit(enum.IntEnum):
    WRONG = 0
    RANDOM = 1  # The shapes follow the cut, and the model is random even in eval mode.
    SYMMETRIC = 2  # The samples mix, as under batch statistics, but their order does not matter.
    INDEPENDENT = 3


class Cutter:
    """Remembers the cut for each structure of batch, so that it is checked once."""

    def __init__(self, strategy: "Strategy", batch_dim: int | None) -> None:
        self._strategy, self._batch_dim = strategy, batch_dim
        self._known: dict[Hashable, Dims] = {}

    def __call__(self, batch: Batch) -> Samples:
        if self._batch_dim is not None:
            return Samples.of(batch, self._batch_dim)
        structure = tuple((path, len(shape)) for path, shape in shapes_in(batch))
        samples = Samples.along(batch, self._known.get(structure, {})) or Samples.of(batch)
        if samples.size and samples.dims is not self._known.get(structure):
            with trial_pass(self._strategy._module):
                samples = self._checked(samples)
            self._known[structure] = samples.dims
        return samples

    def each(self, loader: Iterable[Batch]) -> Iterator[Samples]:
        return map(self, batches_of(loader))

    def _checked(self, guess: Samples) -> Samples:
        fit = self._fit(guess, has_loss=True)
        if fit is _Fit.INDEPENDENT:
            return guess
        # A fault of the model shows here. A method that needs no labels may be given none.
        output = self._run(guess, has_loss=False)[0]
        has_loss = _attempt(lambda: self._run(guess, has_loss=True)) is not None
        is_plain = len(guess.dims) == len(dict(shapes_in(guess.batch)))
        if fit and is_plain and not any(value.ndim for value in output):
            return guess  # From a lone number, no other cut could be shown to be better.

        fits = []
        for samples in itertools.islice(_readings(guess), _MOST_TRIES):
            if (fit := self._fit(samples, has_loss)) is _Fit.INDEPENDENT:
                return samples
            fits.append((fit, samples))
        best = max(fit for fit, _ in fits)
        equals = [samples for fit, samples in fits if fit == best]
        if best and (len({s.size for s in equals}) == 1 or (is_plain and equals[0] is guess)):
            return equals[0]
        if not best and is_plain and self._is_symmetric(guess, has_loss):
            return guess  # The model takes batches of one size alone.
        shapes = ", ".join(str(list(shape)) for _, shape in shapes_in(guess.batch))
        raise ValueError(
            f"a batch of the shapes {shapes} cannot be cut into samples: no dimension gives parts "
            "that the model and the loss treat alone. Give each tensor one entry per sample, and "
            "flatten or pack it inside forward; or name the dimension with batch_dim="
        )

    def _fit(self, samples: Samples, has_loss: bool) -> _Fit:
        rows = torch.tensor([0, samples.size // 2, samples.size - 1], device="cpu")
        three, two, turned = (
            _attempt(lambda own=own: self._run(samples.take(own), has_loss))  # type: ignore[misc]
            for own in (rows, rows[1:], rows.roll(1))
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
        again = self._run(samples.take(rows), has_loss)
        return _Fit.WRONG if _same_values(three, again) else _Fit.RANDOM

    def _is_symmetric(self, samples: Samples, has_loss: bool) -> bool:
        order = torch.arange(samples.size, device="cpu").roll(1)
        turned = _attempt(lambda: self._run(samples.take(order), has_loss))
        return turned is not None and _same_values(self._run(samples, has_loss), turned)

    def _run(self, samples: Samples, has_loss: bool) -> "_Result":
        strategy = self._strategy
        batch = strategy._place(samples.batch, FLOATS)
        output = strategy._forward(strategy._module, batch)
        loss = strategy._loss_of(output, batch) if has_loss else torch.zeros(())
        return [leaf for _, leaf in leaves(output) if isinstance(leaf, Tensor)], loss


_Result = tuple[list[Tensor], Tensor]  # the output's tensors, and the loss


def samples_first(compute: Callable[[Batch], Tensor], samples: Samples, value: Tensor) -> Tensor:
    """`value`, which is `compute(samples.batch)`, with its samples moved to the front."""
    dims = [dim for dim in range(min(2, value.ndim - 1)) if value.shape[dim] == samples.size]
    # With as many steps as samples, only another count can tell them apart.
    if len(dims) > 1 and samples.size > 1:
        count = 3 if samples.size == 2 else 2
        with torch.no_grad():
            other = compute(samples.take(torch.zeros(count, dtype=torch.int64, device="cpu")).batch)
        dims = [dim for dim in dims if other.shape[dim] == count]
    return value.movedim(dims[0], 0) if dims else value


def _readings(guess: Samples) -> Iterator[Samples]:
    """The guess, then the other cuts: first those that leave the fewest parts constant."""
    yield guess
    shapes = dict(shapes_in(guess.batch))
    counts = dict.fromkeys(size for shape in shapes.values() for size in shape[:2] if size)
    readings = []
    for size in counts:
        # A list with one tensor or mapping per sample, as detectors take, is cut as a whole.
        lists = {path: 0 for path, part in _lists_in(guess.batch, shapes) if len(part) == size}
        for fixed in [{}, lists] if lists else [{}]:
            free = [p for p in shapes if not any(p[: len(own)] == own for own in fixed)]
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


def _attempt(run: Callable[[], _Result]) -> _Result | None:
    try:
        return run()
    except Exception:  # The user's model may raise anything on a wrongly cut batch.
        return None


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


def are_close(first: Tensor, second: Tensor) -> bool:
    if not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    tolerance = torch.finfo(first.dtype).eps ** 0.5
    sizes = first.abs().float()
    typical = float(sizes.where(sizes < 1e4, 0).mean())  # Masked logits must not set the scale.
    return torch.allclose(first, second, tolerance, tolerance * typical, equal_nan=True)
