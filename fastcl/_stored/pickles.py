"""Opens what releases pickled, by the names that their classes had.

Most of those names now give a plain record, which the object that holds it turns into the state
that `save` would have written.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from fastcl._stored import classifiers

_TALLIES = "lengths", "roughness", "files"


class Record:
    """It takes whatever attributes were pickled."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


class Tally(dict[tuple[int, Any], float]):
    """A weight for each class and item."""

    def columns(self) -> list[list[Any]]:
        return [[label for label, _ in self], [item for _, item in self], [*self.values()]]


ConvolutionFeatures = RandomFeatures = Knowledge = GimModel = SequenceModel = VectorModel = Record


def upgraded(attributes: dict[str, Any], name: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A pickled classifier's attributes as today's. It gets the `defaults` of later arguments."""
    attributes = {**defaults, **attributes}
    if "_knowledge" not in attributes:
        return attributes
    content = classifiers.upgraded(_content_of(attributes, name, defaults))
    kept = {
        name: value for name, value in attributes.items() if name not in ("_knowledge", "_table")
    }
    return kept | content["parameters"] | {"_learned": content}


def _content_of(attributes: dict[str, Any], name: str, parameters: Iterable[str]) -> dict[str, Any]:
    """What the classifier would have saved."""
    known, channels = attributes["_knowledge"], attributes.get("feature_names_in_")
    tallies = {name: getattr(known, name, None) for name in _TALLIES}
    is_gim = hasattr(known.model, "gim")
    return {
        "class": name,
        "parameters": {name: attributes[name] for name in parameters},
        "model_type": "gim" if is_gim else "vector" if name == "FeatureClassifier" else "sequence",
        "model": {
            "scaling": vars(known.model.scaling),
            **(_gim if is_gim else _heads)(known.model),
        },
        "labels": known.labels.tolist(),
        "counts": known.counts.tolist(),
        "shown": known.shown.tolist(),
        "seed": known.seed,
        "longest": known.longest,
        **{name: tally.columns() for name, tally in tallies.items() if tally is not None},
        "channels": None if channels is None else channels.tolist(),
        "table": attributes.get("_table", {}),
    }


def _gim(model: Record) -> dict[str, Any]:
    state: dict[str, Tensor] = model.gim.state_dict()
    recipe = dataclasses.asdict(model.recipe)
    return {"arguments": model.gim.arguments(), "state": state, "recipe": recipe}


def _heads(model: Record) -> dict[str, Any]:
    heads = model.heads if hasattr(model, "heads") else [model.head]
    names = "features", "ridge", "standardize"
    saved = [
        {"head": {name: getattr(head, name) for name in names}, "sums": head.get_extra_state()}
        for head in heads
    ]
    return {"weights": model.weights, "heads": saved}
