"""The step that GEM and A-GEM share."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastcl._checks import checked_count, checked_integer, checked_non_negative
from fastcl._model.bound import BoundModel
from fastcl._model.gradients import FlatLayout
from fastcl._model.parameters import trainable
from fastcl._model.passes import Mode, outside_inference_mode
from fastcl._precision import as_real, without_autocast
from fastcl._ranks import Ranks
from fastcl.ops import gem_project
from fastcl.ops._projection import gram_of, project_by_gram

# Writes this rank's part of the gradient of each constraint in the range, into as many rows.
Fill = Callable[[FlatLayout, range, Tensor], None]


class Projector:
    """Projects a model's `.grad`, then its step, against the gradients on remembered samples.

    Those gradients are the rows of one matrix, which is kept between steps: touching fresh memory
    costs more than the projection, and with `refresh_every` a row serves several steps.
    """

    def __init__(
        self, margin: float, ridge: float, refresh_every: int, projects_step: bool
    ) -> None:
        self.margin = checked_non_negative("margin", margin)
        self.ridge = checked_non_negative("ridge", ridge)
        self.refresh_every = checked_count("refresh_every", refresh_every)
        self.projects_step = projects_step
        self._start: tuple[FlatLayout, Tensor] | None = None  # the weights before the open step
        self._rows = torch.empty(0, 0, device="cpu")
        self._shapes: list[tuple[str, list[int]]] = []  # of the parameters that a row covers
        self._steps = 0  # since the rows were made
        self._has_warned = False

    @outside_inference_mode()
    def project(self, model: BoundModel, count: int, fill: Fill, mode: Mode) -> None:
        # An optimizer that searches needs the true gradient of the loss that it is shown. Its
        # whole move is then projected, against the rows where it began.
        leaves_gradient = self.projects_step and (model.optimizer_searches or model.is_repeating)
        if leaves_gradient and model.is_repeating:
            return
        parameters = trainable(model.module)
        layout = FlatLayout(parameters.values(), model.shards)
        self._fit(layout, count, [(name, [*as_real(p).shape]) for name, p in parameters.items()])
        self._refresh(model, layout, fill, mode)
        if not leaves_gradient:
            self._project_gradient(layout, model.shards)
        if self.projects_step and not model.step_follows_gradient:
            self._start = layout, layout.weights()

    @outside_inference_mode()
    def project_step(self, shards: Ranks, generator: torch.Generator) -> None:
        """Corrects the change of the weights since `project`, so that it opposes no row.

        A weight takes a part of the correction in proportion to its own step. So the optimizer's
        rates carry over, and what it left alone stays so.
        """
        if self._start is None:
            return
        (layout, descent), self._start = self._start, None
        largest = descent.abs().max() if layout.size else descent.new_zeros(())
        rounding = 4 * torch.finfo(layout.dtype).eps * shards.largest(largest)
        descent -= (scale := layout.weights())
        # That is the plain projection, in coordinates that are divided by this scale.
        torch.abs(descent, out=scale).sqrt_()
        rows = self._rows.mul_(scale) if self.refresh_every == 1 else self._rows * scale
        scaled = descent.sign_().mul_(scale)
        change = _project(scaled, rows, shards, out=torch.empty_like(scaled))
        change = torch.sub(scaled, change, out=change).mul_(scale)
        # Plain SGD strays only by its rounding, and an overflow makes the change NaN.
        length = shards.add_up(change.norm().square()).sqrt()
        layout.move_by(change.where(length > rounding, 0), generator)

    def state(self) -> dict[str, Any] | None:
        """The rows, if the next step may use them again."""
        if self.refresh_every == 1 or not self._steps:
            return None
        parts = self._rows.split([math.prod(shape) for _, shape in self._shapes], 1)
        pairs = zip(self._shapes, parts, strict=True)
        rows = {name: part.reshape(len(part), *shape).clone() for (name, shape), part in pairs}
        return {"rows": rows, "steps": self._steps}

    def resumed(self, state: Mapping[str, Any] | None) -> "Projector":
        """A projector with the same settings, and the rows of `state`."""
        projector = Projector(self.margin, self.ridge, self.refresh_every, self.projects_step)
        if state is None:
            return projector
        rows, projector._steps = state["rows"], checked_integer("steps", state["steps"])
        if isinstance(rows, Tensor):  # Formats 1 and 2 have them joined.
            projector._rows, projector._shapes = rows.clone(), list(state["shapes"].items())
        else:
            projector._rows = torch.cat([part[..., None].flatten(1) for part in rows.values()], 1)
            projector._shapes = [(name, [*part.shape[1:]]) for name, part in rows.items()]
        return projector

    def _fit(self, layout: FlatLayout, count: int, shapes: list[tuple[str, list[int]]]) -> None:
        """Follows the model as it moves, and starts over if its parameters or the tasks changed."""
        if (self._rows.shape, self._shapes) != ((count, layout.size), shapes):
            self._rows, self._shapes, self._steps = layout.empty(count), shapes, 0
        self._rows = self._rows.to(layout.device, layout.dtype)

    def _refresh(self, model: BoundModel, layout: FlatLayout, fill: Fill, mode: Mode) -> None:
        """Rows take turns, so that every step costs about the same."""
        stride = self.refresh_every if self._steps else 1
        due = range(self._steps % stride, len(self._rows), stride)
        rows = self._rows[due.start :: stride]
        with torch.enable_grad(), model.extra_pass(mode), without_autocast(layout.device):
            fill(layout, due, rows)
        if (ranks := model.replicas).size > 1:
            for part in [rows] if stride == 1 else rows:
                ranks.add_up(part)
        self._steps += 1

    def _project_gradient(self, layout: FlatLayout, shards: Ranks) -> None:
        grad = layout.current()
        _project(grad, self._rows, shards, self.margin, self.ridge, out=grad)
        # A scaler has already looked for overflow, so we must neither hide one nor add one.
        if not layout.assign(grad, grad.sum().isfinite()):
            self._project_on_finite_rows(layout, shards)

    def _project_on_finite_rows(self, layout: FlatLayout, shards: Ranks) -> None:
        """For when the projection has overflowed. A gradient that had done so itself is left."""
        grad, rows = layout.current(), self._rows
        if shards.any(~grad.isfinite().all()):
            return
        self._warn_of_overflow()
        rows[shards.any(~rows.isfinite().all(1))] = 0
        _project(grad, rows, shards, self.margin, self.ridge, out=grad)
        layout.assign(grad, grad.isfinite().all())

    def _warn_of_overflow(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = "a gradient on the memory is not finite; steps ignore it while it is so"
            warnings.warn(message, RuntimeWarning, stacklevel=7)


def _project(
    grad: Tensor, rows: Tensor, shards: Ranks, margin: float = 0, ridge: float = 0, *, out: Tensor
) -> Tensor:
    """Each shard has some of the columns. Only their Gram matrix travels."""
    if shards.size == 1:
        return gem_project(grad, rows, margin=margin, ridge=ridge, out=out)
    gram = shards.add_up(gram_of(grad, rows))
    return out.copy_(project_by_gram(grad, rows, gram, margin, ridge))
