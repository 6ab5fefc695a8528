"""`fastcl export`."""

import argparse
from pathlib import Path

from fastcl._checks import SettingError
from fastcl.estimators import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="A model from `fastcl learn` or `fastcl run`.")
    parser.add_argument("out", type=Path, help="The .onnx file to write, or to replace.")


def execute(model: Path, out: Path) -> None:
    if out.suffix.lower() != ".onnx":  # Swapped arguments must not overwrite the model.
        raise SettingError(f"the output must end in .onnx, got {out}")
    classifier = load(model)
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        classifier.export_onnx(out)
    except ImportError as error:
        raise SettingError(str(error)) from None
    print(f"Wrote {out}: {out.stat().st_size / 1e6:.1f} MB, {len(classifier.classes_):,} classes.")
