"""MNIST as pen strokes: single digits, and five in a row that spell one of 100 words."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from fastcl.data import DataError, LabelledData, Sequences, read_npz, read_strokes
from fastcl.data.downloads import locate
from fastcl.data.samples import SampleSet
from fastcl.experiments.recipe import SEQUENCES, Recipe, SettingError
from fastcl.experiments.scenarios.scenario import GIM_PAPER, OWN_DATA, Scenario, marked
from fastcl.experiments.scenarios.sequences import scaled, scaling_for, sequence_stream
from fastcl.experiments.scenarios.stream import Batch, Stream, Task, for_scoring

# Table 4: the digits for the tokens 0, 1 and 2 in each task. Table 10: the tokens of each class.
TASK_DIGITS = ((2, 0, 7), (6, 4, 8), (3, 1, 5))
_WORDS = """
    02121 00200 21022 00002 11110 00011 12102 22022 12221 02001 00122 00110 11101 00012 12202
    11200 12100 12120 01100 10002 10111 10000 21110 00212 21120 01220 21122 02112 20022 10001
    01112 10212 12210 00210 12211 00221 02110 02101 00220 02201 10202 01022 12121 10120 11202
    01021 02022 10222 20220 01221 02020 10220 22012 10022 02222 01101 22221 12021 21221 22002
    22102 22120 21212 00022 11222 10020 20200 12112 22201 01002 01211 11020 11011 21121 12020
    10122 00020 02000 12012 21011 01001 11122 20100 11210 11102 02102 12200 01011 10110 21201
    02200 01110 10011 20011 00201 22010 11021 20210 21200 00112
"""
WORDS = _WORDS.split()
_SUFFIX_DIGIT = 9  # No task uses it.
_TRAIN_SAMPLES, _TEST_SAMPLES = 200_000, 5000

_DIGIT_PRESETS = {
    "paper": GIM_PAPER.changed(steps=10_000, gate_size=40),
    "tuned": OWN_DATA,
    "quick": OWN_DATA.changed(steps=150, test_samples=500),
}

_WORD_PRESETS = {
    "paper": GIM_PAPER.changed(tasks=3, steps=50_000, gate_size=200),
    "tuned": OWN_DATA.changed(
        tasks=3, steps=16_000, batch_size=48, learning_rate=3e-3, weight_decay=1e-4, gate_size=20
    ),
    "quick": OWN_DATA.changed(tasks=3, steps=300, batch_size=16, test_samples=200),
}


def load_strokes(data: Path | None) -> LabelledData[Sequences]:
    patterns = (
        "sequences.tar.gz",
        "regenerated.npz",
        "strokes.npz",
        "sequences/*img-0-inputdata.txt",
    )
    path = locate("strokes", patterns, data)
    if path.suffix != ".npz":
        return marked(read_strokes(path.parent if path.suffix == ".txt" else path), 60_000)
    loaded = read_npz(path)
    if loaded.class_names != list("0123456789"):
        raise DataError(f"{path}: must hold the digits 0 to 9")
    note = f"{path.name} is not de Jong's archive: it counts as regenerated strokes."
    return dataclasses.replace(loaded, notes=(*loaded.notes, note))


@dataclasses.dataclass(frozen=True, eq=False)
class DigitStrings(SampleSet):
    digits: Sequences
    picks: Tensor  # [N, parts]: indices into `digits`
    labels: Tensor

    def take(self, indices: Tensor) -> Self:
        return type(self)(self.digits, self.picks[indices], self.labels[indices])

    def batch(self, indices: Tensor) -> Batch:
        parts = self.digits.take(self.picks[indices].flatten())
        lengths = parts.lengths.view(len(indices), -1).sum(1)
        joined = Sequences(parts.frames, lengths, self.labels[indices])
        return joined.batch(torch.arange(len(indices)))


def stroke_sequence_stream(
    parts: list[LabelledData[Sequences]], recipe: Recipe, seed: int
) -> Stream:
    if recipe.tasks > len(TASK_DIGITS):
        raise SettingError(f"stroke-sequences has {len(TASK_DIGITS)} tasks, got {recipe.tasks}")
    data = for_scoring(parts[0], recipe)
    scaling = scaling_for(data.train.of_classes([*TASK_DIGITS[0]]), [data.train], recipe)
    tasks = _word_tasks(scaled(data.train, scaling), scaled(data.test, scaling), recipe)
    unscaled = _word_tasks(data.train, data.test, recipe)
    return Stream(SEQUENCES, tasks, WORDS, scaling, unscaled=unscaled)


def _word_tasks(for_training: Sequences, for_testing: Sequences, recipe: Recipe) -> list[Task]:
    suffix = _suffix(for_training, recipe.suffix)
    generator = torch.Generator().manual_seed(0)
    tasks = []
    for digits in TASK_DIGITS[: recipe.tasks]:
        train = _spell(for_training, digits, suffix, _TRAIN_SAMPLES, generator)
        test = _spell(for_testing, digits, suffix, _TEST_SAMPLES, generator)
        name = f"digits {', '.join(map(str, digits))}"
        tasks.append(Task(name, list(range(len(WORDS))), train, test))
    return tasks


def _suffix(digits: Sequences, rows: int) -> Tensor:
    """The first rows of the longest 9. The paper does not publish its own."""
    if not rows:
        return digits.frames[:0]
    lengths = digits.lengths * (digits.labels == _SUFFIX_DIGIT)
    if rows > lengths.max():
        raise SettingError(f"suffix must be at most {int(lengths.max())} for this data, got {rows}")
    return digits[int(lengths.argmax())][0][:rows]


def _spell(
    samples: Sequences,
    digits: tuple[int, ...],
    suffix: Tensor,
    count: int,
    generator: torch.Generator,
) -> DigitStrings:
    """`count` strings, equally many of each word, each digit in a random hand."""
    samples = samples.of_classes(list(digits))
    labels = torch.arange(count) % len(WORDS)
    tokens = torch.tensor([[int(token) for token in word] for word in WORDS])[labels]
    picks = torch.empty_like(tokens)
    for token, digit in enumerate(digits):
        hands = (samples.labels == digit).nonzero()[:, 0]
        if not len(hands):
            raise DataError(f"the training or the test data has no digit {digit}")
        chosen = torch.randint(len(hands), tokens.shape, generator=generator)
        picks = torch.where(tokens == token, hands[chosen], picks)
    if len(suffix):
        picks = torch.cat([picks, torch.full((count, 1), len(samples))], 1)
        samples = Sequences(
            torch.cat([samples.frames, suffix]),
            torch.cat([samples.lengths, torch.tensor([len(suffix)])]),
            torch.cat([samples.labels, torch.tensor([_SUFFIX_DIGIT])]),
        )
    return DigitStrings(samples, picks, labels)


STROKE_DIGITS = Scenario(
    "MNIST as pen strokes, two digits to a task",
    SEQUENCES,
    _DIGIT_PRESETS,
    lambda data: [load_strokes(data)],
    partial(sequence_stream, order=[2, 3, 0, 1, 4, 5, 6, 7, 8, 9]),
)
STROKE_SEQUENCES = Scenario(
    "100 words of five stroke digits; --suffix N adds a common ending",
    SEQUENCES,
    _WORD_PRESETS,
    lambda data: [load_strokes(data)],
    stroke_sequence_stream,
    splits_classes=False,
)
