"""Borrows the loss and the batches of a `Trainer`, without a trace on it."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import Trainer

from fastcl._model.batches import Batch
from fastcl._model.bound import BoundModel
from fastcl._model.passes import trial_pass
from fastcl._model.probes.trials import Trials


class LentLoss:
    """Gives the trainer's loss to a strategy that replays a loss, and was given none of its own."""

    def __init__(self, trainer: Any, bound: BoundModel) -> None:
        self._trainer, self._bound, self._batches_seen = trainer, bound, 0
        needs_loss = bound.replays_loss and bound.loss.is_default
        self._is_in_doubt = needs_loss and _is_overridden(trainer, "compute_loss")
        is_changed = trainer.compute_loss_func is not None or trainer.label_smoother is not None
        is_lent = self._is_in_doubt or (needs_loss and is_changed)
        bound.trainer_loss = self._loss_of if is_lent else None

    def review(self, batch: Batch) -> None:
        """A subclass may only add metrics to the model's own loss, as TRL's for SFT does.

        It counts as that loss for as long as the two agree, on batches 1, 2, 4, 8 and so on.
        """
        self._batches_seen += 1
        if not self._is_in_doubt or self._batches_seen.bit_count() > 1:
            return
        bound = self._bound
        bound.trainer_loss = None
        bound.note_precision(is_training=True)
        with bound.collective(), trial_pass(bound.module):
            agrees = bool(Trials().attempt(self._agrees_on, batch))
        if all(bound.ranks.gather(agrees)):
            return
        if bound.ranks.size > 1:  # Ranks replay different numbers of batches.
            raise ValueError(
                f"{type(self._trainer).__name__} has a loss of its own, which may wait for the "
                "other processes and so cannot be replayed; give the strategy that loss as loss="
            )
        bound.trainer_loss, self._is_in_doubt = self._loss_of, False

    def _agrees_on(self, batch: Batch) -> bool:
        theirs, ours = self._bound.run(batch, self._loss_of), self._bound.replayed(batch)[0]
        # With no label, the model's own is NaN, and shows nothing.
        return bool(ours.isnan() | ((theirs - ours).abs() <= 1e-5 * ours.abs()))

    def _loss_of(self, model: nn.Module, batch: Batch) -> Tensor:
        """What the trainer would compute if `batch` were a whole step."""
        twin = _twin_of(self._trainer)
        _, count = Trainer.get_batch_samples(twin, iter([batch]), 1, twin.args.device)
        return twin.compute_loss(model, batch, num_items_in_batch=count).reshape(())


@contextlib.contextmanager
def prepared_once(trainer: Any, inputs: Any, batch: Batch) -> Iterator[None]:
    """`inputs` have become `batch`. A subclass may do real work for that, such as sampling."""
    prepare = trainer._prepare_inputs
    if _is_overridden(trainer, "_prepare_inputs"):
        trainer._prepare_inputs = lambda given: batch if given is inputs else prepare(given)
    try:
        yield
    finally:
        vars(trainer).pop("_prepare_inputs", None)


def as_trained_on(trainer: Any, bound: BoundModel, inputs: Any) -> Batch:
    """What the trainer makes of its loader's `inputs`."""
    if not _is_overridden(trainer, "_prepare_inputs"):
        return inputs
    with bound.extra_pass():
        return _twin_of(trainer)._prepare_inputs(inputs)


def _is_overridden(trainer: Any, method: str) -> bool:
    """By a class other than `Trainer` and ours."""
    owners = (kind for kind in type(trainer).__mro__ if method in vars(kind))
    return any(kind is not Trainer and not kind.__module__.startswith("fastcl.") for kind in owners)


def _twin_of(trainer: Any) -> Any:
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
