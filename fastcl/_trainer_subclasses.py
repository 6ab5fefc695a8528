"""Borrows the loss and the batches of a `Trainer`, without a trace on it."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import Trainer

from fastcl._model.batches import Batch
from fastcl._model.bound import BoundModel
from fastcl._model.passes import trial_pass
from fastcl._model.probes.trials import Trials


def is_overridden(trainer: Any, method: str) -> bool:
    """By a class other than `Trainer` and ours."""
    owners = (kind for kind in type(trainer).__mro__ if method in vars(kind))
    ours = "transformers.trainer", "fastcl.huggingface"
    return any(kind.__module__ not in ours for kind in owners)


def loss_of(trainer: Any, model: nn.Module, batch: Batch) -> Tensor:
    """What the trainer would compute if `batch` were a whole step."""
    twin = twin_of(trainer)
    _, count = Trainer.get_batch_samples(twin, iter([batch]), 1, twin.args.device)
    return twin.compute_loss(model, batch, num_items_in_batch=count).reshape(())


def has_default_loss(trainer: Any, bound: BoundModel, batch: Batch) -> bool:
    """Whether it only adds metrics or the like to the model's own loss, as TRL's for SFT does."""

    def are_equal() -> bool:
        theirs = bound.run(batch, lambda model, given: loss_of(trainer, model, given))
        ours = bound.replayed(batch)[0]
        return bool((theirs - ours).abs() <= 1e-5 * ours.abs())

    with bound.collective(), trial_pass(bound.module):
        return bool(Trials().attempt(are_equal))


def twin_of(trainer: Any) -> Any:
    """A trainer that works alone, and whose counters and metrics may be spoiled."""
    twin = copy.copy(trainer)
    for name, value in vars(trainer).items():
        if isinstance(value, dict):
            vars(twin)[name] = _nested_copy(value)
    twin.args = copy.copy(trainer.args)
    twin.args.average_tokens_across_devices = False
    twin.current_gradient_accumulation_steps = 1
    return twin


def _nested_copy(value: Any) -> Any:
    if not isinstance(value, dict):
        return value.copy() if isinstance(value, list) else value
    result = copy.copy(value)
    result.update({key: _nested_copy(part) for key, part in value.items()})
    return result
