"""The sums over labelled samples that ridge regression needs, and their exact arithmetic.

Each class has rows `[1, x] * sqrt(weight)`, or any others with the same Gram matrix. Folding a
class moves its scatter about its mean into a matrix that all classes share, and leaves one row for
that mean. So dropping a class's rows removes all of it, or if it is folded, all but that scatter.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fastcl.nn import _gram

UNFOLDED_ROWS = 128  # The smallest classes stay whole, up to so many samples in all.
_ROWS_AT_ONCE = 1024  # Folding costs much the same for any fewer.
_NEVER_LEARNED = "these samples were never learned, or not with these labels and weights"


class _Class(NamedTuple):
    parts: tuple[Tensor, ...]  # Its rows. They are joined only when needed, so adding is cheap.
    total: Tensor  # [1 + F]: the sum of its weights, then the weighted sum of its samples
    samples: int
    is_folded: bool = False

    @staticmethod
    def of(rows: Tensor) -> "_Class":
        return _Class((rows,), rows[:, 0] @ rows, len(rows))

    @staticmethod
    def of_mean(total: Tensor, samples: int) -> "_Class":
        rows = total[None] / total[0].sqrt() if total[0] > 0 else total[None][:0]
        return _Class((rows,), total * len(rows), samples * len(rows), bool(len(rows)))

    @property
    def rows(self) -> Tensor:
        return torch.cat(self.parts)

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def joined(self, other: "_Class") -> "_Class":
        if not (self.size and other.size):
            return self if self.size else other
        is_folded = self.is_folded or other.is_folded
        total, samples = self.total + other.total, self.samples + other.samples
        return _Class(self.parts + other.parts, total, samples, is_folded)


@dataclasses.dataclass(frozen=True, eq=False)
class Sums:
    """In float64 on the CPU. Nothing is changed in place, so copies share what they can."""

    features: int
    scatter: Tensor  # in either form of `_gram`
    classes: tuple[_Class, ...] = ()

    @classmethod
    def empty(cls, features: int) -> Self:
        return cls(features, torch.zeros(0, features, dtype=torch.float64, device="cpu"))

    @classmethod
    def of_rows(cls, rows: Tensor, labels: Tensor) -> Self:
        sums = cls.empty(rows.shape[1] - 1)
        parts = rows[labels.argsort(stable=True)].split(labels.bincount().tolist())
        blank = sums._blank()
        # Copies, since a view would keep the rows of a forgotten class alive.
        classes = tuple(_Class.of(part.clone()) if len(part) else blank for part in parts)
        return dataclasses.replace(sums, classes=classes)

    @classmethod
    def of_totals(cls, gram: Tensor, sums: Tensor, counts: Tensor) -> Self:
        """From the Gram matrix of all samples, which no longer shows which class is which."""
        totals = torch.cat([counts[None].to("cpu", torch.float64), sums.cpu().double()]).T
        whole = cls(
            len(sums), gram.cpu().double(), tuple(map(_Class.of_mean, totals, counts.tolist()))
        )
        scatter, _ = _gram.subtracted(whole.scatter, whole.rows()[:, 1:])
        return dataclasses.replace(whole, scatter=scatter)

    def totals(self) -> Tensor:
        """[C, 1 + F]."""
        return torch.stack([self._blank().total, *(kept.total for kept in self.classes)])[1:]

    def rows(self) -> Tensor:
        return torch.cat([self._blank().rows, *(p for kept in self.classes for p in kept.parts)])

    def plus(self, other: "Sums") -> Self:
        classes = tuple(ours.joined(theirs) for ours, theirs in self._paired(other))
        scatter = _gram.added(self.scatter, other.scatter) if len(other.scatter) else self.scatter
        result = dataclasses.replace(self, scatter=scatter, classes=classes)
        is_long = sum(kept.size - 1 for kept in classes) > max(self.features // 2, _ROWS_AT_ONCE)
        return result._folded() if is_long else result

    def minus(self, other: "Sums") -> Self:
        """Raises if what is left cannot be the sums of any samples."""
        classes, gained, lost = [], [], []
        for ours, theirs in self._paired(other):
            if not theirs.size:
                classes.append(ours)
                continue
            total, noise = ours.total - theirs.total, 1e-5 * ours.total.norm()
            samples = max(ours.samples - theirs.samples, 0)
            if total[0] <= 1e-9 * ours.total[0]:
                if total.norm() > noise:
                    raise ValueError(_NEVER_LEARNED)
                total = 0 * total
            if ours.is_folded or theirs.is_folded:
                classes.append(_Class.of_mean(total, samples))
                gained.append(ours.rows[:, 1:])
                lost += [theirs.rows[:, 1:], classes[-1].rows[:, 1:]]
                continue
            rows, is_sound = _gram.subtracted(ours.rows, theirs.rows)
            if not is_sound:
                raise ValueError(_NEVER_LEARNED)
            classes.append(_Class((rows,), total, samples) if total[0] else self._blank())
        scatter = self.scatter
        if gained:
            whole = _gram.added(scatter, torch.cat(gained))
            taken = _gram.added(other.scatter, torch.cat(lost))
            scatter, is_sound = _gram.subtracted(whole, taken)
            if not is_sound:
                raise ValueError(_NEVER_LEARNED)
        return dataclasses.replace(self, scatter=scatter, classes=tuple(classes))

    def times(self, factor: float) -> Self:
        root = factor**0.5
        classes = (k._replace(parts=(k.rows * root,), total=k.total * factor) for k in self.classes)
        scatter = self.scatter * (root if self.scatter.ndim == 2 else factor)
        return dataclasses.replace(self, scatter=scatter, classes=tuple(classes))

    def relabelled(self, targets: Sequence[int], count: int) -> Self:
        classes = count * [self._blank()]
        for kept, target in zip(self.classes, targets, strict=False):
            if target >= 0:
                classes[target] = classes[target].joined(kept)
        return dataclasses.replace(self, classes=tuple(classes))

    def state(self) -> dict[str, Any]:
        """No larger than it must be, and with no sample's own row but in a class of one."""
        size = sum(kept.size for kept in self.classes) + len(self.scatter)
        small = self._folded() if 2 * size > self.features else self
        rows = [_gram.anonymous(kept.rows) for kept in small.classes]
        return {
            "scatter": _gram.anonymous(small.scatter).float(),
            "rows": torch.cat([self._blank().rows, *rows]).float(),
            "sizes": [len(part) for part in rows],
            "counts": small.totals()[:, 0].clone(),
            "samples": [kept.samples for kept in small.classes],
            "folded": [kept.is_folded for kept in small.classes],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], features: int) -> Self:
        if "gram" in state:  # as in formats 1 and 2
            is_sound = _gram.fits(state["gram"], features)
            is_sound = is_sound and state["sums"].shape == (features, len(state["counts"]))
        else:
            is_sound = _gram.fits(state["scatter"], features)
            is_sound = is_sound and state["rows"].shape == (sum(state["sizes"]), 1 + features)
        if not is_sound:
            raise ValueError(f"the state is not that of a RidgeHead with {features} features")
        if "gram" in state:
            return cls.of_totals(state["gram"], state["sums"], state["counts"])
        parts = state["rows"].cpu().split(state["sizes"]) if state["sizes"] else ()
        classes = tuple(
            _Class.of(rows.double())._replace(samples=samples, is_folded=is_folded)
            for rows, samples, is_folded in zip(
                parts, state["samples"], state["folded"], strict=True
            )
        )
        for kept, count in zip(classes, state["counts"].tolist(), strict=True):
            kept.total.mul_(count / kept.total[0] if count else 0)[0] = count  # It was rounded.
        return cls(features, state["scatter"].cpu().double(), classes)

    def _folded(self) -> Self:
        classes, room, spread = list(self.classes), UNFOLDED_ROWS, []
        for label in self.totals()[:, 0].argsort(stable=True).tolist():
            kept = classes[label]
            if kept.size <= 1 or (not kept.is_folded and kept.size <= room):
                room -= kept.size * (kept.size > 1)
                continue
            spread.append(centred(kept.rows, kept.total))
            classes[label] = _Class.of_mean(kept.total, kept.samples)
        scatter = _gram.added(self.scatter, torch.cat(spread)) if spread else self.scatter
        return dataclasses.replace(self, scatter=scatter, classes=tuple(classes))

    def _paired(self, other: "Sums") -> Iterator[tuple[_Class, _Class]]:
        count, blank = max(len(self.classes), len(other.classes)), self._blank()
        ours, theirs = (s.classes + (count - len(s.classes)) * (blank,) for s in (self, other))
        return zip(ours, theirs, strict=True)

    def _blank(self) -> _Class:
        return _Class.of(torch.zeros(0, 1 + self.features, dtype=torch.float64, device="cpu"))


def centred(rows: Tensor, total: Tensor) -> Tensor:
    """[n, F]: the rows, as if the mean of `total` had been taken from each sample."""
    return torch.addr(rows[:, 1:], rows[:, 0], total[1:] / total[0], alpha=-1)
