"""The copy task (Graves et al., 2014): read L rows of random bits, then write them out."""

import dataclasses
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from fastcl.data.samples import SampleSet
from fastcl.experiments.recipe import COPY, Recipe
from fastcl.experiments.scenarios.stream import Batch, Stream, Task

_BITS = 7
_TRAIN_SAMPLES, _TEST_SAMPLES = 200_000, 500


@dataclasses.dataclass(frozen=True, eq=False)
class CopySamples(SampleSet):
    rows: Tensor  # [N, longest L], the bits of each row in one byte
    labels: Tensor  # [N]: each sample's L

    def take(self, indices: Tensor) -> Self:
        return type(self)(self.rows[indices], self.labels[indices])

    def batch(self, indices: Tensor) -> Batch:
        """`x` is the rows, a delimiter on an eighth channel, then zeros, while `y` has the rows."""
        counts = self.labels[indices]
        lengths = 2 * counts + 1
        x = torch.zeros(len(indices), int(lengths.max()), _BITS + 1)
        y = torch.zeros(*x.shape[:2], _BITS)
        bits = (self.rows[indices, :, None] >> torch.arange(_BITS)) & 1
        for sample, L in enumerate(counts.tolist()):
            x[sample, :L, :_BITS] = y[sample, L + 1 : 2 * L + 1] = bits[sample, :L]
            x[sample, L, _BITS] = 1
        return x, lengths, y


def copy_stream(recipe: Recipe) -> Stream:
    """Tasks of 5, 12, 19, ... rows, each give or take 2."""
    tasks = []
    for index in range(recipe.tasks):
        L, seed = 5 + 7 * index, 3 * index
        train = _random_samples(recipe.train_samples or _TRAIN_SAMPLES, L, seed)
        test = _random_samples(
            recipe.test_samples or _TEST_SAMPLES, L, seed + 1 + recipe.validation
        )
        tasks.append(Task(f"length {L}", list(range(_BITS)), train, test))
    return Stream(COPY, tasks, [f"bit {bit}" for bit in range(_BITS)])


def _random_samples(count: int, L: int, seed: int) -> CopySamples:
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(2**_BITS, (count, L + 2), generator=generator, dtype=torch.uint8)
    return CopySamples(rows, torch.randint(L - 2, L + 3, (count,), generator=generator))


def copy_loss(logits: Tensor, batch: Batch) -> Tensor:
    return binary_cross_entropy_with_logits(*_answers(logits, batch))


def copy_hits(logits: Tensor, batch: Batch) -> Tensor:
    """One entry per bit, so chance is a half."""
    logits, bits = _answers(logits, batch)
    return ((logits > 0) == (bits > 0)).flatten()


def _answers(logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The logits and targets of the steps after each delimiter."""
    _, lengths, y = batch
    steps = torch.arange(y.shape[1], device=y.device)
    is_answer = (steps > lengths[:, None] // 2) & (steps < lengths[:, None])
    return logits[is_answer], y[is_answer]
