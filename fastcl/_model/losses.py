"""The three kinds of loss: the user's, cross-entropy, and the one that a model computes itself.

Each says what it ignores and how it weighs. The user's is asked by its gradient at a stand-in
output. The model's output would not do: where it is sure and right, the gradient vanishes too.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss, pad

from fastcl._devices import Count, as_count
from fastcl._model.batches import IGNORED_LABEL, LABELS, Batch, Samples
from fastcl._model.checkpointing import outside_checkpoint
from fastcl._model.defaults import check_default_format
from fastcl._model.outputs import (
    CATEGORICAL,
    UNKNOWN,
    Likelihood,
    field_of,
    is_distribution,
    labels_for,
    logits_of,
)
from fastcl._precision import widened, without_autocast

LossFunction = Callable[[Any, Batch], Tensor]
PerSample = tuple[Tensor, int]  # the samples' losses, and how many of them count

_PERIOD = 97


class NoLossError(ValueError):
    """The model returns no loss, and none can be worked out for it."""


class Loss:
    """The mean over a batch, about which nothing is known beforehand."""

    is_default = False  # If so, it is a mean over labels, and `label_count` is exact.
    class_dim = -1  # where its classes usually are
    shows_likelihood = True
    may_span_vocabulary = False

    def __call__(self, output: Any, batch: Batch) -> Tensor:
        raise NotImplementedError

    def label_count(self, samples: Samples) -> Count:
        """What the mean divides by, or if that is not known, the samples."""
        return samples.size

    def counted(self, likelihood: Likelihood, output: Tensor, batch: Batch) -> Tensor | None:
        """Like `likelihood.rows`, and true for the values that it uses. None stands for all."""
        grad = self.gradient_like(output, batch)
        return None if grad is None else likelihood.rows(grad != 0)

    def per_sample(self, output: Any, samples: Samples) -> PerSample | None:
        """Each one's loss as if alone, or None if that takes a pass for each."""
        if samples.size > 1 and not self._follows_from_logits(output, samples.batch):
            return None
        values = []
        for index, row in enumerate([output] if samples.size == 1 else output.split(1)):
            batch = samples.take(slice(index, index + 1)).batch
            if not self.is_empty(value := self(row, batch).reshape(()), row, batch):
                values.append(value)
        return torch.stack(values) if values else torch.zeros(0), len(values)

    def brought_up_to_date(self, batch: Batch, output: Any) -> Batch:
        """A remembered batch, for an output that may have grown since."""
        return batch

    def warning_for(self, batch: Batch) -> str:
        """Why it may not suit these targets, or an empty string."""
        return ""

    def gradient_like(self, output: Tensor, batch: Batch) -> Tensor | None:
        """At a stand-in for `output`. None if the loss cannot be asked, as without labels."""
        try:
            return loss_gradient(self, stand_in(output), batch)
        except Exception:  # The user's loss may raise anything.
            return None

    def is_empty(self, value: Tensor, output: Any, batch: Batch) -> bool:
        """Whether it has this `value` because it ignores the whole batch."""
        if not isinstance(output, Tensor) or value.is_meta or value.abs() > 0:
            return False
        grad = self.gradient_like(output, batch)
        return grad is not None and not grad.any()

    def unless_empty(self, value: Tensor, output: Any, batch: Batch) -> Tensor:
        """Zero where `is_empty`, and else `value`. An accelerator decides that without the host."""
        if value.is_cpu or not isinstance(output, Tensor):
            return value.new_zeros(()) if self.is_empty(value, output, batch) else value
        if (grad := self.gradient_like(output, batch)) is None:
            return value
        counts = (value.abs() > 0) | grad.any()
        if output.requires_grad:  # A loss of 0 / 0 sends back NaN, even for no incoming gradient.
            output.register_hook(lambda incoming: incoming.where(counts, 0))
        return value.where(counts, 0)

    def _follows_from_logits(self, output: Any, batch: Batch) -> bool:
        """It does not if it only reads the `loss` that the model has put beside them."""
        if not isinstance(output, Tensor) or not hasattr(output, "loss"):
            return isinstance(output, Tensor)
        return self.gradient_like(output, batch) is not None


@dataclasses.dataclass
class UserLoss(Loss):
    function: LossFunction

    def __call__(self, output: Any, batch: Batch) -> Tensor:
        return self.function(output, batch)


