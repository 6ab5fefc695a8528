"""All that is kept of labelled samples. Sums can be added, subtracted and multiplied by a weight.

The scatter of one class is as large as that of all, so large classes give theirs to a common pool.
A class that is kept apart can be removed without a trace.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from torch import Tensor

from fastcl.analytic import gram
from fastcl.analytic.moments import NEVER_LEARNED, Moments
from fastcl.analytic.state import State

# These are numbers of samples. They keep a default classifier's file under 70 MB.
ALL_APART = 1000  # With no more than this, no class is pooled.
SMALLEST_APART = 300  # With more, the smallest classes stay apart, up to so many in all.

_POOLED_AT_ONCE = 2048  # Pooling costs much the same for any fewer rows.
_NARROW = 512  # Up to this width, a pool's triangle is too cheap to be worth avoiding.
_ERROR_OF_FACTORS = 2e-6  # after storing in float32, as a share of their trace


@dataclasses.dataclass(frozen=True, eq=False)
class Sums:
    """For C classes and F columns, in float64 on the CPU. Copies share what they can."""

    classes: tuple[Moments, ...]
    pool: Tensor  # in either form of `gram`
    forgotten: Tensor  # [2]: the `freedom` of the classes that have left only their scatter there
    rounding: Tensor  # [F]: how wrong the scatter's diagonal may be, after what was subtracted
    # Columns of any size are stored in float64. Columns of one size, near 1, need only float32.
    any_size: bool

    @classmethod
    def empty(cls, width: int, any_size: bool = False) -> Self:
        pool = gram.empty(width)
        return cls((), pool, pool.new_zeros(2), pool.new_zeros(width), any_size)

    def of_samples(self, x: Tensor, counts: Sequence[int], weights: Tensor) -> Self:
        """Sums like these, of `x` [N, F] alone, which has so many of each class in turn."""
        classes, start = len(counts) * [Moments.empty(self.width)], 0
        for index, count in enumerate(counts):
            if count:
                classes[index] = Moments.of(
                    x[start : start + count], weights[start : start + count]
                )
                start += count
        return self.empty(self.width, self.any_size)._with(classes)

    def of_columns(self, columns: Tensor) -> Self:
        """The sums that these columns alone would have."""
        classes = tuple(
            moments._replace(
                mean=moments.mean[columns],
                squares=moments.squares[columns],
                factors=tuple(rows[:, columns] for rows in moments.factors),
            )
            for moments in self.classes
        )
        pool = gram.of_columns(self.pool, columns)
        return dataclasses.replace(
            self, classes=classes, pool=pool, rounding=self.rounding[columns]
        )

    @property
    def width(self) -> int:
        return self.rounding.shape[0]

    @property
    def samples(self) -> int:
        return sum(moments.samples for moments in self.classes)

    def weights(self) -> Tensor:
        """[C]."""
        return self.rounding.new_tensor([moments.weight for moments in self.classes])

    def sizes(self) -> Tensor:
        """[C]."""
        return self.rounding.new_tensor([moments.size for moments in self.classes])

    def means(self) -> Tensor:
        """[C, F]."""
        return self._stacked([moments.mean for moments in self.classes])

    def squares(self) -> Tensor:
        """[C, F]."""
        return self._stacked([moments.squares for moments in self.classes])

    def freedom(self) -> Tensor:
        """[2]: the scatter's degrees of freedom, as a number of samples and as their weight."""
        return self._freedom_of(self.classes) + self.forgotten

    def overall(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance of all samples, [F]."""
        weights, means = self.weights(), self.means()
        total = weights.sum()
        mean = (weights / total) @ means
        between = (weights / total) @ means.sub_(mean).square_()
        return mean, between + self.squares().sum(0) / total

    def least_penalty(self, variance: Tensor) -> Tensor:
        """[F]: the least that must be added to the scatter's diagonal, to outweigh its rounding."""
        diagonal = variance * float(self.freedom()[1])
        stored = self._precision * (diagonal if self.any_size else diagonal.mean())
        return 2 * self.rounding.maximum(stored)

    def scatter(self) -> Tensor:
        """Within all classes together, in a form of `gram`."""
        return gram.added(self.pool, self._rows_of(self.classes))

    def gained_from(self, other: "Sums") -> Tensor:
        """What `self + other` has in its scatter and `self` has not. `other` must have no pool."""
        pairs = zip(self.classes, other.classes, strict=True)
        shifts = [ours.shift_to(theirs) for ours, theirs in pairs if theirs.weight]
        return torch.cat([self._rows_of(other.classes), *shifts])

    def __add__(self, other: "Sums") -> Self:
        """Both must have the same classes, as `relabelled` gives them."""
        pairs = zip(self.classes, other.classes, strict=True)
        total = dataclasses.replace(
            self,
            classes=tuple(ours.joined(theirs) for ours, theirs in pairs),
            pool=gram.added(self.pool, other.pool) if other.pool.numel() else self.pool,
            forgotten=self.forgotten + other.forgotten,
            rounding=self.rounding + other.rounding,
        )
        if total.samples <= _POOLED_AT_ONCE:
            return total
        waiting = sum(rows.shape[0] for moments in total.classes for rows in moments.factors)
        return total.pooled() if waiting > _POOLED_AT_ONCE else total

    def __sub__(self, other: "Sums") -> Self:
        """Raises if what is left cannot be the sums of any samples."""
        rounding = self.rounding.maximum(1e-15 * self.squares().sum(0))
        classes, pooled, lost_to_pool = [], [], []
        for ours, theirs in zip(self.classes, other.classes, strict=True):
            if not theirs.weight:
                classes.append(ours)
                continue
            rest = ours.without(theirs)
            self._check_nothing_is_left(ours, theirs, rest)
            lost = torch.cat([theirs.rows, rest.shift_to(theirs)])
            if ours.is_pooled or theirs.is_pooled:
                classes.append(rest._replace(is_pooled=bool(rest.weight)))
                pooled.append(ours)
                lost_to_pool.append(lost)
            else:
                error = self._error(ours.squares + gram.diagonal(lost), [ours], _ERROR_OF_FACTORS)
                rows = _checked(gram.subtracted(ours.rows, lost, self.width * error + rounding))
                if rest.weight:
                    factors = (rows,) if len(rows) else ()
                    rest = rest._replace(factors=factors, squares=gram.diagonal(rows))
                classes.append(rest)

        pool = self.pool
        if pooled or len(other.pool):
            whole = gram.added(pool, self._rows_of(pooled))
            error = self._error(gram.diagonal(whole).clamp(min=0), pooled, self._precision)
            rounding = rounding.maximum(error)
            lost = gram.added(other.pool, torch.cat([gram.empty(self.width), *lost_to_pool]))
            pool = _checked(gram.subtracted(whole, lost, rounding))
        forgotten = (self.forgotten - other.forgotten).clamp(min=0)
        return type(self)(tuple(classes), pool, forgotten, rounding, self.any_size)._tidied()

    def __mul__(self, factor: float) -> Self:
        return dataclasses.replace(
            self,
            classes=tuple(moments.weighted(factor) for moments in self.classes),
            pool=gram.scaled(self.pool, factor),
            forgotten=self.forgotten * self.forgotten.new_tensor([1, factor]),
            rounding=self.rounding * factor,
        )

    def relabelled(self, targets: Sequence[int], count: int) -> Self:
        """Class k becomes `targets[k]`, of `count`. Equal targets join, and -1 removes a class."""
        classes, forgotten = count * [Moments.empty(self.width)], []
        for moments, target in zip(self.classes, targets, strict=True):
            if target >= 0:
                classes[target] = classes[target].joined(moments)
            elif moments.is_pooled:
                forgotten.append(moments)
        if not forgotten:
            return self._with(classes)
        # Rows that were only waiting for the pool join it, so that it holds those classes whole.
        return dataclasses.replace(
            self._with(classes),
            pool=gram.added(self.pool, self._rows_of(forgotten)),
            forgotten=self.forgotten + self._freedom_of(forgotten),
        )

    def pooled(self, room: int = SMALLEST_APART) -> Self:
        """With the smallest classes left apart, up to `room` samples in all."""
        classes, leaving = [*self.classes], []
        for index, moments in sorted(enumerate(classes), key=lambda pair: pair[1].samples):
            if moments.samples > 1 and not moments.is_pooled:
                room -= moments.samples
            if moments.factors and (moments.is_pooled or room < 0):
                leaving.append(moments)
                classes[index] = moments._replace(factors=(), is_pooled=True)
        pool = gram.added(self.pool, self._rows_of(leaving)) if leaving else self.pool
        return dataclasses.replace(self._with(classes), pool=pool)

    def state(self) -> dict[str, Tensor]:
        """No row of it is a sample's own."""
        sums = self if self.samples <= ALL_APART else self.pooled()
        apart = [gram.anonymous(moments.rows) for moments in sums.classes]
        is_narrow = len(sums.pool) and self.width <= _NARROW
        pool = gram.triangle(sums.pool) if is_narrow else gram.anonymous(sums.pool)
        dtype = torch.float64 if self.any_size else torch.float32
        return {
            "weights": sums.weights(),
            "samples": _whole_numbers(moments.samples for moments in sums.classes),
            "means": sums.means(),
            "squares": sums.squares().to(dtype),
            "apart": torch.cat([gram.empty(self.width), *apart]).to(dtype),
            "rows_apart": _whole_numbers(map(len, apart)),
            "is_pooled": _whole_numbers(moments.is_pooled for moments in sums.classes).bool(),
            "pool": pool.to(dtype),
            "forgotten": sums.forgotten,
            "rounding": sums.rounding,
        }

    @classmethod
    def from_state(cls, state: State, width: int) -> Self:
        counts = state["rows_apart"].tolist()
        shapes = {
            **dict.fromkeys(["weights", "samples", "is_pooled"], (len(counts),)),
            **dict.fromkeys(["means", "squares"], (len(counts), width)),
            "apart": (sum(counts), width),
            "rounding": (width,),
        }
        has_shapes = all(state[name].shape == shape for name, shape in shapes.items())
        if not (has_shapes and gram.fits(state["pool"], width)):
            raise ValueError(f"the state does not hold sums over {width} features")

        def exact(values: Tensor) -> Tensor:
            """A copy, since a view would keep the rows of a forgotten class alive."""
            return values.to("cpu", torch.float64, copy=True)

        classes = (
            Moments(
                float(state["weights"][index]),
                int(state["samples"][index]),
                exact(state["means"][index]),
                exact(state["squares"][index]),
                (exact(rows),) if len(rows) else (),
                bool(state["is_pooled"][index]),
            )
            for index, rows in enumerate(state["apart"].split(counts) if counts else ())
        )
        pool, forgotten, rounding = (exact(state[k]) for k in ("pool", "forgotten", "rounding"))
        return cls(tuple(classes), pool, forgotten, rounding, state["pool"].dtype == torch.float64)

    @property
    def _precision(self) -> float:
        """A bound on what storing does to the pool's eigenvalues, as a share of its diagonal."""
        return (1e-15 if self.any_size else 3e-7) * math.sqrt(self.width)

    def _with(self, classes: Iterable[Moments]) -> Self:
        return type(self)(tuple(classes), self.pool, self.forgotten, self.rounding, self.any_size)

    def _stacked(self, rows: list[Tensor]) -> Tensor:
        return torch.stack(rows) if rows else gram.empty(self.width)

    def _rows_of(self, classes: Iterable[Moments]) -> Tensor:
        factors = [rows for moments in classes for rows in moments.factors]
        return torch.cat([gram.empty(self.width), *factors])

    def _freedom_of(self, classes: Iterable[Moments]) -> Tensor:
        return self.forgotten.new_tensor([(0, 0), *(moments.freedom for moments in classes)]).sum(0)

    def _check_nothing_is_left(self, ours: Moments, theirs: Moments, rest: Moments) -> None:
        """A column of any size cannot show that, since a glitch may have come and gone."""
        is_unlike = (ours.mean - theirs.mean).norm() > 1e-4 * ours.mean.norm()
        if is_unlike and not rest.weight and not self.any_size:
            raise ValueError(NEVER_LEARNED)

    def _error(self, squares: Tensor, classes: Iterable[Moments], precision: float) -> Tensor:
        """[F]: what rounding may do to a scatter with this diagonal, about these classes' means."""
        raw = sum((moments.weight * moments.mean.square() for moments in classes), squares)
        error = precision * (squares.sqrt() * raw.sqrt() + precision * raw) + 1e-300
        return error if self.any_size else error.mean().expand_as(error)

    def _tidied(self) -> Self:
        """A pool that no class has a part in holds rounding alone."""
        if any(moments.is_pooled for moments in self.classes) or self.forgotten[0] > 1e-6:
            return self
        sums = self.empty(self.width, self.any_size)._with(self.classes)
        is_exact = not (self.any_size and self.samples)
        return sums if is_exact else dataclasses.replace(sums, rounding=self.rounding)


def _whole_numbers(values: Iterable[int]) -> Tensor:
    return torch.tensor([*values], dtype=torch.int64, device="cpu")


def _checked(rest: Tensor | None) -> Tensor:
    if rest is None:
        raise ValueError(NEVER_LEARNED)
    return rest
