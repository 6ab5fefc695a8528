"""For each estimate of the Fisher, the functions of the output whose gradients are squared."""

from typing import Any

import torch
from torch import Tensor

from fastcl._model.batches import Samples
from fastcl._model.bound import BoundModel
from fastcl._model.losses import Loss
from fastcl._model.outputs import CATEGORICAL, GAUSSIAN, Likelihood, logits_of
from fastcl._precision import widened
from fastcl.strategies._fisher.total import Objectives

MOST_PASSES = 10_000  # per sample, for the exact Fisher over tokens or pixels

_Weighted = tuple[Tensor, Tensor]


def true_labels(model: BoundModel, output: Any, samples: Samples) -> tuple[Objectives, int] | None:
    """Each sample's loss as if alone: a batch's mean may weight its samples unequally."""
    if model.trainer_loss is None:
        with model.precision.in_force(model.module):
            found = model.loss_for(samples.batch).per_sample(output, samples)
    else:
        found = None if samples.size > 1 else (model.replayed(samples.batch)[0][None], 1)
    return found and ([(found[0], torch.ones_like(found[0]))], found[1])


def model_labels(
    estimate: str,
    likelihood: Likelihood,
    loss: Loss,
    generator: torch.Generator,
    output: Any,
    samples: Samples,
) -> tuple[Objectives, int]:
    """Labels from the model's own distribution. A sample's log-likelihood sums its positions'."""
    output = logits_of(output)
    if output.ndim < 1 + (likelihood.dim is not None):
        output = output[None]  # The model has squeezed a lone sample.
    rows = likelihood.rows(widened(output))
    counted = loss.counted(likelihood, output, samples.batch)
    counted = torch.ones_like(rows[..., :1], dtype=torch.bool) if counted is None else counted
    if likelihood.kind == CATEGORICAL:
        counted = counted.any(-1, keepdim=True)
    # [B, positions, C]. Several samples come only with outputs that have them first.
    rows, counted = (part.reshape(samples.size, -1, part.shape[-1]) for part in (rows, counted))
    make = {CATEGORICAL: _categorical, GAUSSIAN: _gaussian}.get(likelihood.kind, _bernoulli)
    values, weights = make(estimate, generator, rows.where(counted, 0))
    weights, count = weights.mul_(counted), int(counted.flatten(1).any(1).sum())
    if estimate != "exact":
        return [(values, weights)], count

    used = weights.any(0).nonzero()
    if rows.shape[1] > 1 and len(used) > MOST_PASSES:
        raise ValueError(
            f'fisher="exact" would take {len(used):,} backward passes for each sample of the '
            f'outputs {list(output.shape)}; fisher="sampled" estimates the same with one'
        )
    return [(values[:, at, c], weights[:, at, c]) for at, c in used.tolist()], count


# The gradient of each log-likelihood, at its logits or its prediction, is the label less its mean.


def _categorical(estimate: str, generator: torch.Generator, rows: Tensor) -> _Weighted:
    probs = rows.detach().softmax(-1)
    if estimate == "exact":
        return rows.log_softmax(-1), probs.sqrt()  # Squared, a weight is its label's probability.
    if estimate == "predicted":
        labels = probs.argmax(-1, keepdim=True)
    else:
        draws = torch.rand(*probs.shape[:-1], 1, generator=generator, device="cpu")
        bounds = probs.cumsum(-1)
        labels = torch.searchsorted(bounds, draws.to(bounds) * bounds[..., -1:], right=True)
    labels = labels.clamp(max=probs.shape[-1] - 1)
    return rows, probs.neg_().scatter_add_(-1, labels, probs.new_ones(labels.shape))


def _bernoulli(estimate: str, generator: torch.Generator, rows: Tensor) -> _Weighted:
    on, off = rows.detach().sigmoid(), (-rows.detach()).sigmoid()
    if estimate == "exact":
        return rows, (on * off).sqrt()
    if estimate == "predicted":
        return rows, torch.where(on > 0.5, off, -on)
    draws = torch.rand(rows.shape, generator=generator, device="cpu").to(on)
    return rows, torch.where(on > draws, off, -on)


def _gaussian(estimate: str, generator: torch.Generator, rows: Tensor) -> _Weighted:
    if estimate == "predicted":
        raise ValueError('fisher="predicted" is zero for a regression; use "exact" or "sampled"')
    if estimate == "exact":
        return rows, torch.ones_like(rows)
    return rows, torch.randn(rows.shape, generator=generator, device="cpu").to(rows)
