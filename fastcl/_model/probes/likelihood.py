"""Infers what distribution a model's outputs describe, from its loss or else from its targets."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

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


def check_known(found: Likelihood, method: str, output: Tensor, trials: Trials) -> None:
    if found.kind == UNKNOWN:
        raise ValueError(
            f"{method} cannot tell from the loss what the outputs {list(output.shape)} are; "
            f"{_ADVICE}"
        ) from trials.cause


def from_own_loss(output: Tensor) -> Likelihood | None:
    """For logits whose model has put a `loss` beside them, such as CTC, with their graph."""
    loss, view = getattr(output, "loss", None), output.grad_fn
    source, index = view.next_functions[0] if view else (None, 0)
    if not isinstance(loss, Tensor) or source is None or output.ndim < 2:
        return None
    edge = GradientEdge(source, index)  # That loss has read what `output` is a view of.
    (grad,) = torch.autograd.grad(loss, [edge], allow_unused=True)
    for dim in (-1, 1) if grad is not None and grad.any() else ():
        if output.shape[dim] > 1 and _sums_to_zero(grad, dim):
            return Likelihood(CATEGORICAL, dim)
    return None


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
    if grad is None or not _sums_to_zero(grad, dim):
        return False
    shifted = gradient_at(stand_in(grad) + 3)
    return shifted is not None and bool((shifted - grad).abs().sum() <= 0.05 * grad.abs().sum())


def _sums_to_zero(grad: Tensor, dim: int) -> bool:
    return bool(grad.sum(dim).abs().sum() <= 0.02 * grad.abs().sum())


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
    if not (given or soft or (labelled and not alike)):
        return Likelihood(UNKNOWN, _output_dim(output, batch))
    return Likelihood(CATEGORICAL, [*soft, *labelled, *dims][0])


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
