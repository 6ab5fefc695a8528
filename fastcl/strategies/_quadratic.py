"""The penalty of EWC and SI: each weight's importance times its squared distance to an anchor."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from fastcl._model.parameters import ByName, cloned, following
from fastcl._ranks import Ranks
from fastcl.ops._pull import Term, penalty


class QuadraticPenalty:
    """An importance and an anchor for some of a model's parameters, by name."""

    def __init__(self, importance: ByName, anchor: ByName) -> None:
        self.importance, self.anchor = importance, {name: anchor[name] for name in importance}

    @staticmethod
    def of(importance: ByName, anchor: ByName, shards: Ranks) -> "QuadraticPenalty":
        """A parameter that nothing depended on is left out, and so gets no gradient of zeros."""
        used = set().union(*shards.gather({name for name in importance if importance[name].any()}))
        return QuadraticPenalty({k: v for k, v in importance.items() if k in used}, anchor)

    def terms(self, parameters: ByName) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
        """The name, parameter, importance and anchor of each term that still has a parameter."""
        for name, parameter in parameters.items():
            if name in self.importance:
                self.importance[name] = following(name, self.importance[name], parameter)
                self.anchor[name] = following(name, self.anchor[name], parameter)
                yield name, parameter, self.importance[name], self.anchor[name]

    def value(self, parameters: ByName, scale: float, start: Tensor) -> Tensor:
        """`start` plus `scale` times the sum of importance * (parameter - anchor)^2."""
        terms = [Term(x, anchor, weight) for _, x, weight, anchor in self.terms(parameters)]
        return penalty(terms, scale, start)

    def state(self) -> dict[str, Any]:
        return {"importance": cloned(self.importance), "anchor": cloned(self.anchor)}

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> "QuadraticPenalty":
        return QuadraticPenalty(cloned(state["importance"]), cloned(state["anchor"]))
