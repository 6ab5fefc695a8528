"""Elastic Weight Consolidation (Kirkpatrick et al., 2017), and its online form (Schwarz et al.)."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn

from fastcl._checks import check_choice, checked_non_negative, count_or_none
from fastcl._model.batch_format import BatchFormat
from fastcl._model.batches import Batch, Samples, first_two, require_samples
from fastcl._model.losses import Loss
from fastcl._model.outputs import checked_outputs
from fastcl._model.parameters import ByName, cloned, copy_of
from fastcl._ranks import Ranks
from fastcl.strategies._fisher.objectives import MOST_PASSES, model_labels, true_labels
from fastcl.strategies._fisher.progress import Progress
from fastcl.strategies._fisher.total import MakeObjectives, sum_squared_gradients
from fastcl.strategies._memory.pieces import measured
from fastcl.strategies._memory.task import TaskMemory
from fastcl.strategies._quadratic import QuadraticPenalty
from fastcl.strategies.base import Options, Strategy

ESTIMATES = ("exact", "empirical", "predicted", "sampled")
# Under strength="auto". The mean was chosen on validation data. The limit keeps SGD stable at any
# rate below 1, which the few largest entries of a Fisher would not.
_MEAN_IMPORTANCE, _MOST_IMPORTANCE = 0.03, 1.0


class EWC(Strategy):
    """Penalises `strength / 2 * sum F (theta - anchor)^2` for each past task.

    F is the mean over the task's samples of the squared gradient of the log-likelihood.

    From "Overcoming Catastrophic Forgetting in Neural Networks" (Kirkpatrick et al., 2017).

    Args:
        model: The network to protect.
        strength: Weight of the penalty. A good one can lie anywhere from 1 to a million, since the
            size of F depends on the model and on how sure it is. `"auto"` instead scales each
            task's F to a mean of 0.03, and holds every importance to at most 1.
        fisher: Which label's likelihood. `"exact"` averages over all under the model, at one
            backward pass per output; `"predicted"` takes the likeliest and `"sampled"` draws one.
            `"empirical"` takes the true label through `loss`, so it suits any output.
        decay: Makes it online: one anchor, and `F = F_new + decay * F_old`.
        max_samples: Estimates F on a uniform sample of this size, not on the whole task.
        likelihood: `"categorical"` for softmax logits, `"bernoulli"` for sigmoid logits, or
            `"gaussian"` for regression with variance 1. By default it is inferred from the loss.
        progress: Shows a progress bar in `end_task`.
        options: The keywords of `Strategy`, such as `forward`, `loss` and `seed`.

    Example:
        >>> import torch
        >>> model, batch = torch.nn.Linear(4, 3), (torch.randn(8, 4), torch.arange(8) % 3)
        >>> strategy = EWC(model, strength="auto")
        >>> loss = strategy.step(batch, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> strategy.end_task([batch])
        >>> list(strategy.importance)
        ['weight', 'bias']
    """

    def __init__(
        self,
        model: nn.Module,
        strength: float | Literal["auto"] = 10.0,
        fisher: str = "exact",
        decay: float | None = None,
        max_samples: int | None = None,
        likelihood: str | None = None,
        progress: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, **options)
        check_choice("fisher", fisher, ESTIMATES)
        self.strength = (
            strength if strength == "auto" else checked_non_negative("strength", strength)
        )
        self.fisher = fisher
        self.bound_model.replays_loss = fisher == "empirical"
        self.batch_format = BatchFormat(likelihood=likelihood)
        self.decay = None if decay is None else checked_non_negative("decay", decay)
        if self.decay is not None and self.decay > 1:
            raise ValueError(f"decay must be in 0..1 or None, got {decay}")
        self.max_samples = count_or_none("max_samples", max_samples)
        self.progress = progress
        # The sum of all tasks' penalties is one square per weight plus a constant, so time and
        # memory do not grow with the number of tasks.
        self._quadratic = QuadraticPenalty({}, {})
        self._constant = 0.0

    @property
    def importance(self) -> ByName:
        """F by parameter name, summed over tasks. Parameters where it is zero are left out."""
        self.named_parameters()  # Follows any renaming.
        return cloned(self._quadratic.importance)

    def penalty(self, batch: Batch) -> Tensor:
        zero = super().penalty(batch)
        if not self.strength:
            return zero
        half = 0.5 if isinstance(self.strength, str) else self.strength / 2
        shards = self.bound_model.shards
        start = zero + half * self._constant / shards.size
        return shards.total(self._quadratic.value(self._protected_parameters(), half, start))

    def _consolidate(self, loader: Iterable[Batch], generator: torch.Generator) -> None:
        old = list(self._quadratic.terms(self._protected_parameters()))  # Any refusal comes early.
        importance, parameters = self._fisher(loader, generator), self._protected_parameters()
        if self.strength == "auto":
            _normalise(importance, self.bound_model.shards)
        anchor = {name: copy_of(parameters[name]) for name in importance}
        constant, shards = self._constant, self.bound_model.shards
        for name, parameter, old_importance, old_anchor in old:
            new, here = importance.get(name, 0), copy_of(parameter)
            if self.decay is not None:
                importance[name], anchor[name] = new + self.decay * old_importance, here
                continue
            importance[name] = new + old_importance
            old_share = torch.where(old_importance > 0, old_importance / importance[name], 0)
            anchor[name] = torch.lerp(here, old_anchor, old_share)
            constant += float(shards.total((new * old_share * (here - old_anchor).square()).sum()))
        if self.strength == "auto":
            importance = {
                name: value.clamp_(max=_MOST_IMPORTANCE) for name, value in importance.items()
            }
        self._quadratic, self._constant = QuadraticPenalty.of(importance, anchor, shards), constant

    def _fisher(self, loader: Iterable[Batch], generator: torch.Generator) -> ByName:
        ranks, batches = self.bound_model.ranks, self.bound_model.cut_each(loader, "EWC")
        sizes: list[int] = []
        batches, length = measured(batches, sizes), _length_of(loader)
        if self.max_samples:
            chunks = self._sampled(batches, self.max_samples, generator)
            batches, length = iter(chunks), len(chunks)
        placed = map(self.bound_model.place_samples, batches)
        remedy = "pass a lower max_samples" if self.max_samples else "pass max_samples=500"
        remedy += ' or fisher="sampled"' if self.fisher == "exact" else ""
        with Progress("EWC's Fisher", remedy, length, self.progress and not ranks.rank) as progress:
            totals, rank_count = ranks.together(
                lambda: sum_squared_gradients(
                    self.bound_model, *self._objectives(placed, generator), progress.advance
                )
            )
        count = sum(ranks.gather(rank_count))
        require_samples(sum(ranks.gather(len(sizes))))
        if not count:
            raise ValueError(
                "EWC needs each sample's loss alone, and none has one: all labels are ignored, or "
                "the loss is contrastive. For such a loss use Replay, GEM, SI or LwF"
            )
        for name, total in totals.items():
            if not self.bound_model.replicas.add_up(total).div_(count).isfinite().all():
                raise ValueError(
                    f"the Fisher of {name} is not finite; check the data, and if training "
                    "diverged, lower the strength or the learning rate"
                )
        return totals

    def _sampled(
        self, batches: Iterator[Samples], count: int, generator: torch.Generator
    ) -> list[Samples]:
        """In batches no larger than the loader's, which are known to fit."""
        sizes, ranks = [1], self.bound_model.ranks
        sample = TaskMemory.sample(measured(batches, sizes), count, generator, ranks)
        return self.bound_model.in_chunks(sample.groups, max(sizes), None)

    def _objectives(
        self, batches: Iterator[Samples], generator: torch.Generator
    ) -> tuple[MakeObjectives, Iterable[Samples]]:
        """With the batches that are left, from the first that shows the likelihood."""
        for samples in batches if self.fisher != "empirical" else ():
            loss = self.bound_model.loss_for(samples.batch)
            # A vocabulary's logits are costly, and two texts will usually do.
            few = [first_two(samples.batch)] if loss.may_span_vocabulary else []
            for batch in [*few, samples.batch]:
                with torch.no_grad(), self.bound_model.extra_pass():
                    output = checked_outputs(
                        self.bound_model.run(batch), f'EWC with fisher="{self.fisher}"'
                    )
                if likelihood := self.bound_model.likelihood(output, batch, "EWC"):
                    estimate = self._estimate_for(output, loss)
                    objectives = partial(model_labels, estimate, likelihood, loss, generator)
                    return objectives, itertools.chain([samples], batches)
        return partial(true_labels, self.bound_model), batches

    def _estimate_for(self, output: Tensor, loss: Loss) -> str:
        is_on_tokens = loss.may_span_vocabulary and output.ndim > 2
        if self.fisher != "exact" or not is_on_tokens or output[0].numel() <= MOST_PASSES:
            return self.fisher
        self.bound_model.warn_once(
            "estimate",
            f"the exact Fisher would take {output[0].numel():,} backward passes for each text, so "
            'a label is drawn for each token; pass fisher="sampled" to say so yourself',
        )
        return "sampled"

    def _kept_by_name(self) -> list[dict[str, Any]]:
        return [self._quadratic.importance, self._quadratic.anchor]

    def _state(self) -> dict[str, Any]:
        return {**self._quadratic.state(), "constant": self._constant}

    def _load_state(self, state: Mapping[str, Any]) -> None:
        constant = 0.0 + state["constant"]  # A text must fail before anything has changed.
        self._quadratic, self._constant = QuadraticPenalty.from_state(state), constant


def _normalise(fisher: ByName, shards: Ranks) -> None:
    """In place. Dividing first cannot overflow, however small the Fisher is."""
    total = sum(shards.gather(sum(float(value.sum()) for value in fisher.values())))
    count = sum(shards.gather(sum(value.numel() for value in fisher.values())))
    for value in fisher.values() if total else ():
        value.div_(total).mul_(_MEAN_IMPORTANCE * count).clamp_(max=_MOST_IMPORTANCE)


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # A DataLoader over a stream has the method, and raises.
        return None
