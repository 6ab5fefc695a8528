"""Learning without Forgetting (Li and Hoiem, 2017)."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastcl._checks import (
    checked_callable,
    checked_non_negative,
    checked_positive,
    count_or_none,
)
from fastcl._model.adapters import Adapters
from fastcl._model.batch_format import BatchFormat
from fastcl._model.batches import Batch, batches_of, require_samples
from fastcl._model.losses import CrossEntropy
from fastcl._model.outputs import (
    BERNOULLI,
    GAUSSIAN,
    LIKELIHOODS,
    Likelihood,
    checked_outputs,
    logits_of,
)
from fastcl._model.parameters import cloned
from fastcl._model.snapshot import Snapshot
from fastcl._precision import widened
from fastcl.strategies.base import Options, Strategy

OldOutputs = Callable[[nn.Module, Batch, int], Tensor]


class LwF(Strategy):
    """Keeps the old outputs, on current inputs, near those of the model as the last task left it.

    The penalty is `strength * temperature^2` times the mean KL divergence from that teacher, over
    the samples, tokens or pixels that the loss does not ignore.

    From "Learning without Forgetting" (Li and Hoiem, 2017).

    Args:
        model: The network to protect.
        strength: Weight of the penalty.
        temperature: Divides the logits of teacher and student, so that unlikely classes count too.
        old_outputs: `old_outputs(model, batch, tasks_done)` gives the logits to keep, for teacher
            and student alike. The default is `forward`, cut to the teacher's width; a model with
            several heads or masked logits needs its own.
        likelihood: `"categorical"` for softmax logits, `"bernoulli"` for sigmoid logits, whose
            divergences are summed, or `"gaussian"` for regression, where the penalty is `strength`
            times half the squared distance. By default it is inferred from the loss.
        options: The keywords of `Strategy`, such as `forward`, `loss` and `seed`.

    Example:
        >>> import torch
        >>> model, batch = torch.nn.Linear(4, 3), (torch.randn(8, 4), torch.arange(8) % 3)
        >>> strategy = LwF(model)
        >>> loss = strategy.step(batch, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> strategy.end_task([batch])
        >>> strategy.penalty(batch).item() < 1e-6  # Nothing has moved yet.
        True
    """

    is_penalty_over_batch = _penalty_reads_batch = True

    def __init__(
        self,
        model: nn.Module,
        strength: float = 1.0,
        temperature: float = 2.0,
        old_outputs: OldOutputs | None = None,
        likelihood: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, **options)
        self.strength = checked_non_negative("strength", strength)
        self.temperature = checked_positive("temperature", temperature)
        self._old_outputs = checked_callable("old_outputs", old_outputs)
        self._teacher = Snapshot({}, self.bound_model.module)
        self._width: int | None = None
        self.batch_format = BatchFormat(likelihood=likelihood)
        self._likelihood: Likelihood | None = None

    def penalty(self, batch: Batch) -> Tensor:
        if not self.tasks_done or not self.strength:
            return super().penalty(batch)
        with self._teacher_adapters().acting(module := self.bound_model.module):
            teacher = self._teacher.run(
                module, lambda: self._logits(batch), self.bound_model.shards
            )
        with self.bound_model.extra_pass():
            student = self._logits(batch)
            # After a state of format 1 or an empty shard, it is inferred from the batch at hand.
            likelihood = self._likelihood = self._likelihood or self._likelihood_on(batch)
            if likelihood is None:
                return super().penalty(batch)
            counted = self._counted(likelihood, student, batch)

        rows = [
            widened(likelihood.rows(logits)[..., : self._width]) for logits in (teacher, student)
        ]
        if counted is None:
            return self.strength * self._divergences(likelihood, *rows).mean()
        divergences = self._divergences(likelihood, *(logits.where(counted, 0) for logits in rows))
        return self.strength * divergences.sum() / counted.sum().clamp(min=1)

    def _teacher_adapters(self) -> Adapters:
        module = self.bound_model.module
        self._adapters = self._teacher.follow_merge(self._adapters or Adapters(module), module)
        return self._adapters

    def _divergences(self, likelihood: Likelihood, teacher: Tensor, student: Tensor) -> Tensor:
        """One for each position."""
        if likelihood.kind == GAUSSIAN:
            return (teacher - student).square().sum(-1) / 2

        def log_probabilities(logits: Tensor) -> Tensor:
            # With -inf in every place, a softmax would be NaN.
            logits = (logits / self.temperature).clamp(min=torch.finfo(logits.dtype).min)
            if likelihood.kind == BERNOULLI:  # A sigmoid is a softmax beside a zero.
                return pad(logits[..., None], (0, 1)).log_softmax(-1).flatten(-2)
            return logits.log_softmax(-1)

        teacher, student = log_probabilities(teacher), log_probabilities(student)
        probs = teacher.exp()
        return self.temperature**2 * (probs * torch.where(probs > 0, teacher - student, 0)).sum(-1)

    def _logits(self, batch: Batch) -> Tensor:
        if self._old_outputs is None:
            return checked_outputs(self.bound_model.run(batch), "LwF")
        old_outputs, tasks = self._old_outputs, max(self.tasks_done, 1)
        logits = self.bound_model.run(batch, lambda model, copy: old_outputs(model, copy, tasks))
        return checked_outputs(logits, "LwF")

    def _counted(self, likelihood: Likelihood, logits: Tensor, batch: Batch) -> Tensor | None:
        """[..., 1]: the positions at which the loss uses any output, be it old or new."""
        output, positions = logits, likelihood.rows(logits).shape[:-1]
        if self._old_outputs is not None:
            if positions == (self.bound_model.size_of(batch),):
                return None  # Whole samples are no padding, and not worth a pass to find.
            with torch.no_grad():
                output = logits_of(self.bound_model.run(batch))
        if not isinstance(output, Tensor) or output.ndim != logits.ndim:
            return None
        counted = self.bound_model.loss_for(batch).counted(likelihood, output, batch)
        is_alike = counted is not None and counted.shape[:-1] == positions
        return counted.any(-1, keepdim=True) if counted is not None and is_alike else None

    @torch.no_grad()
    def _likelihood_on(self, batch: Batch) -> Likelihood | None:
        output = logits_of(self.bound_model.run(batch))
        if self._old_outputs is None or (isinstance(output, Tensor) and output.ndim):
            return self.bound_model.likelihood(checked_outputs(output, "LwF"), batch, "LwF")
        # The loss reads something else than logits, so only the targets can tell.
        return self.bound_model.likelihood(self._logits(batch), batch, "LwF", CrossEntropy())

    def _consolidate(self, loader: Iterable[Batch], generator: torch.Generator) -> None:
        likelihood, width = self.bound_model.ranks.together(lambda: self._survey(loader))
        width = max(self.bound_model.ranks.gather(width))
        require_samples(width)
        self._teacher, self._likelihood = Snapshot.of(self.bound_model.module), likelihood
        self._width = width if self._old_outputs is None else None

    @torch.no_grad()
    def _survey(self, loader: Iterable[Batch]) -> tuple[Likelihood | None, int]:
        """With the width of `forward`: 1 where it is not needed, and 0 if no batch counts."""
        with self.bound_model.extra_pass():
            for batch in map(self.bound_model.place, batches_of(loader)):
                if likelihood := self._likelihood_on(batch):
                    if self._old_outputs is not None:
                        return likelihood, 1
                    return likelihood, likelihood.rows(self._logits(batch)).shape[-1]
        return None, 0

    def _state(self) -> dict[str, Any]:
        if self.tasks_done:
            self._teacher_adapters()
        stored = self._likelihood and [self._likelihood.kind, self._likelihood.dim]
        return {
            "teacher": self._teacher.state(self.bound_model.module),
            "width": self._width,
            "likelihood": stored,
        }

    def _load_state(self, state: Mapping[str, Any]) -> None:
        width = count_or_none("width", state["width"])
        stored = state["likelihood"] if state["format"] > 1 else None
        if stored is not None and (len(stored) != 2 or stored[0] not in LIKELIHOODS):
            raise ValueError(f"state is damaged: its likelihood is {stored!r}")
        self._teacher = Snapshot(cloned(state["teacher"]), self.bound_model.module)
        declared = self.bound_model.declared.likelihood
        self._width, self._likelihood = (
            width,
            stored and Likelihood(declared or stored[0], stored[1]),
        )
