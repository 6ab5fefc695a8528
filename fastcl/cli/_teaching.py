"""Teaches a model what has been read, and tests it."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from fastcl.cli import _digests
from fastcl.cli._reading import (
    answers_for,
    check_fit,
    in_lots,
    inputs_for,
    note,
    notes,
    warnings_as_notes,
)
from fastcl.data._labels import label_order, label_texts
from fastcl.data.recordings import Recordings
from fastcl.estimators._answers import novelty_limit
from fastcl.estimators.base import PROGRESS_LAYOUT


def teach(classifier: Any, data: Recordings, source: Path) -> None:
    channels, outline = f": {', '.join(data.channels)}" if data.channels else "", data.outline()
    print(f"Read {outline.describe()}{channels}.")
    notes([*data.notes, *(() if data.channels else outline.doubts())])
    check_fit(classifier, data, source)

    seen, new, repeats = {*_digests.learned(classifier)}, list[_digests.Lot](), list[_digests.Lot]()
    for lot in _digests.lots_of(data, source):
        (repeats if lot.digest in seen else new).append(lot)
        seen.add(lot.digest)
    known = {*texts_of(getattr(classifier, "classes_", []))}
    _show("New classes", [lot for lot in new if lot.label not in known])
    _show("More of known classes", [lot for lot in new if lot.label in known])
    _show("Already learned, and not counted twice", repeats)
    _note_spellings(sorted(known), sorted({lot.label for lot in new} - known))
    if not new:
        return

    rows, y = np.sort(np.concatenate([lot.rows for lot in new])), np.array(data.labels)
    if getattr(classifier, "method", "").startswith("gim"):  # Each call would train an expert.
        data.check_copy()
        calls = [rows]
    else:
        calls = in_lots(data, rows, are_spread=True)
    with warnings_as_notes():
        classifier.set_params(verbose=len(calls) == 1)
        for call in calls if classifier.verbose else tqdm(calls, bar_format=PROGRESS_LAYOUT):
            classifier.partial_fit(inputs_for(classifier, data, call), y[call])
    _digests.record(classifier, new)


def _show(title: str, lots: list[_digests.Lot]) -> None:
    counts = Counter[str]()
    for lot in lots:
        counts[lot.label] += len(lot.rows)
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


def tested(
    classifier: Any, data: Recordings, source: Any, false_refusals: float | None
) -> list[str]:
    """Returns the lines on its recall, and on the limit that it has set."""
    notes(data.notes)
    classes, truth = texts_of(classifier.classes_), np.array(data.labels)
    answers = [
        (np.where(np.isnan(chances).any(1), "", np.array(classes)[chances.argmax(1)]), novelty)
        for _, chances, novelty in answers_for(classifier, data, source)
    ]
    given, novelty = map(np.concatenate, zip(*answers, strict=True))
    width, lines = max(map(len, truth)), ["Recall on the test data:"]
    for label in sorted({*truth.tolist()}, key=label_order):
        hits, hint = given[truth == label] == label, "" if label in classes else ", not learned"
        lines.append(f"  {label:<{width}}  {hits.mean():6.1%} of {len(hits):,}{hint}")
    if false_refusals is not None:
        classifier.max_novelty = novelty_limit(novelty[np.isin(truth, classes)], false_refusals)
        lines.append(f"The limit on novelty is {classifier.max_novelty:.5g}.")
    return lines


def texts_of(labels: Any) -> list[str]:
    return label_texts("labels", np.array([*labels])) if len(labels) else []
