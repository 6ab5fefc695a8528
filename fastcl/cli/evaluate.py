"""`fastcl evaluate`."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone

from fastcl._errors import SettingError, one_line
from fastcl.cli._columns import Compact, lines_on_columns, measured
from fastcl.cli._new_model import ModelFlags, suit
from fastcl.cli._notes import notes, warnings_as_notes
from fastcl.cli._output import write_out
from fastcl.cli._page import evaluation_page
from fastcl.cli._reading import check_fit, inputs_for, table_options
from fastcl.cli._teaching import texts_of, unheld
from fastcl.cli._testing import groups_of, scored
from fastcl.data import DataError
from fastcl.data.any_file import read_paths
from fastcl.data.folders import has_test_split
from fastcl.data.holding_out import FOLDS, folds_of
from fastcl.data.notes import some_of
from fastcl.data.recordings import Recordings
from fastcl.data.storage import write_text
from fastcl.estimators import Evaluation, evaluate


@dataclasses.dataclass(frozen=True)
class Trial:
    """The outcome with one window."""

    window: float | None
    result: Evaluation
    method: str  # a sentence on how it was scored
    notes: list[str]
    data: Recordings
    medium: str | None
    compact: Callable[[int], Compact]  # It scores a model of so many columns in the same way.

    @property
    def unit(self) -> str:
        return "seconds" if self.medium == "sound" else "rows"


def execute(
    files: list[Path],
    folds: int | None,
    columns: list[int] | None,
    model: Path | None,
    report: Path | None,
    as_json: bool,
    like: Path | None,
    window: list[float] | None,
    **flags: Any,
) -> None:
    if report and report.suffix.lower() not in (
        ".html",
        ".htm",
    ):  # It must not replace a data file.
        raise SettingError(f"--report must end in .html, got {report}")
    if model and (folds or like):
        raise SettingError("--model is scored as it is, so --folds and --like do not apply")
    settings = ModelFlags.taken_from(flags)
    if stored := model or like:
        classifier = settings.opened(stored)
    else:
        classifier = settings.new_classifier(files, flags | {"window": window})

    trials = []
    windows: list[float | None] = [*window] if window else [None]
    try:
        for rows in windows:
            cut = flags | {"window": rows}
            if model:
                trials.append(_of_model(classifier, model, files, cut))
            else:
                trials.append(_of_folds(classifier, files, cut, folds or FOLDS, settings.method))
        best = max(trials, key=lambda trial: trial.result.accuracy)
        compact = [*map(best.compact, columns or ())]
    except (DataError, SettingError):
        raise
    except ValueError as error:
        raise DataError(one_line(error)) from None
    if len(trials) > 1:
        best.notes.append("The best of several windows is somewhat lucky, by being chosen.")

    notes(best.notes)
    if as_json:
        write_out(json.dumps(_as_json(best, trials, compact), ensure_ascii=False) + "\n")
    else:
        print(
            *_lines_on_windows(best, trials),
            best.method,
            best.result.summary(),
            *lines_on_columns(compact),
            sep="\n",
        )
    if report:
        report.parent.mkdir(parents=True, exist_ok=True)
        write_text(report, evaluation_page(some_of(files, 3), best, trials, compact))
        notes([f"Wrote {report}."])


def _of_model(classifier: Any, model: Path, files: list[Path], flags: dict[str, Any]) -> Trial:
    options = table_options(classifier, files, flags)
    data = read_paths(files, options, is_training=True, split="test")
    result, remarks = scored(classifier, data, files[0]), [*data.notes]
    is_new, *_ = unheld(classifier.provenance_.sources, data, files[0], options, 1.0)
    if not is_new.all():
        remarks.append(
            f"The model has learned {(~is_new).sum():,} of these {len(is_new):,} samples, so the "
            "figures flatter it. Without --model, each is held out."
        )

    def compact(columns: int) -> Compact:
        small = classifier.compact(columns)
        return measured(small, columns, scored(small, data, files[0]).accuracy, data)

    if unknown := [label for label in result.counts if label not in texts_of(classifier.classes_)]:
        remarks.append(f"The model has not learned these classes: {some_of(unknown, 5)}.")
    return Trial(
        options.window,
        result,
        f"{model} was scored as it is.",
        remarks,
        data,
        options.medium,
        compact,
    )


def _of_folds(
    template: Any, files: list[Path], flags: dict[str, Any], count: int, method: str | None
) -> Trial:
    """The template is a new classifier, or a stored one that gives its arguments and columns."""
    options = table_options(template, files, flags)
    data = read_paths(files, options, is_training=True)
    check_fit(template, data, files[0])
    remarks = [*data.notes]
    if any(path.is_dir() and has_test_split(path, options.medium) for path in files):
        remarks.append("The test split was left for `fastcl learn`, or for --model.")
    is_new, *_ = unheld((), data, files[0], options, 1.0)
    if not is_new.all():  # A copy would be scored by a model that has learned it.
        remarks.append(
            f"{(~is_new).sum():,} samples repeat those of another file, and were left out."
        )
        data = data.take(np.flatnonzero(is_new))
    if len({*data.labels}) < 2:
        raise DataError(
            f"{files[0]}: has the one class {data.labels[0]!r}, so nothing can be wrong"
        )

    classifier = clone(template)
    if not hasattr(template, "classes_"):
        suit(classifier, data, files[0], method)
    folds = folds_of(data, count)
    data.check_copy()
    X = inputs_for(classifier, data, np.arange(len(data.labels)))
    by_folds = functools.partial(evaluate, classifier, X, data.labels, cv=folds.splits)
    whole = functools.cache(lambda: clone(classifier).fit(X, data.labels))

    def compact(columns: int) -> Compact:
        return measured(whole().compact(columns), columns, by_folds(columns=columns).accuracy, data)

    with warnings_as_notes():
        result = by_folds(groups=groups_of(data))
    held = f"each value of {options.by}" if options.by else folds.held_out
    how = f"{len(folds.splits)} folds" if len(folds.splits) > 1 else "One fold"
    remarks += map(str, folds.notes)
    return Trial(
        options.window, result, f"{how} held out {held}.", remarks, data, options.medium, compact
    )


def _lines_on_windows(best: Trial, trials: list[Trial]) -> list[str]:
    if len(trials) == 1:
        return []
    lines = [
        f"  {trial.window:>6,}  {trial.result.accuracy:6.1%} of {len(trial.result.truth):,}"
        for trial in trials
    ]
    return [
        "Accuracy by window:",
        *lines,
        f"The rest is for the window of {best.window:,} {best.unit}.",
    ]


def _as_json(best: Trial, trials: list[Trial], compact: list[Compact]) -> dict[str, Any]:
    result = best.result
    return {
        "accuracy": result.accuracy,
        "samples": len(result.truth),
        "window": best.window,
        "labels": result.labels,
        "confusion": result.confusion.tolist(),
        "recall": result.recall,
        "taken_for": result.taken_for,
        "groups": {
            group: {"accuracy": accuracy, "samples": count}
            for group, (accuracy, count) in result.by_group.items()
        },
        "windows": [
            {"window": t.window, "accuracy": t.result.accuracy, "samples": len(t.result.truth)}
            for t in trials
        ],
        "columns": [row._asdict() for row in compact],
        "notes": [best.method, *best.notes],
    }
