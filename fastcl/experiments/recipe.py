"""The settings of a run. Each is also a flag of `fastcl run`, and can be swept."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Mapping
from typing import Any

from fastcl.nn.gim import GATES
from fastcl.strategies.embedding import SAMPLINGS

# What a scenario's samples are. It decides which networks, methods and settings apply.
SEQUENCES, COPY, IMAGES = "sequences", "copy", "images"
_RECURRENT, _LABELLED = (SEQUENCES, COPY), (SEQUENCES, IMAGES)


class SettingError(ValueError):
    """An experiment that cannot run as asked. The message is one line, and names the cause."""


def _setting(
    default: Any,
    text: str,
    kinds: tuple[str, ...] = (SEQUENCES, COPY, IMAGES),
    choices: tuple[str, ...] = (),
    *,
    positive: bool = False,
    most: float = math.inf,
) -> Any:
    rules = {"help": text, "kinds": kinds, "choices": choices, "positive": positive, "most": most}
    return dataclasses.field(default=default, metadata=rules)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The defaults are those for the user's own sequences."""

    # Data
    tasks: int = _setting(5, "how many tasks", positive=True)
    validation: bool = _setting(False, "score a fifth held out of training, and not the test data")
    train_samples: int = _setting(0, "the most training samples per task; 0 for all")
    test_samples: int = _setting(0, "the most test samples per task; 0 for all")
    scaling: str = _setting("fitted", "of the inputs", _LABELLED, ("fitted", "fixed"))
    suffix: int = _setting(0, "rows of the common suffix, in stroke-sequences", (SEQUENCES,))
    task_incremental: bool = _setting(False, "mask the outputs of other tasks", (IMAGES,))

    # Training
    steps: int = _setting(0, "batches per task; 0 follows epochs, or else the data's size")
    epochs: float = _setting(0.0, "passes over each task")
    batch_size: int = _setting(32, "samples per step", positive=True)
    optimizer: str = _setting("adam", "new for each task", choices=("adam", "rmsprop", "sgd"))
    learning_rate: float = _setting(2e-3, "at the start of each task", positive=True)
    schedule: str = _setting("cosine", "of the learning rate", choices=("cosine", "constant"))
    momentum: float = _setting(0.0, "of SGD and RMSprop", most=1)
    weight_decay: float = _setting(0.0, "L2 weight")
    clip_norm: float = _setting(1.0, "the longest gradient; 0 for no limit")

    # Networks
    hidden_size: int = _setting(64, "units, or a CNN's first channels", positive=True)
    memory_start: str = _setting(
        "identity", "an LMN's W_mm", _RECURRENT, ("identity", "orthogonal")
    )
    orthogonality: float = _setting(0.0, "weight of an LMN's penalty", _RECURRENT)
    init: str = _setting("torch", "of an image network's weights", (IMAGES,), ("torch", "glorot"))
    activation: str = _setting("relu", "a KAF network is 30% narrower", (IMAGES,), ("relu", "kaf"))
    kaf_kernel: str = _setting("gaussian", "of the KAF", (IMAGES,), ("gaussian", "softplus"))

    # GIM's gate
    gate: str = _setting("autoencoder", "GIM's gate", (SEQUENCES,), GATES)
    gate_size: int = _setting(0, "units of each autoencoder; 0 follows the data", (SEQUENCES,))
    gate_features: int = _setting(2000, "of the analytic gate", (SEQUENCES,), positive=True)
    gate_learning_rate: float = _setting(1e-2, "of autoencoders' Adam", (SEQUENCES,), positive=True)
    gate_weight_decay: float = _setting(0.0, "autoencoders' L2 weight", (SEQUENCES,))
    group_size: int = _setting(
        32, "samples that vote in group routing", (SEQUENCES,), positive=True
    )

    # Strategies
    memory_size: int = _setting(128, "samples kept per task", _LABELLED, positive=True)
    sample_size: int = _setting(32, "samples drawn from a memory per step; 0 for all", _LABELLED)
    margin: float = _setting(0.5, "GEM's margin", _LABELLED)
    ridge: float = _setting(0.0, "GEM's ridge", _LABELLED)
    refresh_every: int = _setting(1, "steps that GEM keeps a gradient", _LABELLED, positive=True)
    fisher_samples: int = _setting(256, "samples in EWC's Fisher", _LABELLED, positive=True)
    ewc_strength: float = _setting(1e4, "of both EWC methods", _LABELLED)
    ewc_decay: float = _setting(0.9, "of online EWC", _LABELLED, most=1)
    si_strength: float = _setting(10.0, "of SI", _LABELLED)
    lwf_strength: float = _setting(1.0, "of LwF", _LABELLED)
    embedding_strength: float = _setting(1.0, "of embedding regularization", _LABELLED)
    sampling: str = _setting("distance", "of embedding regularization", _LABELLED, SAMPLINGS)
    two_step: bool = _setting(False, "a separate step on the embedding penalty", _LABELLED)

    # Report
    curve_points: int = _setting(4, "evaluations per task for the learning curves")

    def with_settings(self, settings: Mapping[str, Any]) -> "Recipe":
        """Naming `epochs` or `steps` clears the other."""
        cleared = {"steps": 0, "epochs": 0.0} if {"steps", "epochs"} & settings.keys() else {}
        return dataclasses.replace(self, **(cleared | dict(settings)))  # type: ignore[arg-type]


SETTINGS: dict[str, Any] = {field.name: field for field in dataclasses.fields(Recipe)}


@dataclasses.dataclass(frozen=True)
class Preset:
    """A recipe, and where single methods depart from it."""

    recipe: Recipe
    by_method: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)

    def recipe_for(self, method: str | None, settings: Mapping[str, Any]) -> Recipe:
        """The user's own `settings` come last."""
        own = self.by_method.get(method or "", {})
        return self.recipe.with_settings(own).with_settings(settings)

    def changed(self, **settings: Any) -> "Preset":
        """The same for every method, with these settings."""
        by_method = {
            method: {name: value for name, value in own.items() if name not in settings}
            for method, own in self.by_method.items()
        }
        return Preset(self.recipe.with_settings(settings), by_method)


def checked_setting(name: str, value: Any, kind: str) -> Any:
    """`value` in the setting's own type, if it is legal for this kind of scenario."""
    if name not in SETTINGS:
        nearest = ", ".join(difflib.get_close_matches(name, SETTINGS, cutoff=0))
        raise SettingError(f"there is no setting {name!r}; the nearest are {nearest}")
    rules, own_type = SETTINGS[name].metadata, type(SETTINGS[name].default)
    if kind not in rules["kinds"]:
        raise SettingError(f"{name} does not apply to this scenario")

    if own_type is str:
        is_legal, expected = value in rules["choices"], f"one of {', '.join(rules['choices'])}"
    elif own_type is bool:
        is_legal, expected = isinstance(value, bool), "true or false"
    else:
        is_number = isinstance(value, numbers.Integral if own_type is int else numbers.Real)
        most = min(rules["most"], 2**31 if own_type is int else 1e30)
        is_legal = is_number and not isinstance(value, bool) and 0 <= value <= most
        is_legal = is_legal and (value > 0 or not rules["positive"])
        noun = "a whole number" if own_type is int else "a number"
        expected = f"{noun} {'above' if rules['positive'] else 'from'} 0, up to {most:g}"
    if not is_legal:
        raise SettingError(f"{name} must be {expected}, got {value!r}")
    return own_type(value)
