"""Finds the loss that a model computes itself from a mapping, as Hugging Face's do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._model.batch_format import BatchFormat
from fastcl._model.batches import IGNORED_LABEL, LABELS, Batch, first_two
from fastcl._model.defaults import default_forward
from fastcl._model.losses import CLASSES, FORMULAS, INEXACT, ModelLoss
from fastcl._model.outputs import UNKNOWN, field_of, logits_of
from fastcl._model.passes import trial_pass
from fastcl._model.probes.trials import Trials

Run = Callable[..., Any]  # on a batch, through the user's `forward` or else a given one


def probe_model_loss(
    model: nn.Module, run: Run, batch: Batch, declared: BatchFormat, trials: Trials
) -> ModelLoss:
    """Tries the model on a batch that is on its device, for the fields that are not declared."""
    batch, formula, shift = first_two(batch), declared.model_loss, declared.label_shift
    unknown = ModelLoss(formula or UNKNOWN, shift or 0)
    if not isinstance(labels := batch.get(LABELS), Tensor) or (formula and shift is not None):
        return unknown
    with trial_pass(model):
        output = run(batch)
        logits, value = logits_of(output), field_of(output, "loss")
        if not isinstance(logits, Tensor):
            return unknown
        is_by_class = not labels.is_floating_point() and logits.numel() > labels.numel()
        is_on_tokens, virtual = is_by_class and logits.ndim > 2, declared.virtual_tokens or 0
        # Virtual tokens come before those of the input, which has one for each label.
        if is_on_tokens and _has_a_token_for_each_label(batch):
            virtual = virtual or max(logits.shape[-2] - labels.shape[-1], 0)
        if shift is None and virtual:  # The first label is then read with or without a shift.
            shift = _closest_shift(logits, value, batch, virtual)
        if shift is None:
            shift = _label_shift(run, batch, trials) if is_on_tokens else 0

    if shift is None and formula not in (None, UNKNOWN):
        message = "nothing shows whether the model shifts its labels; declare label_shift too"
        raise ValueError(message) from trials.cause
    if shift is None:
        return unknown
    if formula or value is None:
        return ModelLoss(formula or (CLASSES if is_by_class else UNKNOWN), shift, virtual)
    for name in [CLASSES] if is_by_class else FORMULAS:
        loss = ModelLoss(name, shift, virtual)
        ours = Trials().attempt(loss, logits.detach(), batch)  # The shapes may not suit it.
        if ours is not None and _are_equal(ours, value, logits.dtype):
            return loss
    fits = is_by_class and logits.shape[:-1].numel() == loss.targets(batch).numel()
    return ModelLoss(INEXACT if fits else UNKNOWN, shift, virtual)


def _closest_shift(logits: Tensor, value: Tensor | None, batch: Batch, virtual: int) -> int | None:
    if value is None:
        return None
    ours = [ModelLoss(CLASSES, shift, virtual)(logits.detach(), batch) for shift in (0, 1)]
    return int(not abs(ours[0] - value) < abs(ours[1] - value))


def _label_shift(run: Run, batch: Batch, trials: Trials) -> int | None:
    """A causal model never reads the first label, whatever its loss. None if that is unclear."""
    labels = batch[LABELS]
    ignored = torch.full_like(labels, IGNORED_LABEL)
    first_alone = ignored.clone()
    first_alone[..., 0] = 0
    without, with_first = (
        field_of(trials.attempt(run, {**batch, LABELS: y}, default_forward), "loss")
        for y in (ignored, first_alone)
    )
    if isinstance(without, Tensor) and isinstance(with_first, Tensor):
        return int(_are_equal(without, with_first, without.dtype))
    # The model takes other arguments, or has no loss to ask.
    if not _has_a_token_for_each_label(batch):
        return 0
    return None if (labels == batch["input_ids"])[labels != IGNORED_LABEL].all() else 0


def _has_a_token_for_each_label(batch: Batch) -> bool:
    tokens = batch.get("input_ids")
    return isinstance(tokens, Tensor) and tokens.shape == batch[LABELS].shape


def _are_equal(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    tolerance = max(1e-5, 4 * torch.finfo(dtype).eps)
    return torch.allclose(first.float(), second.float(), tolerance, 0, equal_nan=True)
