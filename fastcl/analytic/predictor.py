"""What is left of a model once its sums are gone: all that answers, and all that is exported."""

from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from fastcl.analytic.features import Columns, Features
from fastcl.analytic.novelty import Novelty
from fastcl.analytic.readout import Readout

_Constants = TypeVar("_Constants", Readout, Novelty)


class Predictor(NamedTuple):
    features: Features
    readout: Readout
    novelty: Novelty | None  # None where only logits are wanted

    def __call__(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits [B, C], and the novelty [B]."""
        return self.of_columns(self.features(x, lengths))

    def of_columns(self, columns: Columns) -> tuple[Tensor, Tensor | None]:
        centred = self.readout.centred(columns)
        scores = self.readout.scores(centred)
        logits = self.readout.logits(scores, centred)
        return logits, self.novelty and self.novelty(centred, scores, logits)

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        """For inputs on this device, and in this precision."""
        precision = torch.float32 if dtype == torch.float32 else self.features.precision
        readout = converted(self.readout, device, precision)
        return type(self)(
            self.features.to(device, dtype),
            readout._replace(plain_centre=self.readout.plain_centre.to(dtype).to(device)),
            self.novelty and converted(self.novelty, device, precision),
        )


def converted(constants: _Constants, device: torch.device, dtype: torch.dtype) -> _Constants:
    return type(constants)(*(value.to(dtype).to(device) for value in constants))
