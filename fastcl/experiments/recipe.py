"""The settings of a run. Each is also a flag of `fastcl run`, and can be swept."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Mapping
from typing import Any

from fastcl._choices import GATES, SAMPLINGS
from fastcl._errors import SettingError as SettingError
from fastcl.estimators.gim.recipe import TrainingRecipe

# What a scenario's samples are. It decides which networks, methods and settings apply.
SEQUENCES, COPY, IMAGES, DATASETS = KINDS = "sequences", "copy", "images", "datasets"
LABELLED = SEQUENCES, IMAGES, DATASETS
_RECURRENT, _FEEDFORWARD, _GATED = (SEQUENCES, COPY), (IMAGES, DATASETS), (SEQUENCES,)


@dataclasses.dataclass(frozen=True)
class Setting:
    """A keyword of `run_experiment` and a flag of `fastcl run`, which can be swept.

    Args:
        default: A bool, int, float or str, which also gives the type.
        help: One sentence for `fastcl run --help`.
        kinds: The kinds of scenario to which it applies.
        choices: The texts that it may be; with none, any.
        least, most: The range of a number.
        positive: Whether a number must lie above `least`.

    Example:
        >>> Setting(0.5, "The share of samples to keep.", most=1).checked("share", 1)
        1.0
    """

    default: Any
    help: str
    _: dataclasses.KW_ONLY
    kinds: tuple[str, ...] = KINDS
    choices: tuple[str, ...] = ()
    least: float = 0
    most: float = math.inf
    positive: bool = False

    def checked(self, name: str, value: Any) -> Any:
        """Gives a value in the setting's own type, or raises `SettingError` if it is not legal.

        Args:
            name: What the error calls the setting.
            value: The value to check.
        """
        own_type = type(self.default)
        if own_type is str:
            is_legal = value in self.choices if self.choices else isinstance(value, str)
            expected = f"one of {', '.join(self.choices)}" if self.choices else "a text"
        elif own_type is bool:
            is_legal, expected = isinstance(value, bool), "true or false"
        else:
            is_number = isinstance(value, numbers.Integral if own_type is int else numbers.Real)
            most = min(self.most, 2**31 if own_type is int else 1e30)
            is_legal = is_number and not isinstance(value, bool) and self.least <= value <= most
            is_legal = is_legal and (value > self.least or not self.positive)
            noun = "a whole number" if own_type is int else "a number"
            start = "above" if self.positive else "from"
            expected = f"{noun} {start} {self.least:g}, up to {most:g}"
        if not is_legal:
            raise SettingError(f"{name} must be {expected}, got {value!r}")
        return own_type(value)


def _field(default: Any, text: str, kinds: tuple[str, ...] = KINDS, **rules: Any) -> Any:
    setting = Setting(default, text, kinds=kinds, **rules)
    return dataclasses.field(default=default, metadata={"setting": setting})


_USUAL = TrainingRecipe()


@dataclasses.dataclass(frozen=True)
class Recipe(TrainingRecipe):
    """The defaults are those for the user's own sequences."""

    # Data
    tasks: int = _field(5, "The number of tasks.", positive=True)
    shuffle_classes: bool = _field(False, "Let each seed draw its own order of the classes.")
    validation: bool = _field(False, "Score a fifth held out of training, and not the test data.")
    train_samples: int = _field(0, "The most training samples per task; 0 means all.")
    test_samples: int = _field(0, "The most test samples per task; 0 means all.")
    scaling: str = _field(
        "fitted", "How inputs are scaled.", (SEQUENCES, IMAGES), choices=("fitted", "fixed")
    )
    scale_on: str = _field(
        "first-task",
        "The data that a fitted scaling sees; all-tasks peeks ahead, and keeps glitches.",
        (SEQUENCES, IMAGES),
        choices=("first-task", "all-tasks"),
    )
    suffix: int = _field(0, "The rows of the common ending in stroke-sequences.", (SEQUENCES,))
    task_incremental: bool = _field(False, "Mask the outputs of other tasks.", _FEEDFORWARD)

    # Training
    steps: int = _field(_USUAL.steps, "Batches per task; 0 follows epochs, or the data's size.")
    epochs: float = _field(_USUAL.epochs, "Passes over each task.")
    batch_size: int = _field(_USUAL.batch_size, "Samples per step.", positive=True)
    batch_frames: int = _field(
        _USUAL.batch_frames,
        "Long sequences get batches of this many frames; 0 means no limit.",
        _RECURRENT,
    )
    optimizer: str = _field(
        _USUAL.optimizer, "The optimizer, new for each task.", choices=("adam", "rmsprop", "sgd")
    )
    learning_rate: float = _field(_USUAL.learning_rate, "The rate as a task starts.", positive=True)
    schedule: str = _field(_USUAL.schedule, "How the rate changes.", choices=("cosine", "constant"))
    momentum: float = _field(_USUAL.momentum, "The momentum of SGD and RMSprop.", most=1)
    weight_decay: float = _field(_USUAL.weight_decay, "The weight of the L2 penalty.")
    clip_norm: float = _field(_USUAL.clip_norm, "The longest gradient; 0 means no limit.")

    # Networks
    hidden_size: int = _field(
        _USUAL.hidden_size, "Units per layer, or a CNN's first channels.", positive=True
    )
    memory_start: str = _field(
        _USUAL.memory_start,
        "How an LMN's memory matrix starts.",
        _RECURRENT,
        choices=("identity", "orthogonal"),
    )
    stable_memory: bool = _field(
        _USUAL.stable_memory, "Keep an LMN's memory from exploding, at any length.", _RECURRENT
    )
    orthogonality: float = _field(
        _USUAL.orthogonality, "The weight of an LMN's orthogonality penalty.", _RECURRENT
    )
    init: str = _field(
        "torch", "How an image network's weights start.", _FEEDFORWARD, choices=("torch", "glorot")
    )
    activation: str = _field(
        "relu",
        "The activation; KAF networks are 30% narrower.",
        _FEEDFORWARD,
        choices=("relu", "kaf"),
    )
    kaf_kernel: str = _field(
        "gaussian", "The kernel of each KAF.", _FEEDFORWARD, choices=("gaussian", "softplus")
    )

    # GIM's gate
    gate: str = _field(_USUAL.gate, "The gate that picks GIM's expert.", _GATED, choices=GATES)
    gate_size: int = _field(_USUAL.gate_size, "Units per autoencoder; 0 follows the data.", _GATED)
    gate_features: int = _field(
        _USUAL.gate_features, "The analytic gate's random features.", _GATED, positive=True
    )
    gate_learning_rate: float = _field(
        _USUAL.gate_learning_rate, "The autoencoders' learning rate.", _GATED, positive=True
    )
    gate_weight_decay: float = _field(
        _USUAL.gate_weight_decay, "The weight of the autoencoders' L2 penalty.", _GATED
    )
    group_size: int = _field(32, "Samples that vote in group routing.", _GATED, positive=True)

    # Strategies
    memory_size: int = _field(128, "Samples kept per task.", LABELLED, positive=True)
    sample_size: int = _field(32, "Samples drawn from a memory per step; 0 means all.", LABELLED)
    margin: float = _field(0.5, "The least value of GEM's dual variables.", LABELLED)
    ridge: float = _field(0.0, "What GEM adds to its Gram matrix's diagonal.", LABELLED)
    refresh_every: int = _field(1, "Steps that GEM keeps a gradient.", LABELLED, positive=True)
    project_step: bool = _field(True, "Project GEM's steps as well as its gradients.", LABELLED)
    fisher_samples: int = _field(256, "Samples in EWC's Fisher.", LABELLED, positive=True)
    ewc_strength: float = _field(300.0, "The weight of both EWC methods' penalty.", LABELLED)
    ewc_decay: float = _field(
        0.9, "The share of importance that online EWC keeps.", LABELLED, most=1
    )
    si_strength: float = _field(10.0, "The weight of SI's penalty.", LABELLED)
    lwf_strength: float = _field(1.0, "The weight of LwF's penalty.", LABELLED)
    embedding_strength: float = _field(1.0, "The weight of the embedding penalty.", LABELLED)
    sampling: str = _field(
        "distance", "How embedding regularization draws samples.", LABELLED, choices=SAMPLINGS
    )
    two_step: bool = _field(False, "Take a separate step on the embedding penalty.", LABELLED)

    # Report
    curve_points: int = _field(4, "Evaluations per task for the learning curves.")

    # Values given to the settings that came with a registered method.
    registered: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def with_settings(self, settings: Mapping[str, Any]) -> "Recipe":
        """Naming `epochs` or `steps` clears the other."""
        fields: dict[str, Any] = (
            {"steps": 0, "epochs": 0.0} if {"steps", "epochs"} & {*settings} else {}
        )
        registered = dict(self.registered)
        for name, value in settings.items():
            (fields if name in _FIELDS else registered)[name] = value
        return dataclasses.replace(self, **fields, registered=registered)

    def as_dict(self) -> dict[str, Any]:
        """The value of every setting."""
        given = {name: getattr(self, name) for name in _FIELDS} | dict(self.registered)
        return {name: given.get(name, setting.default) for name, setting in SETTINGS.items()}


_FIELDS = {f.name: f.metadata["setting"] for f in dataclasses.fields(Recipe) if f.metadata}
SETTINGS: dict[str, Setting] = dict(_FIELDS)  # Registered methods add their own.

# How a stored experiment ran if it lacks these settings, and so how it goes on.
BEFORE_THEY_EXISTED = {
    "scale_on": "all-tasks",
    "batch_frames": 0,
    "stable_memory": False,
    "project_step": False,
}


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
    if kind not in SETTINGS[name].kinds:
        raise SettingError(f"{name} does not apply to this scenario")
    return SETTINGS[name].checked(name, value)
