"""The methods of an experiment: one file per kind of learner, and the table of their names."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fastcl.experiments.methods.registry import register_method
from fastcl.experiments.methods.table import METHODS, Method, methods_for, strategy_method
from fastcl.experiments.recipe import LABELLED, Setting
from fastcl.strategies import DERPlusPlus, OnlineReplay, Strategy

__all__ = ["METHODS", "Method", "methods_for", "register_method", "strategy_method"]


def _zero_draws_all(method: Callable[..., Strategy]) -> Callable[..., Strategy]:
    def make(model: nn.Module, capacity: int, sample_size: int, **others: Any) -> Strategy:
        return method(model, capacity, sample_size or capacity, **others)

    return make


register_method(
    "online-replay",
    _zero_draws_all(OnlineReplay),
    "replay from one reservoir, with no task boundary",
    uses=["sample_size"],
    capacity=Setting(
        500, "All samples that online-replay and der++ keep.", kinds=LABELLED, least=1
    ),
)
register_method(
    "der++",
    _zero_draws_all(DERPlusPlus),
    "dark experience replay: the same, with stored logits",
    uses=["sample_size", "capacity"],
    alpha=Setting(0.5, "The weight of der++'s error to the stored logits.", kinds=LABELLED),
    beta=Setting(0.5, "The weight of der++'s loss on the stored labels.", kinds=LABELLED),
)
