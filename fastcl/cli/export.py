"""`fastcl export`."""

from pathlib import Path

from fastcl._errors import SettingError
from fastcl.estimators import load


def execute(model: Path, out: Path, encoder: str | None) -> None:
    if out.suffix.lower() != ".onnx":  # Swapped arguments must not overwrite the model.
        raise SettingError(f"the output must end in .onnx, got {out}")
    classifier = load(model, encoder=encoder)
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        classifier.export_onnx(out)
    except ValueError as error:
        raise SettingError(str(error)) from None
    print(f"Wrote {out}: {out.stat().st_size / 1e6:.1f} MB, {len(classifier.classes_):,} classes.")
