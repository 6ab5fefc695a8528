"""`fastcl merge`."""

import argparse
from pathlib import Path

from fastcl._checks import SettingError
from fastcl.cli._updating import save, updating
from fastcl.estimators import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("out", type=Path, help="A new file, or one of the models.")
    add("models", type=Path, nargs="+", help="Models with the same features, as from learn --like.")


def execute(out: Path, models: list[Path]) -> None:
    paths = [model.resolve() for model in models]
    if len({*paths}) < len(paths):
        raise SettingError("a model is named twice, so its samples would count twice")
    with updating(out):
        if out.exists() and out.resolve() not in paths:
            raise SettingError(f"{out} exists already; to add to it, name it among the models too")
        classifier = load(models[0])
        for model in models[1:]:
            other = load(model)
            try:
                classifier.merge(other)
            except ValueError as error:
                raise ValueError(f"{model}: {error}") from None
        save(classifier, out)
