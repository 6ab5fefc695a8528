"""A linear classifier that learns in closed form, from sums over its samples."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastcl._checks import check_per_sample, check_tensors, checked_count, checked_positive
from fastcl._devices import cpu_by_default
from fastcl._stored import heads as stored
from fastcl.analytic.ridge import ridge_regression
from fastcl.analytic.solver import Solver
from fastcl.analytic.sums import Sums


class RidgeHead(nn.Module):
    """Ridge regression onto one-hot labels, which forgets nothing and needs no gradient.

    It keeps sums over the features, so any order or split of the samples gives the weights of
    training on them all at once, and heads can be added and subtracted. It solves when it is next
    asked, not on each update. Its state is on the CPU. That grows with the samples until they are
    a thousand or half as many as `features`, and then only with the classes.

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

    def __init__(self, features: int, ridge: float = 0.005, *, standardize: bool = False) -> None:
        super().__init__()
        self.features = checked_count("features", features)
        self.ridge, self.standardize = checked_positive("ridge", ridge), standardize
        self._adopt(Sums.empty(self.features))

    @property
    def counts(self) -> Tensor:
        """The samples of each label so far, or the sum of their weights, [C]."""
        return self._sums.weights()

    @property
    def samples(self) -> list[int]:
        """The samples of each label so far, whatever their weights."""
        return [moments.samples for moments in self._sums.classes]

    @property
    def weight(self) -> Tensor:
        """The solved weights, `[F, C]`."""
        return self._solved()[0]

    @property
    def bias(self) -> Tensor:
        """The solved bias, `[C]`."""
        return self._solved()[1]

    @cpu_by_default()
    def add(self, features: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """Learns a batch.

        Args:
            features: The samples, `[B, F]`.
            labels: Their classes, `[B]`, counted from 0. Each new one gets its column.
            weights: How many times each sample counts, `[B]`. By default it is once.
        """
        self._check(features)
        check_per_sample("labels", labels, len(features))
        x, labels = features.detach().cpu().double(), labels.to("cpu", torch.int64)
        weights = x.new_ones(len(x)) if weights is None else weights.detach().cpu().double()
        if (labels < 0).any() or not (weights.sqrt() @ x).isfinite().all():
            raise ValueError(
                "features must be finite, weights at least 0, and labels must count from 0"
            )
        sums = _with_classes(self._sums, max(labels.tolist(), default=-1) + 1)
        order = labels.argsort(stable=True)
        order = order[weights[order] > 0]
        counts = labels[order].bincount(minlength=len(sums.classes)).tolist()
        new = sums.of_samples(x[order], counts, weights[order])
        self._adopt(sums + new, self._solver and self._solver.after(sums, new))

    @cpu_by_default()
    def merge(self, other: "RidgeHead") -> None:
        """Adds all that another head has learned.

        Args:
            other: A head of the same width.
        """
        ours, theirs = self._paired_with(other)
        self._adopt(ours + theirs)

    @cpu_by_default()
    def subtract(self, other: "RidgeHead") -> None:
        """Takes away all that another head has learned.

        Args:
            other: A head whose samples this one holds. It is refused if the sums show otherwise.
        """
        ours, theirs = self._paired_with(other)
        self._adopt(ours - theirs)

    def decay(self, factor: float) -> None:
        """Multiplies the weight of every sample so far.

        Args:
            factor: A number above 0.
        """
        self._adopt(self._sums * checked_positive("factor", factor))

    @cpu_by_default()
    def relabel(self, targets: Sequence[int], count: int) -> None:
        """Renames, joins or removes classes.

        Args:
            targets: Label k becomes `targets[k]`. Equal targets join, and -1 removes a class.
            count: How many labels there are afterwards.
        """
        known = len(self._sums.classes)
        every = [*targets, *(known - len(targets)) * [-1]]
        self._adopt(_with_classes(self._sums, len(every)).relabelled(every, count))

    def forward(self, features: Tensor) -> Tensor:
        """Gives scores `[B, C]`, near 1 for the right label and near 0 for the others.

        Args:
            features: The samples, `[B, F]`.
        """
        self._check(features)
        weight, bias = (part.to(features.dtype).to(features.device) for part in self._solved())
        return torch.addmm(bias, features, weight)

    def blank(self) -> Self:
        """Gives a head with the same settings, which has learned nothing."""
        return type(self)(self.features, self.ridge, standardize=self.standardize)

    def copy(self) -> Self:
        """Gives an independent head with the same state, at no cost."""
        other = self.blank()
        other._adopt(self._sums, self._solver, self._solution)
        return other

    @cpu_by_default()
    def get_extra_state(self) -> dict[str, Tensor]:
        state = self._sums.state()
        if self.counts.any():
            state |= {"weight": self.weight.float(), "bias": self.bias}
        return state

    @cpu_by_default()
    def set_extra_state(self, state: dict[str, Any]) -> None:
        state = stored.upgraded(state, self.features)
        solution = None
        if "weight" in state:
            solution = state["weight"].cpu().double(), state["bias"].cpu().double()
        self._adopt(Sums.from_state(state, self.features), None, solution)

    def extra_repr(self) -> str:
        return f"{self.features}, ridge={self.ridge}, standardize={self.standardize}"

    def __getstate__(self) -> dict[str, Any]:
        state = {"_sums": self.get_extra_state(), "_solution": None, "_solver": None}
        return super().__getstate__() | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = stored.upgraded_pickle(state)
        super().__setstate__(state)
        self.set_extra_state(state["_sums"])

    def _adopt(
        self,
        sums: Sums,
        solver: Solver | None = None,
        solution: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self._sums, self._solver, self._solution = sums, solver, solution

    def _paired_with(self, other: "RidgeHead") -> tuple[Sums, Sums]:
        if other.features != self.features:
            raise ValueError(f"other must have {self.features} features, got {other.features}")
        count = max(len(self.counts), len(other.counts))
        return _with_classes(self._sums, count), _with_classes(other._sums, count)

    def _check(self, features: Tensor) -> None:
        if check_tensors(("features", features, "BF"))["F"] != self.features:
            raise ValueError(
                f"features must have shape [B, {self.features}], got {list(features.shape)}"
            )

    def _solved(self) -> tuple[Tensor, Tensor]:
        """Several threads may do this at once, since each sets only finished values."""
        if self._solution is None:
            if not self._sums.samples:
                raise RuntimeError("the head has learned no sample yet")
            with cpu_by_default():
                weight, bias, self._solver = ridge_regression(
                    self._sums, self.ridge, self.standardize, self._solver
                )
            self._solution = weight, bias
        return self._solution


def _with_classes(sums: Sums, least: int) -> Sums:
    count = len(sums.classes)
    return sums.relabelled(range(count), max(count, least))


_Solution = stored.PickledSolution  # Released pickles look for it here.
