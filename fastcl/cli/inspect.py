"""`fastcl inspect`."""

import argparse
from pathlib import Path

from fastcl.estimators import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="A model from `fastcl learn` or `fastcl run`.")


def execute(model: Path) -> None:
    print(load(model).summary())
