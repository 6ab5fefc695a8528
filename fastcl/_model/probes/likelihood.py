"""Infers what distribution a model's outputs describe, from its loss or else from its targets."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from fastcl._model.batch_format import BatchFormat
from fastcl._model.batches import Batch, leaves
from fastcl._model.checkpointing import outside_checkpoint
from fastcl._model.losses import Loss, loss_gradient, stand_in
from fastcl._model.outputs import (
    BERNOULLI,
    CATEGORICAL,
    GAUSSIAN,
    UNKNOWN,
    Likelihood,
    is_distribution,
    labels_for,
    targets_in,
)
from fastcl._model.probes.trials import Trials

_ADVICE = (
    'pass likelihood="categorical" for softmax logits, "bernoulli" for sigmoid logits, or '
    '"gaussian" for regression. For a sigmoid or a softmax, forward must return its logits'
)


def infer_likelihood(
    output: Tensor, batch: Batch, loss: Loss, known: BatchFormat, trials: Trials
) -> Likelihood | None:
    """With the fields that are `known` as they are. None if the loss ignores this whole batch."""
    dim = None if known.class_dim == "none" else known.class_dim
    if known.likelihood and known.class_dim:
        return Likelihood(known.likelihood, dim)
    found = _infer(output.detach(), batch, loss, known.likelihood, trials)
    return dataclasses.replace(found, dim=dim) if found and known.class_dim else found


def checked_likelihood(found: Likelihood, method: str, output: Tensor, trials: Trials) -> str:
    """Raises if it is unknown, and returns a warning if it is a guess."""
    subject = f"{method} cannot tell from the loss what the outputs {list(output.shape)} are"
    if found.kind == UNKNOWN:
        raise ValueError(f"{subject}; {_ADVICE}") from trials.cause
    return f"{subject}, and takes them for softmax logits; {_ADVICE}" if found.is_guess else ""


def _infer(
    output: Tensor, batch: Batch, loss: Loss, given: str | None, trials: Trials
) -> Likelihood | None:
    def gradient_at(at: Tensor) -> Tensor | None:
        return trials.attempt(loss_gradient, loss, at, batch)

    dims = [loss.class_dim, -loss.class_dim][: output.ndim - 1]
    dims = [dim for dim in dims if output.shape[dim] > 1]
    grad = gradient_at(stand_in(output)) if loss.shows_likelihood else None
    if grad is not None and not grad.any():
        return None

    if given in (None, CATEGORICAL):
        for dim in dims:
            if _is_normalised(output, dim) or _has_softmax(gradient_at, grad, dim):
                return Likelihood(CATEGORICAL, dim)
        if grad is None or given:
            return _from_targets(output, batch, dims, given)
    kind = given or trials.attempt(_from_curvature, loss, output, batch) or UNKNOWN
    return Likelihood(kind, _output_dim(output, batch))


def _is_normalised(output: Tensor, dim: int) -> bool:
    """Log-probabilities are logits too, though their loss has no softmax."""
    return not output.is_meta and bool(output.float().logsumexp(dim).abs().max() < 1e-4)


def _has_softmax(
    gradient_at: Callable[[Tensor], Tensor | None], grad: Tensor | None, dim: int
) -> bool:
    """Then adding a constant to the logits changes nothing, but for a small extra term."""
    if grad is None or grad.sum(dim).abs().sum() > 0.02 * grad.abs().sum():
        return False
    shifted = gradient_at(stand_in(grad) + 3)
    return shifted is not None and bool((shifted - grad).abs().sum() <= 0.05 * grad.abs().sum())


def _from_curvature(loss: Loss, output: Tensor, batch: Batch) -> str | None:
    """For any target, a squared error curves alike everywhere, and a sigmoid's by p (1 - p)."""
    points = [stand_in(output), 1 - stand_in(output) / 10]
    with torch.enable_grad(), outside_checkpoint():
        sums = [loss_gradient(loss, at, batch, create_graph=True).sum() for at in points]
    first, second = (grad.nan_to_num() for grad in torch.autograd.grad(sums, points))
    variances = [at.detach().sigmoid() * (-at.detach()).sigmoid() for at in points]
    for kind, ratio in ((GAUSSIAN, 1), (BERNOULLI, variances[1] / variances[0])):
        if (first * ratio - second).abs().sum() < 1e-3 * second.sum():
            return kind
    return None


def _from_targets(output: Tensor, batch: Batch, dims: list[int], given: str | None) -> Likelihood:
    labelled = [dim for dim in dims if labels_for(output, batch, dim) is not None]
    alike = [target for target in targets_in(batch) if target.shape == output.shape]
    soft = [dim for dim in dims for target in alike if is_distribution(target, dim)]
    if given and not dims:
        raise ValueError(f'likelihood="categorical" needs two classes, got {list(output.shape)}')
    if not given and (not dims or (alike and not labelled and not soft)):
        return Likelihood(UNKNOWN, _output_dim(output, batch))
    is_clear = bool(given or soft or (labelled and not alike))
    return Likelihood(CATEGORICAL, [*soft, *labelled, *dims][0], is_guess=not is_clear)


def _output_dim(output: Tensor, batch: Batch) -> int | None:
    """For outputs that are independent. The dimensions that follow an input count positions."""
    inputs = batch[:-1] if isinstance(batch, (tuple, list)) else batch
    tensors, n = [leaf for _, leaf in leaves(inputs) if isinstance(leaf, Tensor)], output.ndim
    if n == 1 or any(
        x.shape[:n] == output.shape and (x.ndim > n or not x.is_floating_point()) for x in tensors
    ):
        return None
    has_channels = n > 3 or any(
        x.shape[2:] == output.shape[2:] and x.shape[1] != output.shape[1]
        for x in tensors
        if x.ndim == n
    )
    return 1 if has_channels else -1
