"""`fastcl inspect`."""

import argparse
from pathlib import Path

from fastcl.cli._digests import file_names
from fastcl.data._labels import label_order
from fastcl.estimators import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="A model from `fastcl learn` or `fastcl run`.")


def execute(model: Path) -> None:
    classifier = load(model)
    known, table = classifier._knowledge, dict(getattr(classifier, "_table", {}))
    period = table.pop("period", None)
    names = getattr(classifier, "feature_names_in_", [classifier.n_features_in_])
    facts = {
        "Method": getattr(classifier, "method", "features"),
        "Channels": ", ".join(map(str, names)),
        "Tables": " ".join(f"--{name} {_as_flag(value)}" for name, value in table.items()),
        "Time from frame to frame": period and f"{period[0]:.4g} {period[1]}",
        "Max novelty": classifier.max_novelty,
        "Raw samples held": len(known.held or ()) or "none",
        "Files learned": ", ".join(file_names(classifier)),
    }
    print(*(f"{name}: {fact}" for name, fact in facts.items() if fact not in ("", None)), sep="\n")

    labels = [*map(str, known.labels.tolist())]
    print(f"Classes: {len(classifier.classes_):,}")
    width = max(map(len, labels), default=0)
    for place in sorted(range(len(labels)), key=lambda place: label_order(labels[place])):
        hint = "" if known.shown[place] else ", only hidden"
        print(f"  {labels[place]:<{width}}  {round(known.counts[place], 3):,.10g}{hint}")


def _as_flag(value: object) -> str:
    return ",".join(value) if isinstance(value, list) else str(value)
