"""Finds whether a loss of the user's is a weighted mean, and how it weighs a draw's chunks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcl._model.batches import Batch, Samples
from fastcl._model.chunks import padded_cat
from fastcl._model.losses import Loss, loss_gradient, stand_in
from fastcl._model.probes.trials import Trials

_MOST_TRIED = 4  # samples in each of two pieces


class _Piece(NamedTuple):
    samples: Samples
    at: Tensor  # a stand-in for its output
    grad: Tensor


def is_weighted_mean(loss: Loss, samples: Samples, run: Callable[[Batch], Any]) -> bool | None:
    """Whether the loss of two pieces together follows from that of each. Dice's does not.

    None if the loss ignores a piece, which then shows nothing.
    """

    def piece(rows: Tensor, power: int) -> _Piece:
        part = samples.take(rows % samples.size)
        at = stand_in(run(part.batch)) ** power  # Pieces with like losses would show nothing.
        return _Piece(part, at, loss_gradient(loss, at.clone(), part.batch))

    count = max(2, min(samples.size // 2, _MOST_TRIED))
    rows = torch.arange(count, device="cpu")
    try:
        pieces = piece(rows, 1), piece(rows + samples.size - count, 4)
        if any(loss.is_empty(loss(p.at, p.samples.batch), p.at, p.samples.batch) for p in pieces):
            return None
        return abs(sum(_shares(loss, *pieces)) - 1) < 1e-4
    except Exception:  # The user's loss may raise anything.
        return False


class ChunkWeights:
    """Weighs batches against the first, as the loss would if they were all one batch."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._first: _Piece | None = None

    def weight_of(self, samples: Samples, output: Any) -> float:
        """In samples of the first batch."""
        trials = Trials()
        if (weight := trials.attempt(self._weight_of, samples, output)) is None:
            raise ValueError(
                "the memory takes several passes, and the loss is not a weighted mean over the "
                'outputs of forward, so it cannot be taken in pieces; pass batch_dim="none" to '
                "keep whole batches, or give collate= and a chunk_size that takes a draw at once"
            ) from trials.cause
        return samples.size if abs(weight / samples.size - 1) < 1e-5 else weight

    def _weight_of(self, samples: Samples, output: Tensor) -> float:
        at = stand_in(output)
        piece = _Piece(samples, at, loss_gradient(self._loss, at.clone(), samples.batch))
        if self._first is None:
            self._first = piece
            return samples.size
        share, share_of_first = _shares(self._loss, piece, self._first)
        return self._first.samples.size * share / share_of_first


def _shares(loss: Loss, *pieces: _Piece) -> list[float]:
    """Joined to another, a piece's gradient shrinks to its share of their weight.

    Whatever padding the join needs shrinks both alike, so the ratio is exact for any weighted mean.
    """
    sizes = [piece.samples.size for piece in pieces]
    is_second = all(piece.at.shape[1:2] == (piece.samples.size,) for piece in pieces)
    is_first = all(len(piece.at) == piece.samples.size for piece in pieces)
    is_time_major = any(pieces[0].samples.dims.values()) or (is_second and not is_first)
    is_flat = not (is_time_major and is_second)  # Any steps may share the samples' dimension.

    def by_sample(values: Tensor, size: int) -> Tensor:
        if is_flat:
            values = values.unflatten(0, (-1, size) if is_time_major else (size, -1))
        return values.transpose(0, 1) if is_time_major else values

    at = padded_cat([by_sample(piece.at, piece.samples.size) for piece in pieces], 0)
    at = at.transpose(0, 1).contiguous() if is_time_major else at
    batch = Samples.join([piece.samples for piece in pieces], padded_cat).batch
    joint = loss_gradient(loss, at.flatten(0, 1) if is_flat else at, batch)

    shares = []
    for piece, part in zip(pieces, by_sample(joint, sum(sizes)).split(sizes), strict=True):
        alone = by_sample(piece.grad, piece.samples.size)
        part = part[tuple(map(slice, alone.shape))] * (alone != 0)
        shares.append(float((part * alone).sum() / alone.square().sum()))
        if not (part - shares[-1] * alone).norm() <= 1e-3 * part.norm():
            raise ValueError("the loss is no weighted mean")
    return shares
