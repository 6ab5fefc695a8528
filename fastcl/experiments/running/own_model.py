"""Makes sure that each run gets a fresh copy of the user's model, and that it fits the data."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fastcl._errors import one_line
from fastcl._model.batches import leaves
from fastcl.experiments.methods.network import NetworkLearner
from fastcl.experiments.recipe import SettingError


def model_factory(model: Any) -> Callable[[], nn.Module]:
    """From `model=`, which is a function, or a module to copy."""
    if isinstance(model, nn.Module):
        return lambda: copy.deepcopy(model)
    first, second = (model() if callable(model) else model for _ in range(2))
    if not isinstance(first, nn.Module):
        raise SettingError(f"model must be an nn.Module, or return one; got {type(first).__name__}")
    if {p for p in first.parameters() if p.requires_grad} & set(second.parameters()):
        raise SettingError(
            "model must build new weights on each call, or one run would start where another "
            "ended; pass the module itself to have it copied"
        )
    return model


def describe_model(learner: NetworkLearner) -> str:
    """Its line in the settings, once it has given logits for every class on a small batch."""
    stream = learner.stream
    (batch,) = map(learner.prepared, stream.tasks[0].train.at_most(2).batches(2))
    try:
        with learner.evaluating():
            logits = learner.unmasked(learner.model, batch)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        inputs = batch[:-2] if learner.recipe.task_incremental else batch[:-1]
        shown = ", ".join(_shown(leaf) for _, leaf in leaves(inputs))
        raise SettingError(f"model fails on the inputs {shown}: {one_line(error)}") from error
    classes = len(stream.class_names)
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < classes:
        raise SettingError(f"model must return logits [B, {classes}], got {_shown(logits)}")
    count = sum(parameter.numel() for parameter in learner.model.parameters())
    return f"{type(learner.model).__name__}, {count:,} parameters"


def _shown(value: Any) -> str:
    return (
        f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    )
