"""`fastcl export`."""

from pathlib import Path
from typing import Any

from fastcl._errors import SettingError
from fastcl.estimators import load


def execute(
    model: Path, out: Path, encoder: str | None, as_c: bool, columns: int | None, **for_c: Any
) -> None:
    for_c = {name: value for name, value in for_c.items() if value is not None}
    if for_c and not as_c:
        raise SettingError(f"--{min(for_c).replace('_', '-')} applies to --c")
    if (
        not as_c and out.suffix.lower() != ".onnx"
    ):  # Swapped arguments must not overwrite the model.
        raise SettingError(f"the output must end in .onnx, or --c be given; got {out}")
    if as_c and out.is_file():
        raise SettingError(f"with --c the output is a folder, and {out} is a file")
    classifier = load(model, encoder=encoder, lazily=not encoder)
    try:
        classifier = classifier.compact(columns) if columns else classifier
        facts = _as_c(classifier, out, **for_c) if as_c else _as_onnx(classifier, out)
    except ValueError as error:
        raise SettingError(str(error)) from None
    print(f"Wrote {out}: {facts}, {len(classifier.classes_):,} classes.")


def _as_onnx(classifier: Any, out: Path) -> str:
    out.parent.mkdir(parents=True, exist_ok=True)
    classifier.export_onnx(out)
    return f"{out.stat().st_size / 1e6:.1f} MB"


def _as_c(
    classifier: Any, out: Path, spare_classes: int = 4, window: int | None = None, **others: Any
) -> str:
    classifier.export_c(out, spare_classes=spare_classes, window=window, **others)
    sizes = classifier.device_sizes(spare_classes, window=window)
    return f"{sizes.flash / 1e3:.1f} kB of constants, a state of {sizes.state / 1e3:.1f} kB"