class CrossEntropy(Loss):
    """The default for `(*inputs, target)`."""

    is_default, class_dim = True, 1
    shows_likelihood = False  # A loop that computes its loss itself leaves ours at this default.

    def __call__(self, output: Any, batch: Batch) -> Tensor:
        check_default_format(batch, "loss=lambda output, batch: mean_loss")
        output, target = logits_of(output), batch[-1]
        if not isinstance(output, Tensor):
            raise TypeError(
                f"the model must return logits, got {type(output).__name__}; "
                "pass forward=lambda model, batch: logits"
            )
        # Cross-entropy would be zero over one output, and take a vector for one sample's classes.
        is_soft = isinstance(target, Tensor) and target.is_floating_point()
        if is_soft and output.shape[1:2] in ((), (1,)):
            raise ValueError(
                f"the default loss is cross-entropy, and the output {list(output.shape)} has no "
                "classes; pass loss=lambda output, batch: mean_loss"
            )
        return cross_entropy(output, target)

    def label_count(self, samples: Samples) -> Count:
        target = samples.batch[-1] if isinstance(samples.batch, (tuple, list)) else None
        if not isinstance(target, Tensor) or (target.is_floating_point() and target.ndim < 2):
            return samples.size
        if target.is_floating_point():
            return target.numel() // max(target.shape[1], 1)
        return as_count((target != IGNORED_LABEL).sum())

    def counted(self, likelihood: Likelihood, output: Tensor, batch: Batch) -> Tensor | None:
        has_classes = likelihood.kind == CATEGORICAL
        labels = labels_for(output, batch, likelihood.dim) if has_classes else None
        return None if labels is None else (labels != IGNORED_LABEL)[..., None]

    def per_sample(self, output: Any, samples: Samples) -> PerSample | None:
        if samples.size == 1 or not isinstance(output, Tensor) or output.ndim != 2:
            return super().per_sample(output, samples)
        losses = cross_entropy(widened(output), samples.batch[-1], reduction="none")
        return losses, int(self.label_count(samples))

    def brought_up_to_date(self, batch: Batch, output: Any) -> Batch:
        """New classes have no share in an old soft label, as they have none in a hard one."""
        target, logits = batch[-1] if isinstance(batch, (tuple, list)) else None, logits_of(output)
        if not isinstance(target, Tensor) or not isinstance(logits, Tensor):
            return batch
        if not 1 < target.ndim == logits.ndim or target.shape[1] >= logits.shape[1]:
            return batch
        widths = (0, 0) * (target.ndim - 2) + (0, logits.shape[1] - target.shape[1])
        return (*batch[:-1], pad(target, widths)) if target.is_floating_point() else batch

    def warning_for(self, batch: Batch) -> str:
        if not batch[-1].is_floating_point() or is_distribution(batch[-1], 1):
            return ""
        return (
            "the default loss is cross-entropy, and these targets are neither classes nor "
            "their probabilities; for several labels or a regression, pass loss="
        )


def _classes(logits: Tensor, labels: Tensor) -> Tensor:
    rows = logits.reshape(-1, logits.shape[-1])
    return cross_entropy(
        rows, labels.view_as(rows) if labels.is_floating_point() else labels.flatten()
    )


CLASSES, INEXACT = "cross_entropy", "inexact_cross_entropy"
FORMULAS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": lambda logits, labels: mse_loss(logits, labels.view_as(logits)),
    "binary_cross_entropy": lambda logits, labels: binary_cross_entropy_with_logits(
        logits, labels.view_as(logits).to(logits)
    ),
    CLASSES: _classes,
    INEXACT: _classes,
}


@dataclasses.dataclass
class ModelLoss(Loss):
    """The default for a mapping: the output's `loss`, or on bare logits the model's formula.

    Strategies need that formula to learn which positions count, and what the outputs mean.
    """

    formula: str
    label_shift: int
    virtual_tokens: int = 0

    is_default = may_span_vocabulary = True

    def __call__(self, output: Any, batch: Batch) -> Tensor:
        if (value := field_of(output, "loss")) is not None:
            return value
        if LABELS not in batch or self.formula == UNKNOWN:
            cause = (
                "so nothing shows what its labels mean, or whether to shift them"
                if LABELS in batch
                else f'and the batch has no "{LABELS}" among {", ".join(map(str, batch))}'
            )
            raise NoLossError(
                f"the model returns no loss, {cause}; pass loss=lambda output, batch: mean_loss"
            )
        return FORMULAS[self.formula](widened(logits_of(output)), self.targets(batch))

    @property
    def is_exact(self) -> bool:
        """Whether the formula gives the model's own value."""
        return self.formula not in (UNKNOWN, INEXACT)

    def targets(self, batch: Batch) -> Tensor:
        """What each position of the logits should predict."""
        labels = batch[LABELS]
        if self.virtual_tokens:
            labels = pad(labels, (self.virtual_tokens, 0), value=IGNORED_LABEL)
        return pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL) if self.label_shift else labels

    def label_count(self, samples: Samples) -> Count:
        labelled = self._labelled(samples.batch)
        return samples.size if labelled is None else as_count(labelled.sum())

    def counted(self, likelihood: Likelihood, output: Tensor, batch: Batch) -> Tensor | None:
        if (labelled := self._labelled(batch)) is None:
            return super().counted(likelihood, output, batch)
        return labelled.reshape(*likelihood.rows(output).shape[:-1], 1)

    def _labelled(self, batch: Batch) -> Tensor | None:
        """The positions that have a class, or None if the targets are no classes."""
        has_classes = self.formula in (CLASSES, INEXACT) and LABELS in batch
        if not has_classes or batch[LABELS].is_floating_point():
            return None
        return self.targets(batch) != IGNORED_LABEL

    def _follows_from_logits(self, output: Any, batch: Batch) -> bool:
        return isinstance(output, Tensor) and (self.is_exact or not hasattr(output, "loss"))


def stand_in(output: Tensor) -> Tensor:
    """Uneven values in 0.1..0.9, which any loss accepts, as logits or as probabilities."""
    dtype = torch.promote_types(output.dtype, torch.float32)
    cycle = torch.arange(1, _PERIOD + 1, dtype=dtype, device=output.device).mul(0.618034).frac()
    values = (0.1 + 0.8 * cycle).repeat(output.numel() // _PERIOD + 1)
    return values[: output.numel()].view(output.shape)


def loss_gradient(loss: Loss, at: Tensor, batch: Batch, create_graph: bool = False) -> Tensor:
    """With 0 for NaN."""
    with torch.enable_grad(), without_autocast(at.device), outside_checkpoint():
        value = loss(at.requires_grad_().clone(), batch)  # The loss may work in place.
        (grad,) = torch.autograd.grad(value.sum(), at, create_graph=create_graph)
    return grad if create_graph else grad.nan_to_num(0, 0, 0)
