"""Analytic gates of model formats 1 and 2.

Their sums have no counts of samples, so they go on as the ridge regression that they were.
"""

import zlib
from collections.abc import Collection

import torch
from torch import Tensor

from fastcl._stored.features import FittedSequences
from fastcl.analytic import gram
from fastcl.analytic.features import Columns, Features
from fastcl.analytic.model import Model
from fastcl.analytic.ridge import ROUNDING
from fastcl.analytic.router import Groups
from fastcl.analytic.solver import Solver
from fastcl.analytic.state import State

SHARPNESS = 12.0  # From scores, which aim at 0 or 1, to log-odds.


class RidgeRouter:
    """A `Router` for a state with `gram`, and with `class_sums_k` and `weight_k` for each task."""

    def __init__(self, state: State, device: torch.device, dtype: torch.dtype) -> None:
        self._state, self._tasks = state, len(class_counts_of(state))
        self._fitted = FittedSequences.from_state(features_of(state))
        self.stored_features: Features = self._fitted
        self.features: Features = self._fitted.to(device, dtype)
        self.weight = joined(state, "weight", self._fitted.width).to(device)

    def scores(self, columns: Columns) -> Tensor:
        return columns.values @ self.weight

    def logits(self, columns: Columns, groups: Groups) -> Tensor:
        return SHARPNESS * self._by_group(columns, groups)[:, [*groups]]

    def novelty(self, columns: Columns, groups: Groups, hidden: Collection[int]) -> Tensor:
        """The squared distance to the nearest ideal scores."""
        scores = self._by_group(columns, groups)
        best = scores[:, sorted({*groups} - {*hidden})].amax(1)
        return (scores.square().sum(1) - 2 * best + 1).clamp(min=0)

    def state_after(self, task: Model, class_count: int, groups: Groups) -> dict[str, Tensor]:
        (sums,), state = task.sums, dict(self._state)
        totals = torch.zeros(sums.width, len(groups), dtype=torch.float32)
        totals[:, [*task.labels]] = (sums.means().T * sums.weights()).float()
        state[f"class_sums_{self._tasks}"] = totals[:, -class_count:].clone()
        added = gram.added(sums.scatter(), sums.means() * sums.weights().sqrt()[:, None])
        state["gram"] = gram.anonymous(gram.added(state["gram"].double(), added)).float()

        matrix = state["gram"].double()
        diagonal = gram.diagonal(matrix)
        ridge = self._fitted.levels.ridge + ROUNDING * float(diagonal.mean())
        inverse = Solver.of(matrix, torch.full_like(diagonal, ridge), diagonal).inverse
        weight = inverse(joined(state, "class_sums", sums.width).T.double()).T.float()
        counts = [*class_counts_of(self._state), class_count]
        for index, part in enumerate(weight.split(counts, 1)):
            state[f"weight_{index}"] = part.clone(memory_format=torch.contiguous_format)
        return state

    def _by_group(self, columns: Columns, groups: Groups) -> Tensor:
        """Ridge regression is linear in its targets, so a sum is what one column would give."""
        scores = self.scores(columns)
        firsts = scores.new_tensor(groups, dtype=torch.int64)
        return torch.zeros_like(scores).index_add_(1, firsts, scores)


def has_fitted_features(state: State) -> bool:
    """One that was stored before its first task ended has placeholders, and takes new features."""
    if "pooled_centre" in state:
        return len({*state["pooled_centre"].tolist()}) > 1
    return "share_scale" in state and any(state["share_scale"].tolist()[0])


def seed_of(state: State) -> int:
    """Reservoirs were stored with their random weights, and without a seed."""
    return int(state["seed"]) if "seed" in state else zlib.crc32(state["w_input"].numpy().tobytes())


def class_counts_of(state: State) -> list[int]:
    if "class_counts" in state:
        return state["class_counts"].tolist()
    tasks = sum(name.startswith("weight_") for name in state)
    return [state[f"weight_{task}"].shape[-1] for task in range(tasks)]


def suits(state: State, channels: int, features: int, units: int) -> bool:
    """Whether it is the whole state of a gate with these settings."""
    try:
        fitted = FittedSequences.from_state(features_of(state))
        if "w_recurrent" in state:
            has_sizes = (fitted.width, state["bias"].shape[1]) == (features, units)
        else:
            has_sizes = fitted.width == 2 * features
        has_sums = joined(state, "class_sums", fitted.width).shape[1] == sum(class_counts_of(state))
        has_sums = has_sums and gram.fits(state["gram"], fitted.width)
    except (KeyError, RuntimeError):
        return False
    return fitted.channels == channels and has_sizes and has_sums


def features_of(state: State) -> dict[str, Tensor]:
    sums = "gram", "class_sums_", "weight_"
    return {name: value for name, value in state.items() if not name.startswith(sums)}


def joined(state: State, name: str, width: int) -> Tensor:
    """[width, outputs]: all tasks' columns of this name."""
    tasks = sum(key.startswith(f"{name}_") for key in state)
    none = torch.zeros(width, 0, dtype=torch.float32, device="cpu")
    return torch.cat([none, *(state[f"{name}_{task}"].float() for task in range(tasks))], 1)
