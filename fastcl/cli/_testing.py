"""Tests a model on labelled data, and sets its limit on novelty from that."""

from pathlib import Path
from typing import Any

import numpy as np

from fastcl.cli._notes import note, warnings_as_notes
from fastcl.cli._reading import answers_for, inputs_for
from fastcl.cli._teaching import texts_of, unheld
from fastcl.data.holding_out import units_of
from fastcl.data.recordings import Recordings, TableOptions
from fastcl.estimators import Evaluation

NO_LABEL = "(none)"  # where a GIM diverges
_MOST_VALUES_FOR_LIMIT, _LEAST_SAMPLES_FOR_LIMIT = 2**24, 1000


def scored(classifier: Any, data: Recordings, source: Any) -> Evaluation:
    classes, predicted, probabilities = np.array(texts_of(classifier.classes_)), [], []
    for _, chances, _ in answers_for(classifier, data, source):
        has_failed = np.isnan(chances).any(1)
        predicted += np.where(has_failed, NO_LABEL, classes[chances.argmax(1)]).tolist()
        probabilities += np.where(has_failed, 0, chances.max(1)).tolist()
    rows = [*range(len(predicted))]
    return Evaluation([*data.labels], predicted, rows, groups_of(data), probabilities)


def groups_of(data: Recordings) -> list[str] | None:
    """Each sample's, where there are several. A text or a photo alone is no group."""
    units = units_of(data)
    count = len({*units})
    return None if count == 1 or (data.items and count == len(units)) else units


def recalls_of(classifier: Any, data: Recordings, source: Any) -> dict[str, float]:
    """Of the classes that the model knows."""
    known = {*texts_of(classifier.classes_)}
    recall = scored(classifier, data, source).recall
    return {label: share for label, share in recall.items() if label in known}


def lines_on_recall(
    classifier: Any, data: Recordings, source: Any, before: dict[str, float] | None
) -> list[str]:
    """With what each class had `before` the model changed, if it existed."""
    result, known = scored(classifier, data, source), {*texts_of(classifier.classes_)}
    width, lines = max(map(len, result.counts)), ["Recall on the test data:"]
    for label, count in result.counts.items():
        line = f"  {label:<{width}}  {result.recall[label]:6.1%} of {count:,}"
        if label not in known:
            line += ", not learned"
        if before is not None and label in before:
            change = round(100 * (result.recall[label] - before[label]), 1)
            line += f", before {before[label]:.1%}" + (f" ({change:+})" if change else "")
        elif before is not None and label in known:
            line += ", new"
        lines.append(line)
    return lines


def set_limit(
    classifier: Any, data: Recordings, source: Path, options: TableOptions, false_refusals: float
) -> str:
    """From the samples of known classes that are not in the record. Returns what to say of it."""
    is_known = np.isin(np.array(data.labels), texts_of(classifier.classes_))
    if not is_known.any():
        raise ValueError("the test data has no sample of a known class to set the limit on")

    # A learned sample is less novel than a new one, so it would make the limit too strict.
    is_new, *_ = unheld(classifier.provenance_.sources, data, source, options, 1.0)
    rows = np.flatnonzero(is_known & is_new)
    if not len(rows):
        raise ValueError("the model has learned the test data, so the limit needs held-out samples")
    if left_out := int(is_known.sum()) - len(rows):
        note(f"{left_out:,} test samples are learned or repeated, and were left out of the limit.")

    # Windows may overlap, so of very many only evenly spaced ones are copied.
    values = int(data.lengths[rows].sum()) * data.frames.shape[1]
    step = max(min(values // _MOST_VALUES_FOR_LIMIT, len(rows) // _LEAST_SAMPLES_FOR_LIMIT), 1)
    with warnings_as_notes():
        classifier.set_max_novelty(inputs_for(classifier, data, rows[::step]), false_refusals)
    return f"The limit on novelty is {classifier.max_novelty:.5g}."
