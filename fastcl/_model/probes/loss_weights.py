"""Finds how a loss of the user's weighs the chunks of a draw against each other."""

from typing import Any

from torch import Tensor

from fastcl._model.batches import Samples
from fastcl._model.chunks import padded_cat
from fastcl._model.losses import Loss, loss_gradient, stand_in
from fastcl._model.probes.trials import Trials


class ChunkWeights:
    """Weighs batches against the first, as the loss would if they were all one batch.

    Joined to another, a batch's gradient shrinks to its share of their weight. Whatever padding the
    join needs shrinks both alike, so the ratio is exact for any weighted mean.
    """

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._first: tuple[Samples, Tensor] | None = None
        self.is_exact = True

    def weight_of(self, samples: Samples, output: Any) -> float:
        """In samples of the first batch. Where the loss cannot say, the number of samples."""
        is_usable = isinstance(output, Tensor) and output.ndim > 0
        grad = self._loss.gradient_like(output, samples.batch) if is_usable else None
        if grad is None:
            self.is_exact = False
            return samples.size
        if self._first is None:
            self._first = samples, grad
            return samples.size
        if (ratio := Trials().attempt(self._ratio, samples, grad, *self._first)) is None:
            self.is_exact = False
            return samples.size
        weight = self._first[0].size * ratio
        return samples.size if abs(weight / samples.size - 1) < 1e-5 else weight

    def _ratio(self, samples: Samples, grad: Tensor, first: Samples, first_grad: Tensor) -> float:
        pairs = (grad, samples.size), (first_grad, first.size)
        is_second = all(g.shape[1:2] == (size,) for g, size in pairs)
        is_first = all(len(g) == size for g, size in pairs)
        is_time_major = any(samples.dims.values()) or (is_second and not is_first)
        is_flat = not (is_time_major and is_second)  # Any steps may share the samples' dimension.

        def by_sample(values: Tensor, size: int) -> Tensor:
            if is_flat:
                values = values.unflatten(0, (-1, size) if is_time_major else (size, -1))
            return values.transpose(0, 1) if is_time_major else values

        alone = [by_sample(values, size) for values, size in pairs]
        at = padded_cat([by_sample(stand_in(values), size) for values, size in pairs], 0)
        at = at.transpose(0, 1).contiguous() if is_time_major else at
        batch = Samples.join([samples, first], padded_cat).batch
        joint = loss_gradient(self._loss, at.flatten(0, 1) if is_flat else at, batch)
        parts = by_sample(joint, samples.size + first.size).split([samples.size, first.size])

        shares = []
        for values, part in zip(alone, parts, strict=True):
            part = part[tuple(map(slice, values.shape))] * (values != 0)
            shares.append(float((part * values).sum() / values.square().sum()))
            if not (part - shares[-1] * values).norm() <= 1e-3 * part.norm():
                raise ValueError("the loss is no weighted mean")
        return shares[0] / shares[1]
