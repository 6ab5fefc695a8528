"""Decides what a memory keeps of a batch: its samples if they stand alone, and else all of it."""

import contextlib
from collections.abc import Mapping

from fastcl._model.batches import Batch, Collate, Samples, holds_objects, structure_of
from fastcl._model.bound import BoundModel
from fastcl._model.losses import ModelLoss
from fastcl._model.outputs import field_of
from fastcl._model.passes import trial_pass
from fastcl._model.probes.batch_dims import NoCutError
from fastcl._model.probes.loss_weights import is_weighted_mean
from fastcl._model.probes.padding import unpacked_texts
from fastcl._model.probes.trials import Trials
from fastcl._model.whole import NO_CUT, as_item
from fastcl._precision import FLOATS


def items_in(model: BoundModel, batch: Batch, collate: Collate | None) -> list[Samples]:
    if model.declared.sample_dims != NO_CUT and not holds_objects(batch):
        parts = [_regroupable(model, part, collate) for part in unpacked_texts(batch)]
        cut = [part for part in parts if part is not None]
        if len(cut) == len(parts):
            return cut
    if collate is not None:
        raise ValueError(
            "collate= joins single samples, and these batches cannot be cut into samples, so "
            "they are kept whole; leave it out, or name the samples' dimension with batch_dim="
        )
    if model.format_of(batch).sample_dims != NO_CUT:
        _check_runs_whole(model, batch)
        model.record(batch, sample_dims=NO_CUT)
    return [as_item(batch)]


def _regroupable(model: BoundModel, batch: Batch, collate: Collate | None) -> Samples | None:
    """The samples, if a new batch of them has the loss that training would give them."""
    structure, dims = structure_of(batch), model.format_of(batch).sample_dims
    if dims == NO_CUT:
        return None
    if collate or model.declared.sample_dims is not None:  # The user has said so.
        with contextlib.suppress(NoCutError):
            return model.cut_if_confirmed(batch, for_any_batch=False)
        return None
    if model.trainer_loss is not None:
        return None
    if structure in model.regrouped and isinstance(dims, Mapping):
        known = Samples.along(batch, dims)
        if known is not None:
            return known

    samples = Trials().attempt(model.cut_if_confirmed, batch, True)
    splits = samples is not None and _loss_splits(model, samples)
    if splits:
        model.regrouped.add(structure)
    return None if splits is False else samples


def _loss_splits(model: BoundModel, samples: Samples) -> bool | None:
    """None if this batch shows nothing."""
    if not samples.size:
        return None
    placed = model.place_samples(samples, FLOATS)
    loss = model.loss_for(placed.batch)
    with trial_pass(model.module):
        if not loss.is_default:
            return is_weighted_mean(loss, placed, model.run)
        if not isinstance(loss, ModelLoss) or loss.is_exact:
            return True
        # A method that needs no labels may be given none, and then nothing is to be weighed.
        return field_of(model.run(placed.batch), "loss") is None


def _check_runs_whole(model: BoundModel, batch: Batch) -> None:
    """Raises the model's own error, which must not wait until the data is gone."""
    has_loss = model.trainer_loss is not None or not model.loss.is_default
    use, placed = model.replayed if has_loss else model.run, model.place(batch, FLOATS)
    try:
        with trial_pass(model.module, "own"):
            use(placed)
    except Exception:
        if model.module.training:
            raise
        with trial_pass(model.module, "train"):  # A detector has a loss only while it trains.
            use(placed)
