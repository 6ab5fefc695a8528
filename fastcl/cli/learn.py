"""`fastcl learn`."""

import dataclasses
from pathlib import Path
from typing import Any

from fastcl._errors import SettingError
from fastcl.cli._new_model import ModelFlags, suit
from fastcl.cli._notes import notes
from fastcl.cli._reading import remembered, table_options
from fastcl.cli._teaching import teach, texts_of
from fastcl.cli._testing import lines_on_recall, recalls_of, set_limit
from fastcl.cli._updating import save, updating
from fastcl.data.any_file import read_paths, read_test_split
from fastcl.estimators import load


def execute(
    model: Path,
    files: list[Path],
    test: Path | None,
    weight: float | None,
    like: Path | None,
    forget: list[str],
    rename: list[str],
    decay: float | None,
    max_novelty: float | None,
    false_refusals: float | None,
    **flags: Any,
) -> None:
    settings = ModelFlags.taken_from(flags)
    if not any((files, test, like, forget, rename, decay is not None, max_novelty is not None)):
        raise SettingError("name a file to learn, or a change such as --forget")
    if not (files or test) and any(flags.values()):
        raise SettingError("name a file to learn, or leave out the options for its table")
    if weight is not None and not (files and weight > 0):
        raise SettingError("--weight must be above 0, and needs a file to learn")
    with updating(model):
        is_new = bool(files) and like is None and not model.exists()
        classifier = (
            settings.new_classifier(files, flags) if is_new else _opened(model, like, settings)
        )
        sources = [*files, *filter(None, [test])]  # All are read before anything is learned.
        options = table_options(classifier, sources, flags)
        data = read_paths(files, options, is_training=True) if files else None
        options = options.after(data) if data else options
        held_out = read_paths([test], options, is_training=True, split="test") if test else None
        if len(files) == 1 and not test:
            held_out = read_test_split(files[0], options)
        if false_refusals is not None and not held_out:
            raise SettingError("--false-refusals needs labelled test data; pass --test FILE")
        changes = files or forget or rename or decay is not None
        before = None
        if held_out and changes and model.exists() and len(classifier.classes_):
            before = recalls_of(classifier, held_out, sources[-1])

        # A class that the file teaches anew goes first. The others go last, since one must remain.
        anew = [label for label in forget if data and label in data.labels]
        if is_new and (anew or rename or decay is not None):
            raise SettingError(f"{model} does not exist yet, so it has nothing to change")
        if anew:
            classifier.forget(anew)
        if rename:
            classifier.rename(dict(_pair(text, texts_of(classifier.classes_)) for text in rename))
        if decay is not None:
            classifier.decay(decay)
        if data:
            if is_new:
                suit(classifier, data, files[0], settings.method)
            teach(classifier, data, files[0], options, weight)
            table = remembered(classifier, options)
            classifier.provenance_ = dataclasses.replace(classifier.provenance_, table=table)
        if others := [label for label in forget if label not in anew]:
            classifier.forget(others)

        if max_novelty is not None:
            classifier.max_novelty = max_novelty
        lines = []
        if held_out:
            notes([text for text in held_out.notes if not data or text not in data.notes])
            lines = lines_on_recall(classifier, held_out, sources[-1], before)
        if held_out and false_refusals is not None:
            lines.append(set_limit(classifier, held_out, sources[-1], options, false_refusals))
        if is_new and not held_out:
            lines.append(
                "To see how good it is, give the same files and flags to `fastcl evaluate`."
            )
        save(classifier, model, *lines)


def _pair(text: str, labels: list[str]) -> tuple[str, str]:
    """A label may itself hold an equals sign."""
    pairs = [(old, text[len(old) + 1 :]) for old in labels if text.startswith(f"{old}=")]
    if len(pairs) != 1 or not pairs[0][1]:
        raise SettingError(f"--rename needs OLD=NEW, with one of the model's labels, got {text!r}")
    return pairs[0]


def _opened(model: Path, like: Path | None, settings: ModelFlags) -> Any:
    if like and not model.exists():
        return settings.opened(like).blank()
    classifier = settings.opened(model)
    if like and not load(like, lazily=True).has_features_of(classifier):
        raise SettingError(f"{model} has other features than {like}, and --like cannot change them")
    return classifier
