"""The record of what a classifier has learned: from which files, and how their tables were read."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

from torch import Tensor

from fastcl._checks import checked_count

WINDOWS, SAMPLES, MODEL = "windows", "samples", "model"  # the kinds of source


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """The samples of one class that came from one file, or from one merged model.

    Its digests are taken from the values alone. So they do not depend on how the file was saved,
    on its name, or on the class's.

    Attributes:
        file: The file's name, which is empty for a model.
        label: The class that the samples are in now.
        weight: The weight that each sample has now. For a model, it is that of all together.
        kind: `"windows"`, `"samples"` or `"model"`.
        digests: One for each window, or else one for all.
        rows: For samples, the rows of the file's class, as far as it was learned.
        earlier_rows: Of those, the ones that came before this source's.
        hop: For windows, the hop with which they were cut.

    Example:
        >>> from fastcl.estimators import FeatureClassifier
        >>> clf = FeatureClassifier(random_state=0).fit([[0, 1], [1, 0]], ["a", "b"])
        >>> (source,) = clf.merge(clf.blank().fit([[1, 1]], ["c"])).provenance_.sources
        >>> source.kind, source.label
        ('model', 'c')
    """

    file: str
    label: Any
    weight: float
    kind: str
    digests: Tensor
    rows: int = 0
    earlier_rows: int = 0
    hop: float = 0

    @property
    def identity(self) -> tuple[str, bytes]:
        return self.kind, self.digests.numpy().tobytes()

    @property
    def telling_digests(self) -> list[int]:
        """A window in which nothing moves may come in any file. Its digest is even."""
        digests = self.digests.tolist()
        return [digest for digest in digests if digest % 2] if self.kind == WINDOWS else digests


@dataclasses.dataclass(frozen=True, eq=False)
class Provenance:
    """A classifier's `provenance_`. It is saved with it, and follows its merging and renaming.

    Attributes:
        table: How `fastcl learn` read its tables: the window, the hop, the rate and the columns.
        sources: A `Source` for each class of each learned file and of each merged model.
        shortest, longest: The steps of its shortest and longest sequence, where those are known.

    Example:
        >>> print(Provenance({"window": 200}).summary())
        Tables: --window 200
    """

    table: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    sources: tuple[Source, ...] = ()
    shortest: int | None = None
    longest: int | None = None

    @property
    def files(self) -> list[str]:
        """The names of the files that the classifier holds, in the order in which they came."""
        return [*dict.fromkeys(source.file for source in self.sources if source.file)]

    def summary(self) -> str:
        """Gives a line for each fact, as `fastcl inspect` prints them."""
        table = dict(self.table)
        period = table.pop("period", None)
        flags = (_as_flag(name, value) for name, value in table.items())
        facts = {
            "Tables": " ".join(flags),
            "Time from frame to frame": period and f"{period[0]:.4g} {period[1]}".strip(),
            "Files learned": ", ".join(self.files),
        }
        return "\n".join(f"{name}: {fact}" for name, fact in facts.items() if fact)

    def window_and_hop(self, window: int | None, hop: int | None) -> tuple[int, int]:
        """Those that are given, or else the model's own. One length for all samples is a window."""
        if window is None:
            window = self.table.get(
                "window", self.longest if self.longest == self.shortest else None
            )
        if window is None:
            raise ValueError("the model has no window of its own, so pass one")
        hop = self.table.get("hop", window) if hop is None else hop
        return checked_count("window", window), checked_count("hop", hop)

    def with_sources(self, sources: Iterable[Source]) -> Self:
        return dataclasses.replace(self, sources=(*self.sources, *sources))

    def without_sources(self, gone: Iterable[Source]) -> Self:
        """Less one like each of these."""
        places: dict[tuple[str, bytes], list[int]] = {}
        for place, source in enumerate(self.sources):
            places.setdefault(source.identity, []).append(place)
        dropped = {places[source.identity].pop() for source in gone if places.get(source.identity)}
        kept = (source for place, source in enumerate(self.sources) if place not in dropped)
        return dataclasses.replace(self, sources=tuple(kept))

    def with_lengths(self, shortest: int | None, longest: int | None) -> Self:
        """An end that is unknown on either side stays unknown."""
        return dataclasses.replace(
            self,
            shortest=self.shortest and shortest and min(self.shortest, shortest),
            longest=self.longest and longest and max(self.longest, longest),
        )

    def __add__(self, other: "Provenance") -> Self:
        """Raises if both hold some of the same rows."""
        ours = {
            digest for source in self.sources if source.file for digest in source.telling_digests
        }
        for source in other.sources:
            if source.file and not ours.isdisjoint(source.telling_digests):
                raise ValueError(f"both models have learned {source.file}, which would count twice")
        both = dataclasses.replace(self, table={**other.table, **self.table})
        return both.with_sources(other.sources).with_lengths(other.shortest, other.longest)

    def __mul__(self, factor: float) -> Self:
        sources = (dataclasses.replace(s, weight=s.weight * factor) for s in self.sources)
        return dataclasses.replace(self, sources=tuple(sources))

    def renamed(self, names: Mapping[Any, Any]) -> Self:
        sources = (dataclasses.replace(s, label=names.get(s.label, s.label)) for s in self.sources)
        return dataclasses.replace(self, sources=tuple(sources))

    def only(self, labels: Collection[Any]) -> Self:
        sources = (source for source in self.sources if source.label in labels)
        return dataclasses.replace(self, sources=tuple(sources))

    def state(self) -> dict[str, Any]:
        return vars(self) | {"table": dict(self.table), "sources": [*map(vars, self.sources)]}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        return cls(**{**state, "sources": tuple(Source(**source) for source in state["sources"])})


def _as_flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name} {','.join(value) if isinstance(value, list) else value}"
