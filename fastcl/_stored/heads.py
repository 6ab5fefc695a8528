"""The sums of a stored `RidgeHead`, alone or in a classifier, as today's `Sums`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcl.analytic import gram
from fastcl.analytic.moments import Moments
from fastcl.analytic.ridge import ROUNDING
from fastcl.analytic.sums import Sums


class PickledSolution(NamedTuple):
    weight: Tensor
    held_out_score: Any


def upgraded(state: Mapping[str, Any], width: int) -> dict[str, Any]:
    """A `RidgeHead`'s state of any release, as today's."""
    if "means" in state:
        return dict(state)
    result = sums_of(state, width).state()
    if solution := state.get("solution"):
        weight = solution["weight"]
        result |= {"weight": weight, "bias": solution.get("bias", 0 * weight[0])}
    return result


def upgraded_pickle(attributes: dict[str, Any]) -> dict[str, Any]:
    """The second release pickled a head's sums as three attributes."""
    if "_gram" not in attributes:
        return attributes
    attributes = dict(attributes)
    solution = attributes["_solution"]
    state = {
        "gram": attributes.pop("_gram"),
        "sums": attributes["_sums"],
        "counts": attributes.pop("_counts"),
        "solution": solution and {"weight": solution.weight},
    }
    return attributes | {"_sums": state, "standardize": False}


def sums_of(state: Mapping[str, Any], width: int) -> Sums:
    weights = state["counts"].to("cpu", torch.float64)
    if "gram" in state:
        has_shapes = gram.fits(state["gram"], width) and state["sums"].shape == (
            width,
            len(weights),
        )
    else:
        has_shapes = gram.fits(state["scatter"], width)
        has_shapes = has_shapes and state["rows"].shape == (sum(state["sizes"]), 1 + width)
    if not has_shapes:
        raise ValueError(f"the state is not that of a RidgeHead with {width} features")
    classes, pool = (_of_totals if "gram" in state else _of_rows)(state, weights)

    # The pool does not show which class has what, so each gets the share of its weight.
    diagonal = gram.diagonal(pool).clamp(min=0)
    pooled = [moments for moments in classes if moments.is_pooled]
    total = sum(moments.weight for moments in pooled)
    for moments in pooled:
        moments.squares.add_(diagonal * moments.weight / total)
    raw = sum((moments.weight * moments.mean.square() for moments in pooled), diagonal)
    rounding = torch.full_like(diagonal, ROUNDING * float(raw.mean()))
    return Sums(tuple(classes), pool, diagonal.new_zeros(2), rounding, any_size=False)


def _of_totals(state: Mapping[str, Any], weights: Tensor) -> tuple[list[Moments], Tensor]:
    """Formats 1 and 2 have the Gram matrix of all samples, and the sum of each class."""
    whole = state["gram"].cpu().double()
    means = state["sums"].cpu().double().T / weights.clamp(min=1)[:, None]
    diagonal = gram.diagonal(whole)
    tolerance = torch.full_like(diagonal, ROUNDING * float(diagonal.sum()) + 1e-30)
    pool = gram.subtracted(whole, means * weights.sqrt()[:, None], tolerance)
    if pool is None:
        raise ValueError("its sums are those of no samples")
    classes = [
        Moments(weight, int(weight), mean.clone(), torch.zeros_like(mean), is_pooled=weight > 0)
        for weight, mean in zip(weights.tolist(), means, strict=True)
    ]
    return classes, pool


def _of_rows(state: Mapping[str, Any], weights: Tensor) -> tuple[list[Moments], Tensor]:
    """Format 3 has, for each class, a factor of the Gram matrix of its rows `[1, x]`."""
    parts = state["rows"].cpu().double().split(state["sizes"]) if state["sizes"] else ()
    classes = []
    for rows, weight, samples, is_folded in zip(
        parts, weights.tolist(), state["samples"], state["folded"], strict=True
    ):
        ones, x = rows[:, 0], rows[:, 1:]
        mean = (ones @ x / (ones @ ones)).nan_to_num()
        centred = x - ones[:, None] * mean
        factors = (centred,) if len(rows) > 1 else ()
        samples = max(samples, int(weight > 0))
        classes.append(Moments(weight, samples, mean, gram.diagonal(centred), factors, is_folded))
    return classes, state["scatter"].cpu().double()
