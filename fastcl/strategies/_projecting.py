"""The step that GEM and A-GEM share."""

import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from fastcl._model import extra_pass, trainable
from fastcl._ranks import Ranks
from fastcl.ops import gem_project
from fastcl.ops._checks import checked_non_negative
from fastcl.ops._precision import without_autocast
from fastcl.strategies._gradients import FlatLayout


class Projector:
    """Projects a model's `.grad` against the gradients of its loss on remembered samples."""

    def __init__(self, margin: float = 0.0, ridge: float = 0.0) -> None:
        self.margin = checked_non_negative("margin", margin)
        self.ridge = checked_non_negative("ridge", ridge)
        self._rows = torch.empty(0, 0)
        self._has_warned = False

    def project(self, model: nn.Module, losses: Sequence[Iterator[Tensor]], ranks: Ranks) -> None:
        """Each of `losses` lazily yields this rank's terms of one constraint's loss."""
        layout = FlatLayout(trainable(model).values())
        grad, rows = layout.current(), self._rows_for(layout, len(losses))
        with extra_pass(model), without_autocast(layout.device), torch.enable_grad():
            for row, terms in zip(rows, losses, strict=True):
                layout.fill_with_gradient(row, terms)
        ranks.add_up(rows)

        projected = gem_project(grad, rows, margin=self.margin, ridge=self.ridge)
        if not projected.sum().isfinite():
            # A scaler has already looked for overflow, so we must neither hide one nor add one.
            if not grad.isfinite().all():
                return
            self._warn_of_overflow()
            rows[~rows.isfinite().all(1)] = 0
            projected = gem_project(grad, rows, margin=self.margin, ridge=self.ridge)
            if not projected.isfinite().all():
                return
        layout.assign(projected)

    def _rows_for(self, layout: FlatLayout, count: int) -> Tensor:
        rows = self._rows  # Reused, since touching fresh memory costs more than the projection.
        if (rows.shape, rows.dtype, rows.device) != (
            (count, layout.size),
            layout.dtype,
            layout.device,
        ):
            self._rows = layout.empty(count)
        return self._rows

    def _warn_of_overflow(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = "a gradient on the memory is not finite; steps ignore it while it is so"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
