"""The GIM paper's sequence classification: five stroke digits in a row spell one of 100 words."""

import dataclasses
from typing import Self

import torch
from torch import Tensor

from fastcl.data import DataError, LabelledData, Sequences
from fastcl.data.samples import SampleSet
from fastcl.experiments.recipe import SEQUENCES, Recipe, SettingError
from fastcl.experiments.scenarios.stream import Batch, Stream, Task, for_scoring, scaled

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


def stroke_sequence_stream(data: LabelledData[Sequences], recipe: Recipe) -> Stream:
    if recipe.tasks > len(TASK_DIGITS):
        raise SettingError(f"stroke-sequences has {len(TASK_DIGITS)} tasks, got {recipe.tasks}")
    data, scaling = scaled(for_scoring(data, recipe), recipe)
    suffix = _suffix(data.train, recipe.suffix)
    generator = torch.Generator().manual_seed(0)
    tasks = []
    for digits in TASK_DIGITS[: recipe.tasks]:
        train = _spell(data.train, digits, suffix, _TRAIN_SAMPLES, generator)
        test = _spell(data.test, digits, suffix, _TEST_SAMPLES, generator)
        name = f"digits {', '.join(map(str, digits))}"
        tasks.append(Task(name, list(range(len(WORDS))), train, test))
    return Stream(SEQUENCES, tasks, WORDS, scaling)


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
