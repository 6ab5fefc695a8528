"""`fastcl export`."""

from pathlib import Path
from typing import Any

from fastcl._errors import SettingError
from fastcl.cli._notes import notes
from fastcl.cli._reading import table_options
from fastcl.cli._testing import lines_on_recall, set_limit
from fastcl.data.any_file import read_paths
from fastcl.estimators import load


def execute(
    model: Path,
    out: Path,
    encoder: str | None,
    as_c: bool,
    columns: int | None,
    test: Path | None,
    false_refusals: float | None,
    **for_c: Any,
) -> None:
    for_c = {name: value for name, value in for_c.items() if value is not None}
    if for_c and not as_c:
        raise SettingError(f"--{min(for_c).replace('_', '-')} applies to --c")
    # Swapped arguments must not overwrite the model.
    if not as_c and out.suffix.lower() != ".onnx":
        raise SettingError(f"the output must end in .onnx, or --c be given; got {out}")
    if as_c and out.is_file():
        raise SettingError(f"with --c the output is a folder, and {out} is a file")
    if false_refusals is not None and not test:
        raise SettingError("--false-refusals needs labelled test data; pass --test FILE")

    classifier = load(model, encoder=encoder, lazily=not encoder)
    try:
        if false_refusals is not None:
            classifier.max_novelty = None  # So `compact` has no lost limit to warn of.
        if columns:
            classifier = classifier.compact(columns)
        lines = _tested(classifier, test, for_c.get("window"), false_refusals) if test else []
        facts = _as_c(classifier, out, **for_c) if as_c else _as_onnx(classifier, out)
    except ValueError as error:
        raise SettingError(str(error)) from None
    print(*lines, f"Wrote {out}: {facts}, {len(classifier.classes_):,} classes.", sep="\n")


def _tested(
    classifier: Any, test: Path, window: int | None, false_refusals: float | None
) -> list[str]:
    """What to say of the model as it is exported, whose limit on novelty this may set."""
    options = table_options(classifier, [test], {"window": window})
    held_out = read_paths([test], options, is_training=True, split="test")
    notes(held_out.notes)
    lines = lines_on_recall(classifier, held_out, test, before=None)
    if false_refusals is not None:
        lines.append(set_limit(classifier, held_out, test, options, false_refusals))
    return lines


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
