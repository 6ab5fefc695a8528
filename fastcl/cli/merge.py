"""`fastcl merge`."""

from pathlib import Path

from fastcl._errors import SettingError
from fastcl.cli._updating import save, updating
from fastcl.estimators import load


def execute(out: Path, models: list[Path]) -> None:
    paths = [model.resolve() for model in models]
    if len({*paths}) < len(paths):
        raise SettingError("a model is named twice, so its samples would count twice")
    with updating(out):
        if out.exists() and out.resolve() not in paths:
            raise SettingError(f"{out} exists already; to add to it, name it among the models too")
        # A model that is updated keeps its own settings, such as its limit on novelty.
        first, *others = sorted(models, key=lambda model: model.resolve() != out.resolve())
        classifier = load(first, lazily=True)
        for model in others:
            other = load(model, lazily=True)
            try:
                classifier.merge(other)
            except ValueError as error:
                raise ValueError(f"{model}: {error}") from None
        save(classifier, out)
