"""A linear classifier that learns in closed form, from sums over its samples."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fastcl._checks import check_per_sample, check_tensors, checked_count, checked_positive
from fastcl.nn import _gram
from fastcl.nn._sums import Sums, centred

_MOST_FRESH_ROWS = 64  # With more, a new factorisation is the quicker.
_MOST_DRIFT, _TOLERANCE = 0.2, 1e-4
_QUIET, _LEAST_DEVIATION = 0.3, 1e-3  # Quiet columns are not blown up to the size of the others.
_CROWDING = 0.6  # With about as many samples as columns, a light penalty fits their noise.


class _Solution(NamedTuple):
    weight: Tensor
    bias: Any  # A pickle of format 2 has a score here.


class _Factored(NamedTuple):
    """The costly part of a solution, which serves again after a few more samples."""

    inverse: _gram.Inverse
    diagonal: Tensor
    penalty: Tensor
    total: Tensor
    solved: dict[bytes, Tensor]  # the inverse times each row that was last needed
    fresh: tuple[Tensor, ...] = ()  # the rows that have come since

    def applied(self, rows: Tensor) -> tuple[Tensor, Self]:
        """To all but the first column of each row. Most rows are as they were the last time."""
        keys = [row.tobytes() for row in rows.numpy()]
        new = [index for index, key in enumerate(keys) if key not in self.solved]
        results = torch.cat([rows[new, :1], self.inverse(rows[new, 1:].T).T], 1)
        solved = self.solved | {keys[i]: row for i, row in zip(new, results, strict=True)}
        solved = {key: solved[key] for key in keys}
        return torch.stack([solved[key] for key in keys]), self._replace(solved=solved)


class RidgeHead(nn.Module):
    """Ridge regression onto one-hot labels, which forgets nothing and needs no gradient.

    It keeps sums over the features, so any order or split of the samples gives the weights of
    training on them all at once, and heads can be added and subtracted. It solves when it is next
    asked, not on each update. Its state is on the CPU. That grows with the samples until they are
    half as many as `features`, and then only with the classes.

    Args:
        features: The width F of its input.
        ridge: The weight of the penalty. The default suits features of about unit length.
        standardize: Centres and scales each column by all samples so far, and adds a bias. The
            penalty then also grows as the samples come to outnumber the columns.

    Example:
        >>> head = RidgeHead(3)
        >>> head.add(torch.eye(3)[:2], torch.tensor([0, 1]))
        >>> head.add(torch.eye(3)[2:], torch.tensor([2]))
        >>> head(torch.eye(3)).argmax(1).tolist()
        [0, 1, 2]
    """

    _solution: _Solution | None
    _factored: _Factored | None

    def __init__(self, features: int, ridge: float = 0.005, *, standardize: bool = False) -> None:
        super().__init__()
        self.features = checked_count("features", features)
        self.ridge, self.standardize = checked_positive("ridge", ridge), standardize
        self._adopt(Sums.empty(self.features))

    @property
    def counts(self) -> Tensor:
        """The samples of each label so far, or the sum of their weights, [C]."""
        return self._sums.totals()[:, 0].clone()

    @property
    def samples(self) -> list[int]:
        """The samples of each label so far, whatever their weights."""
        return [kept.samples for kept in self._sums.classes]

    @property
    def weight(self) -> Tensor:
        """[F, C]."""
        return self._solved().weight

    @property
    def bias(self) -> Tensor:
        """[C]."""
        return self._solved().bias

    @property
    def own_scores(self) -> Tensor:
        """The mean score that each label's samples get for it, [C]."""
        totals = self._sums.totals()
        return ((totals[:, 1:] * self.weight.T).sum(1) / totals[:, 0]).nan_to_num() + self.bias

    def add(self, features: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """Learns `features` [B, F]. `labels` [B] count from 0, and each new one gets its column."""
        self._check(features)
        check_per_sample("labels", labels, len(features))
        rows = nn.functional.pad(features.detach().cpu().double(), (1, 0), value=1)
        if weights is not None:
            rows *= weights.cpu().double().sqrt()[:, None]
        labels = labels.to("cpu", torch.int64)
        if (labels < 0).any() or not rows.sum().isfinite():
            raise ValueError(
                "features must be finite, weights at least 0, and labels must count from 0"
            )
        if len(labels):
            earlier = self._factored
            self._adopt(self._sums.plus(Sums.of_rows(rows, labels)))
            if earlier and sum(map(len, fresh := (*earlier.fresh, rows))) <= _MOST_FRESH_ROWS:
                self._factored = earlier._replace(fresh=fresh)

    def merge(self, other: "RidgeHead") -> None:
        """Adds all that `other` has learned."""
        self._adopt(self._sums.plus(self._sums_of(other)))

    def subtract(self, other: "RidgeHead") -> None:
        """Takes that away again, or raises if the sums show that it was never learned."""
        self._adopt(self._sums.minus(self._sums_of(other)))

    def decay(self, factor: float) -> None:
        """Multiplies the weight of every sample so far."""
        self._adopt(self._sums.times(checked_positive("factor", factor)))

    def relabel(self, targets: Sequence[int], count: int) -> None:
        """Label k becomes `targets[k]`, of `count`. Equal targets join, and -1 removes a class."""
        factored = self._factored if min(targets, default=0) >= 0 else None
        self._adopt(self._sums.relabelled(targets, count))
        self._factored = factored

    def forward(self, features: Tensor) -> Tensor:
        """Scores [B, C], near 1 for the right label and 0 for the others."""
        self._check(features)
        weight, bias = (part.to(features.dtype).to(features.device) for part in self._solved())
        return torch.addmm(bias, features, weight)

    def blank(self) -> Self:
        """A head with the same settings, which has learned nothing."""
        return type(self)(self.features, self.ridge, standardize=self.standardize)

    def copy(self) -> Self:
        """An independent head with the same state, at no cost."""
        other = self.blank()
        other._sums, other._solution, other._factored = self._sums, self._solution, self._factored
        return other

    def totals(self) -> tuple[Tensor, Tensor]:
        """`X.T @ X`, in a form of `_gram`, and `X.T @ Y` [F, C]."""
        sums = self._sums
        return _gram.added(sums.scatter, sums.rows()[:, 1:]), sums.totals()[:, 1:].T

    def get_extra_state(self) -> dict[str, Any]:
        solution = self._solved() if self.counts.any() else None
        return self._sums.state() | {
            "solution": solution and {"weight": solution.weight.float(), "bias": solution.bias}
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._adopt(Sums.from_state(state, self.features))
        if solution := state.get("solution"):
            weight = solution["weight"].to("cpu", torch.float64)
            self._solution = _Solution(weight, solution.get("bias", 0 * weight[0]).cpu())

    def extra_repr(self) -> str:
        return f"{self.features}, ridge={self.ridge}" + self.standardize * ", standardize=True"

    def __getstate__(self) -> dict[str, Any]:
        state = {"_sums": self.get_extra_state(), "_solution": None, "_factored": None}
        return super().__getstate__() | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state["_sums"]
        if "_gram" in state:  # as in format 2
            saved = {"gram": state.pop("_gram"), "sums": saved, "counts": state.pop("_counts")}
            saved["solution"] = state["_solution"] and {"weight": state["_solution"].weight}
        super().__setstate__({"standardize": False} | state)
        self.set_extra_state(saved)

    def _adopt(self, sums: Sums) -> None:
        self._sums = sums
        self._solution = self._factored = None

    def _sums_of(self, other: "RidgeHead") -> Sums:
        if other.features != self.features:
            raise ValueError(f"other must have {self.features} features, got {other.features}")
        return other._sums

    def _check(self, features: Tensor) -> None:
        if check_tensors(("features", features, "BF"))["F"] != self.features:
            raise ValueError(
                f"features must have shape [B, {self.features}], got {list(features.shape)}"
            )

    def _solved(self) -> _Solution:
        """Several threads may do this at once, since each sets only finished values."""
        if (solution := self._solution) is not None:
            return solution
        totals = self._sums.totals()
        if not (total := totals.sum(0))[0] > 0:
            raise RuntimeError("the head has learned no sample yet")
        weight = self._factored and self._through(self._factored, totals)
        if weight is None:
            gram = _gram.added(self._sums.scatter, self._inputs(self._sums.rows(), total))
            penalty = self._penalty(diagonal := _gram.diagonal(gram), total)
            factored = _Factored(_gram.inverse(gram, penalty), diagonal, penalty, total, {})
            solved, self._factored = factored.applied(totals)
            weight = self._inputs(solved, solved.sum(0)).T
        weight = weight.float().double()  # as it is saved
        bias = (totals[:, 0] - total[1:] @ weight) / total[0] * self.standardize
        self._solution = solution = _Solution(weight, bias)
        return solution

    def _through(self, earlier: _Factored, totals: Tensor) -> Tensor | None:
        """The weights, or None if the penalty has moved too far since that factorisation."""
        # If the rows are centred, the earlier ones have all moved by the shift of the mean.
        shift = [earlier.total[None] / earlier.total[0].sqrt()] * self.standardize
        raw, total = torch.cat([totals[:0], *earlier.fresh, *shift]), totals.sum(0)
        rows = self._inputs(raw, total)
        change = self._penalty(earlier.diagonal + rows.square().sum(0), total) - earlier.penalty
        if (drift := float((change / earlier.penalty).abs().max())) > _MOST_DRIFT:
            return None
        solved, self._factored = earlier.applied(torch.cat([totals, raw]))
        solved = self._inputs(solved, solved[: len(totals)].sum(0)).T
        corrected = _gram.correction(rows, solved[:, len(totals) :])
        step = weight = corrected(solved[:, : len(totals)])
        while drift * step.norm() > _TOLERANCE * weight.norm():  # A series in the change.
            step = -corrected(earlier.inverse(change[:, None] * step))
            weight = weight + step
        return weight

    def _inputs(self, rows: Tensor, total: Tensor) -> Tensor:
        return centred(rows, total) if self.standardize else rows[:, 1:]

    def _penalty(self, diagonal: Tensor, total: Tensor) -> Tensor:
        """For each column. To scale a column is the same as to change its penalty."""
        if not self.standardize:
            return _gram.even_penalty(diagonal, self.ridge)
        deviations = (diagonal / total[0]).clamp(min=0).sqrt() + _LEAST_DEVIATION
        scales = deviations + _QUIET * deviations.mean()
        fullness = total[0] / self.features
        ridge = self.ridge + _CROWDING * fullness**2 / (1 + fullness)
        return ridge * (scales * (deviations / scales).norm()).square()
