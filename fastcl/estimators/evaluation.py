"""How the labels that a classifier gave compare with the true ones."""

import dataclasses
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np

from fastcl.data._labels import Array, label_order

_MOST_MISTAKES, _MOST_GROUPS = 3, 5  # that a summary names


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns. Each list has an entry for each sample that was scored.

    Attributes:
        truth, predicted: Its true label, and the one that it was given.
        samples: Its index in `X`.
        groups: What it was held out with, or None if there were no groups.
        probabilities: That of the label which it was given, or None.

    Example:
        >>> print(Evaluation(["a", "a", "b"], ["a", "b", "b"], [0, 1, 2]).summary())
        Accuracy: 66.7% of 3 samples. Always to answer a would give 66.7%.
          a   50.0% of 2, taken for b 50.0%
          b  100.0% of 1
    """

    truth: list[Any]
    predicted: list[Any]
    samples: list[int]
    groups: list[Any] | None = None
    probabilities: list[float] | None = None

    @cached_property
    def labels(self) -> list[Any]:
        """Every true or given label, in the order of the rows and columns of `confusion`."""
        return sorted({*self.truth, *self.predicted}, key=lambda label: label_order(str(label)))

    @cached_property
    def confusion(self) -> Array:
        """[C, C]: how many samples of each row's label were given each column's."""
        places = {label: place for place, label in enumerate(self.labels)}
        counts = np.zeros((len(places), len(places)), np.int64)
        for (truth, given), count in self._pairs.items():
            counts[places[truth], places[given]] = count
        return counts

    @property
    def accuracy(self) -> float:
        """The share of the samples that were given their true label."""
        return sum(self._pairs[label, label] for label in self.labels) / len(self.truth)

    @cached_property
    def counts(self) -> dict[Any, int]:
        """The samples of each true label."""
        counts = Counter(self.truth)
        return {label: counts[label] for label in self.labels if counts[label]}

    @cached_property
    def recall(self) -> dict[Any, float]:
        """For each true label, the share of its samples that were given it."""
        return {label: self._pairs[label, label] / count for label, count in self.counts.items()}

    @cached_property
    def taken_for(self) -> dict[Any, dict[Any, float]]:
        """For each true label, the shares that got other labels, the largest first."""
        shares: dict[Any, dict[Any, float]] = {label: {} for label in self.counts}
        for (truth, given), count in self._pairs.most_common():
            if truth != given:
                shares[truth][given] = count / self.counts[truth]
        return shares

    @cached_property
    def by_group(self) -> dict[Any, tuple[float, int]]:
        """Each group's accuracy and its number of samples, the worst first."""
        if self.groups is None:
            return {}
        rows = zip(self.groups, self.truth, self.predicted, strict=True)
        hits = Counter(group for group, truth, given in rows if truth == given)
        scores = {group: (hits[group] / n, n) for group, n in Counter(self.groups).items()}
        return dict(sorted(scores.items(), key=lambda pair: (pair[1][0], -pair[1][1])))

    @cached_property
    def mistakes(self) -> list[int]:
        """The entries with a wrong label, the surest first. Those may well be wrongly labelled."""
        pairs = enumerate(zip(self.truth, self.predicted, strict=True))
        wrong = [entry for entry, (truth, given) in pairs if truth != given]
        return (
            sorted(wrong, key=self.probabilities.__getitem__, reverse=True)
            if self.probabilities
            else wrong
        )

    def summary(self) -> str:
        """Describes the result, as `fastcl evaluate` prints it."""
        commonest, most = max(self.counts.items(), key=lambda pair: pair[1])
        lines = [
            f"Accuracy: {self.accuracy:.1%} of {len(self.truth):,} samples. "
            f"Always to answer {commonest} would give {most / len(self.truth):.1%}."
        ]
        width = max(len(str(label)) for label in self.counts)
        for label, count in self.counts.items():
            mistakes = [f"{other} {share:.1%}" for other, share in self.taken_for[label].items()]
            taken = f", taken for {', '.join(mistakes[:_MOST_MISTAKES])}" if mistakes else ""
            lines.append(f"  {label!s:<{width}}  {self.recall[label]:6.1%} of {count:,}{taken}")
        worst = [pair for pair in self.by_group.items() if pair[1][0] < 1][:_MOST_GROUPS]
        if worst:
            lines.append(f"The worst of {len(self.by_group):,} groups:")
            lines += [f"  {share:6.1%} of {count:,} in {group}" for group, (share, count) in worst]
        return "\n".join(lines)

    @cached_property
    def _pairs(self) -> Counter[tuple[Any, Any]]:
        return Counter(zip(self.truth, self.predicted, strict=True))
