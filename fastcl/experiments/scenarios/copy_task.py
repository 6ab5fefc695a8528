"""The copy task (Graves et al., 2014): read L rows of random bits, then write them out."""

import dataclasses
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from fastcl.data.samples import SampleSet
from fastcl.experiments.recipe import COPY, Preset, Recipe
from fastcl.experiments.scenarios.scenario import GIM_PAPER, Scenario
from fastcl.experiments.scenarios.stream import Batch, Objective, Stream, Task

_BITS = 7
_TRAIN_SAMPLES, _TEST_SAMPLES = 200_000, 500

_PAPER = GIM_PAPER.changed(
    tasks=6, steps=50_000, batch_size=3, weight_decay=0.0, hidden_size=128, orthogonality=0.1
).recipe
_TUNED = Preset(_PAPER).changed(
    steps=15_000,
    batch_size=48,
    optimizer="adam",
    learning_rate=2e-3,
    schedule="cosine",
    clip_norm=1.0,
)
_PRESETS = {
    "paper": Preset(_PAPER, {"lstm": {"hidden_size": 256}, "a-lstm": {"hidden_size": 256}}),
    "tuned": _TUNED,
    "quick": _TUNED.changed(tasks=2, steps=1000, batch_size=16, test_samples=100),
}


@dataclasses.dataclass(frozen=True, eq=False)
class CopySamples(SampleSet):
    rows: Tensor  # [N, longest L], the bits of each row in one byte
    labels: Tensor  # [N]: each sample's L

    def take(self, indices: Tensor) -> Self:
        return type(self)(self.rows[indices], self.labels[indices])

    def batch(self, indices: Tensor) -> Batch:
        """`x` is the rows, a delimiter on an eighth channel, then zeros, while `y` has the rows."""
        counts = self.labels[indices, None]
        lengths = 2 * counts[:, 0] + 1
        steps = torch.arange(int(lengths.max()))
        rows = self.rows[indices].gather(1, (steps % (counts + 1)).minimum(counts - 1))
        x = (rows * (steps < counts)).masked_fill(steps == counts, 1 << _BITS)
        y = rows * ((steps > counts) & (steps < lengths[:, None]))
        return _bits(x, _BITS + 1), lengths, _bits(y, _BITS)


def _bits(values: Tensor, count: int) -> Tensor:
    return ((values[..., None] >> torch.arange(count)) & 1).float()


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
    objective = Objective(copy_loss, copy_hits)
    return Stream(COPY, tasks, [f"bit {bit}" for bit in range(_BITS)], objective=objective)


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


COPY_TASK = Scenario(
    "repeat 5, 12, ..., 40 rows of random bits; no download",
    COPY,
    _PRESETS,
    lambda _: [],
    lambda parts, recipe, seed: copy_stream(recipe),
    splits_classes=False,
)
