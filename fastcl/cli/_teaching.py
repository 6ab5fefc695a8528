"""Teaches a model what has been read."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastcl._progress import progress
from fastcl.cli._holdings import Holdings, files_of
from fastcl.cli._notes import note, notes, warnings_as_notes
from fastcl.cli._reading import check_fit, in_lots, inputs_for
from fastcl.data._labels import Array, label_order, label_text
from fastcl.data.kinds import NAMES_OF_MEDIA
from fastcl.data.recordings import Recordings, TableOptions
from fastcl.estimators.provenance import Source


def teach(
    classifier: Any, data: Recordings, path: Path, options: TableOptions, weight: float | None
) -> None:
    print(f"Read {_described(data, options)}.")
    notes([*data.notes, *(() if data.channels or options.medium else data.outline().doubts())])
    check_fit(classifier, data, path)

    recorded = classifier.provenance_.sources if hasattr(classifier, "provenance_") else ()
    is_new, sources, remarks = unheld(recorded, data, path, options, weight or 1.0)
    notes(remarks)
    labels, known = np.array(data.labels), {*texts_of(getattr(classifier, "classes_", []))}
    is_known = np.isin(labels, [*known])
    _show("New classes", labels[is_new & ~is_known])
    _show("More of known classes", labels[is_new & is_known])
    _show("Already learned, and not counted twice", labels[~is_new])
    _note_spellings(sorted(known), sorted({*labels[is_new].tolist()} - known))
    if not is_new.any():
        return

    if classifier.method.startswith("gim"):  # Each call would train an expert.
        data.check_copy()
        calls = [is_new.nonzero()[0]]
    else:
        calls = in_lots(data, is_new.nonzero()[0])
    with warnings_as_notes():
        classifier.set_params(verbose=len(calls) == 1)
        for call in calls if classifier.verbose else progress("Learning", calls):
            X = inputs_for(classifier, data, call)
            classifier.partial_fit(X, labels[call], sample_weight=weight)

    # A model from Python may have numbers where a file has their text.
    classes = dict(zip(texts_of(classifier.classes_), classifier.classes_.tolist(), strict=True))
    sources = [dataclasses.replace(source, label=classes[source.label]) for source in sources]
    classifier.provenance_ = classifier.provenance_.with_sources(sources)


def unheld(
    recorded: Sequence[Source], data: Recordings, path: Path, options: TableOptions, weight: float
) -> tuple[Array, list[Source], list[str]]:
    """Which samples are neither `recorded` nor in an earlier file; their record; and notes."""
    holdings = Holdings(recorded, data, options.hop or options.window or 0)
    is_new, sources, remarks = np.ones(len(data.labels), bool), [], []
    for file in files_of(data, path):
        found = holdings.found_in(file)
        held, partly = holdings.held_samples(file, found)
        is_new[held] = False
        for group in file.groups:
            if len(new := group.samples[is_new[group.samples]]):
                sources.append(holdings.add(file, group, new, weight))
        if len(partly):
            remarks.append(
                f"{file.groups[0].name}: {len(partly):,} samples were left out, since some of "
                "their rows are learned already. To replace those, unlearn the file first."
            )
        labels = {group.label for group in file.groups}
        if others := {*texts_of([each.source.label for each in found])} - labels:
            remarks.append(f"The model holds rows of {file.groups[0].name} as {min(others)!r}.")
    return is_new, sources, remarks


def _described(data: Recordings, options: TableOptions) -> str:
    if options.medium:
        column = f" from the column {data.columns['text']!r}" if data.columns else ""
        windows = f" of {options.window:g} seconds" if options.window else ""
        return f"{len(data.labels):,} {NAMES_OF_MEDIA[options.medium]}{column}{windows}"
    channels = f": {', '.join(data.channels)}" if data.channels else ""
    return f"{data.outline().describe()}{channels}"


def _show(title: str, labels: Array) -> None:
    counts = Counter(labels.tolist())
    if listed := [f"{label} ({counts[label]:,})" for label in sorted(counts, key=label_order)]:
        print(f"{title}: {', '.join(listed)}", flush=True)


def _note_spellings(known: list[str], new: list[str]) -> None:
    """Another program may have saved True as TRUE, or 1.5 as 1,50."""

    def meaning(label: str) -> Any:
        value, text = label_order(label.replace(",", "."))
        return value if value < np.inf else " ".join(text.casefold().split())

    spellings = {meaning(label): label for label in known}
    for label in new:
        if (other := spellings.setdefault(meaning(label), label)) != label:
            note(f"{label!r} and {other!r} are two classes. To join them, use --rename.")


def texts_of(labels: Any) -> list[str]:
    """As a file has them."""
    return [label_text(str(label)) for label in labels]
