"""Elastic Weight Consolidation (Kirkpatrick et al., 2017), and its online form (Schwarz et al.)."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from fastcl._batches import Batch, Samples, default_loss, require_samples
from fastcl._checks import check_choice, checked_count, checked_non_negative
from fastcl._precision import widened
from fastcl.strategies._fisher import Objectives, sum_squared_gradients
from fastcl.strategies._memory import TaskMemory, in_chunks
from fastcl.strategies._parameters import ByName, cloned, copy_of
from fastcl.strategies._quadratic import QuadraticPenalty
from fastcl.strategies.base import Options, Strategy

ESTIMATES = ("exact", "empirical", "predicted", "sampled")


class EWC(Strategy):
    """Penalises `strength / 2 * sum F (theta - anchor)^2` for each past task.

    F is the mean over the task's samples of the squared gradient of the log-likelihood.

    Args:
        strength: Weight of the penalty.
        fisher: Which label's likelihood. `"exact"` averages over all under the model, at one
            backward pass per class; `"predicted"` takes the likeliest and `"sampled"` draws one.
            `"empirical"` takes the true label through `loss`, so it also suits regression.
        decay: Makes it online: one anchor, and `F = F_new + decay * F_old`.
        max_samples: Estimates F on a uniform sample of this size, not on the whole task.
    """

    def __init__(
        self,
        model: nn.Module,
        strength: float = 10.0,
        fisher: str = "exact",
        decay: float | None = None,
        *,
        max_samples: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, **options)
        check_choice("fisher", fisher, ESTIMATES)
        self.strength = checked_non_negative("strength", strength)
        self.fisher = fisher
        self.decay = None if decay is None else checked_non_negative("decay", decay)
        if self.decay is not None and self.decay > 1:
            raise ValueError(f"decay must be in 0..1 or None, got {decay}")
        self.max_samples = (
            None if max_samples is None else checked_count("max_samples", max_samples)
        )
        # The sum of all tasks' penalties is one square per weight plus a constant, so time and
        # memory do not grow with the number of tasks.
        self._quadratic = QuadraticPenalty({}, {})
        self._constant = 0.0

    @property
    def importance(self) -> ByName:
        """F by parameter name, summed over tasks. Parameters where it is zero are left out."""
        return cloned(self._quadratic.importance)

    def penalty(self, batch: Batch) -> Tensor:
        zero = super().penalty(batch)
        if not self.strength:
            return zero
        return self.strength / 2 * (self._quadratic.value(self._module, zero) + self._constant)

    def _consolidate(self, loader: Iterable[Batch], generator: torch.Generator) -> None:
        old = list(self._quadratic.terms(self._module))  # A shrunken parameter fails early.
        importance, parameters = self._fisher(loader, generator), self._parameters()
        anchor = {name: copy_of(parameters[name]) for name in importance}
        constant = self._constant
        for name, parameter, old_importance, old_anchor in old:
            new, here = importance.get(name, 0), copy_of(parameter)
            if self.decay is not None:
                importance[name], anchor[name] = new + self.decay * old_importance, here
                continue
            importance[name] = new + old_importance
            old_share = torch.where(old_importance > 0, old_importance / importance[name], 0)
            anchor[name] = torch.lerp(here, old_anchor, old_share)
            constant += float((new * old_share * (here - old_anchor).square()).sum())
        self._quadratic, self._constant = QuadraticPenalty(importance, anchor), constant

    def _fisher(self, loader: Iterable[Batch], generator: torch.Generator) -> ByName:
        ranks, objectives = self._ranks, partial(self._objectives, generator)
        if self.max_samples:
            sample = TaskMemory.sample(loader, self.max_samples, generator, ranks)
            loader = [chunk.batch for chunk in in_chunks(sample.groups, 256, None)]
        totals, own_count = ranks.together(
            lambda: sum_squared_gradients(self._module, self._forward, objectives, loader)
        )
        count = sum(ranks.gather(own_count))
        require_samples(count)
        for name, total in totals.items():
            if not ranks.add_up(total).div_(count).isfinite().all():
                raise ValueError(
                    f"the Fisher of {name} is not finite; check the data, and if training "
                    "diverged, lower the strength or the learning rate"
                )
        return totals

    def _objectives(self, generator: torch.Generator, output: Any, samples: Samples) -> Objectives:
        if self.fisher == "empirical":
            losses = self._sample_losses(output, samples)
            yield losses, torch.ones_like(losses)
            return
        log_probs = self._log_probabilities(output)
        probs, classes = log_probs.detach().exp(), log_probs.shape[-1]
        if self.fisher == "exact":
            # Squared, each weight becomes the label's probability.
            for label in probs.any(0).nonzero()[:, 0].tolist():
                yield log_probs[:, label], probs[:, label].sqrt()
            return
        if self.fisher == "predicted":
            labels = probs.argmax(-1, keepdim=True)
        else:
            draws = torch.rand(*probs.shape[:-1], 1, generator=generator, device="cpu")
            bounds = probs.cumsum(-1)
            labels = (bounds <= draws.to(bounds) * bounds[..., -1:]).sum(-1, keepdim=True)
        chosen = log_probs.gather(-1, labels.clamp(max=classes - 1))
        yield chosen, torch.ones_like(chosen)

    def _log_probabilities(self, output: Any) -> Tensor:
        is_logits = isinstance(output, Tensor) and output.ndim >= 2
        if is_logits:
            output = self._classes_last(output)
        if not is_logits or output.shape[-1] < 2 or (self.fisher == "exact" and output.ndim > 2):
            found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(
                f'fisher="{self.fisher}" needs logits [B, C] with C >= 2, got {found}; '
                'fisher="empirical" works with any output and loss'
            )
        return widened(output).log_softmax(-1)

    def _sample_losses(self, output: Any, samples: Samples) -> Tensor:
        """Each sample's loss as if alone: a batch's mean may weight its samples unequally."""
        if samples.size == 1:
            return self._loss_of(output, samples.batch)
        if self._loss is default_loss and output.ndim == 2:
            return nn.functional.cross_entropy(output, samples.batch[-1], reduction="none")
        rows = enumerate(output.split(1))
        return torch.stack(
            [self._loss_of(row, samples.take(slice(i, i + 1)).batch) for i, row in rows]
        )

    def _state(self) -> dict[str, Any]:
        return {**self._quadratic.state(), "constant": self._constant}

    def _load_state(self, state: Mapping[str, Any]) -> None:
        self._quadratic, self._constant = (
            QuadraticPenalty.from_state(state),
            0.0 + state["constant"],
        )
