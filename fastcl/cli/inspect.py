"""`fastcl inspect`."""

from pathlib import Path

from fastcl.estimators import load


def execute(model: Path) -> None:
    print(load(model, lazily=True).summary())
