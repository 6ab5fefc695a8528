"""Learning without Forgetting (Li and Hoiem, 2017)."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from fastcl._batches import Batch, require_samples, samples_of
from fastcl._checks import checked_callable, checked_count, checked_non_negative, checked_positive
from fastcl._model import extra_pass, placed
from fastcl._precision import widened
from fastcl.strategies._parameters import cloned
from fastcl.strategies._snapshot import Snapshot
from fastcl.strategies.base import Options, Strategy

OldOutputs = Callable[[nn.Module, Batch, int], Tensor]


class LwF(Strategy):
    """Keeps the old outputs, on current inputs, near those of the model as the last task left it.

    The penalty is `strength * temperature^2` times the mean KL divergence from that teacher.

    Args:
        old_outputs: `old_outputs(model, batch, tasks_done)` gives the logits to keep, for teacher
            and student alike. The default is `forward`, cut to the teacher's width; a model with
            several heads or masked logits needs its own.
    """

    def __init__(
        self,
        model: nn.Module,
        strength: float = 1.0,
        temperature: float = 2.0,
        old_outputs: OldOutputs | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, **options)
        self.strength = checked_non_negative("strength", strength)
        self.temperature = checked_positive("temperature", temperature)
        self._old_outputs = checked_callable("old_outputs", old_outputs)
        self._teacher = Snapshot({})
        self._width: int | None = None

    def penalty(self, batch: Batch) -> Tensor:
        if not self.tasks_done or not self.strength:
            return super().penalty(batch)
        teacher = self._teacher.run(self._module, lambda: self._log_probabilities(batch))
        with extra_pass(self._module):
            student = self._log_probabilities(batch)
        probs = teacher.exp()
        divergence = (probs * torch.where(probs > 0, teacher - student, 0)).sum(-1).mean()
        return self.strength * self.temperature**2 * divergence

    def _log_probabilities(self, batch: Batch) -> Tensor:
        logits = (
            widened(self._logits(batch, self.tasks_done)[..., : self._width]) / self.temperature
        )
        # With -inf in every place, a softmax would be NaN.
        return logits.clamp(min=torch.finfo(logits.dtype).min).log_softmax(-1)

    def _logits(self, batch: Batch, tasks_done: int) -> Tensor:
        if self._old_outputs is None:
            return self._classes_last(self._forward(self._module, batch))
        return self._classes_last(self._old_outputs(self._module, batch, tasks_done))

    def _consolidate(self, loader: Iterable[Batch], generator: torch.Generator) -> None:
        width = max(self._ranks.gather(self._ranks.together(lambda: self._width_on(loader))))
        require_samples(width)
        self._teacher = Snapshot.of(self._module)
        self._width = width if self._old_outputs is None else None

    @torch.no_grad()
    def _width_on(self, loader: Iterable[Batch]) -> int:
        """The width of `forward`, or 1 where it is not needed; 0 if there is no batch."""
        samples = next(samples_of(loader), None)
        if samples is None or self._old_outputs is not None:
            return int(samples is not None)
        with extra_pass(self._module):
            return self._logits(placed(samples, self._module).batch, self.tasks_done).shape[-1]

    def _state(self) -> dict[str, Any]:
        return {"teacher": cloned(self._teacher.tensors), "width": self._width}

    def _load_state(self, state: Mapping[str, Any]) -> None:
        width = None if state["width"] is None else checked_count("width", state["width"])
        self._teacher, self._width = Snapshot(cloned(state["teacher"])), width
