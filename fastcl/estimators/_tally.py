"""What a classifier counts beside its sums, with the same arithmetic."""

from collections.abc import Iterable, Sequence
from typing import Any, Self


class Tally(dict[tuple[int, Any], float]):
    """A weight for each `(class, item)`. No method changes it in place."""

    @classmethod
    def of(cls, classes: Iterable[int], items: Iterable[Any], weights: Iterable[float]) -> Self:
        tally = cls()
        for label, item, weight in zip(classes, items, weights, strict=True):
            tally[label, item] = tally.get((label, item), 0) + weight
        return tally

    def columns(self) -> tuple[list[int], list[Any], list[float]]:
        """The arguments of `of`."""
        return [label for label, _ in self], [item for _, item in self], [*self.values()]

    def plus(self, other: "Tally") -> Self:
        return type(self)(self | {key: self.get(key, 0) + other[key] for key in other})

    def minus(self, other: "Tally") -> Self:
        rest = {key: weight - other.get(key, 0) for key, weight in self.items()}
        return type(self)({key: rest[key] for key in rest if rest[key] > 1e-9 * self[key]})

    def times(self, factor: float) -> Self:
        return type(self)({key: factor * weight for key, weight in self.items()})

    def relabelled(self, targets: Sequence[int]) -> Self:
        """As `RidgeHead.relabel`."""
        kept = type(self)({key: self[key] for key in self if targets[key[0]] >= 0})
        classes, items, weights = kept.columns()
        return self.of((targets[label] for label in classes), items, weights)
