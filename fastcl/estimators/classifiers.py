"""The two classifiers, and how they are loaded."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted, validate_data

from fastcl._checks import check_choice, checked_count, one_line
from fastcl._devices import cpu_by_default
from fastcl.data import DataError, Scaling, Sequences
from fastcl.data.storage import load_tensors
from fastcl.estimators._inputs import plain, sequences_of, vectors_of
from fastcl.estimators.base import CLASSIFIER_FORMAT, Classifier
from fastcl.estimators.gim_training import make_gim
from fastcl.estimators.knowledge import Knowledge
from fastcl.estimators.models import GimModel, Model, SequenceModel, VectorModel
from fastcl.estimators.recipe import TrainingRecipe
from fastcl.estimators.saved_model import (
    MODEL_FORMAT,
    SavedModel,
    doubt_of_lengths,
    model_file,
    saved_model_of,
)
from fastcl.estimators.stream import SMOOTHING, Stream
from fastcl.nn.gim import GATES

METHODS = "analytic", "gim-lmn", "gim-lstm"


class SequenceClassifier(Classifier):
    """Classifies sequences, and goes on learning new classes without their old samples.

    `X` is `[N, T, D]`, `[N, T]`, or a list of `[T, D]` of any lengths, from NumPy, torch or pandas.
    Data frames in a list are matched by their column names. Labels are numbers or text.

    Args:
        method: `"analytic"` is ridge regression on random features. It knows only sums over its
            samples, so it can also merge and unlearn. `"gim-lmn"` and `"gim-lstm"` train one
            expert of Gated Incremental Memories on each call, as `fastcl run` does.
        channels_first: Whether `X` is `[N, D, T]`, or a list of `[D, T]`.
        features: The random features of `"analytic"`, or of GIM's analytic gate. The model grows
            with their square, to 58 MB by default, or 33 MB for the gate.
        gate: GIM's gate: `"analytic"`, or the paper's `"autoencoder"`, which routes worse.
        hidden_size: The units of each of GIM's experts.
        steps: GIM's optimizer steps on each call. By default they follow the data's size.
        max_novelty: Above this `novelty`, `fastcl predict` gives no label. `save` keeps it.
        random_state: Seeds the random features and the training.
        verbose: Whether to show a progress bar.

    An argument that would do nothing with the others is refused when the classifier learns.

    Attributes:
        classes_: The labels that it predicts, sorted.
        class_count_: The samples of each, or their weight. A GIM from `fastcl run` starts at 0.
        n_features_in_, feature_names_in_: The number of channels, and any names.

    Example:
        >>> wave = np.sin(np.arange(30) * np.array([[0.2], [0.9], [2.0]]))
        >>> clf = SequenceClassifier(random_state=0).partial_fit(wave[:2], ["slow", "brisk"])
        >>> clf.partial_fit(wave[2:], ["fast"]).predict(wave).tolist()
        ['slow', 'brisk', 'fast']
    """

    _models: ClassVar[Mapping[str, Any]] = {
        "sequence": SequenceModel,
        "reservoir": SequenceModel,  # its name in format 1
        "gim": GimModel,
    }

    def __init__(
        self,
        method: str = "analytic",
        *,
        channels_first: bool = False,
        features: int = TrainingRecipe.gate_features,
        gate: str = "analytic",
        hidden_size: int = TrainingRecipe.hidden_size,
        steps: int | None = None,
        max_novelty: float | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.method, self.channels_first, self.features = method, channels_first, features
        self.gate, self.hidden_size, self.steps = gate, hidden_size, steps
        self.max_novelty, self.random_state, self.verbose = max_novelty, random_state, verbose

    def stream(
        self, window: int | None = None, hop: int | None = None, *, smoothing: float = SMOOTHING
    ) -> Stream:
        """Takes live frames through its `push`, and answers for each window as it becomes whole.

        Args:
            window: Its frames. By default the model's own, or the one length that it has learned.
            hop: The frames from one window to the next. By default the model's own, or `window`.
            smoothing: How many windows' lengths a class usually lasts. 0 turns smoothing off.
        """
        check_is_fitted(self)
        known, table = self._knowledge, getattr(self, "_table", {})
        own = table.get("window", known.longest if known.longest == known.shortest else None)
        if (window := own if window is None else window) is None:
            raise ValueError("the model has no window of its own, so pass one")
        return Stream(self, window, table.get("hop", window) if hop is None else hop, smoothing)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # To scikit-learn, a 2-D array's columns are a fixed number of features. Ours are steps.
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _read(self, X: Any, is_first: bool) -> Sequences:
        known = None if is_first else getattr(self, "feature_names_in_", None)
        samples, names = sequences_of(X, self.channels_first, known)
        width = samples.frames.shape[1]
        if is_first:
            self.n_features_in_ = width
            self.__dict__.pop("feature_names_in_", None)
            if names is not None:
                self.feature_names_in_ = np.array(names, object)
        elif width != self.n_features_in_:
            raise ValueError(
                f"X has {width} channels, and the model reads {self.n_features_in_}; "
                f"each sequence must be {'[D, T]' if self.channels_first else '[T, D]'}"
            )
        frames = np.take(samples.frames.numpy(), self._channel_order(), 1)
        return Sequences(torch.from_numpy(frames), samples.lengths, samples.labels)

    def _checked(self, X: Any) -> Sequences:
        samples = super()._checked(X)
        if doubt := doubt_of_lengths(samples.lengths, self._knowledge.longest):
            warnings.warn(doubt, RuntimeWarning, stacklevel=3)
        return samples

    def _channel_order(self) -> list[int]:
        """By name, so that the order of a table's columns changes nothing."""
        names = getattr(self, "feature_names_in_", self.n_features_in_ * [""])
        return sorted(range(len(names)), key=lambda index: names[index].casefold())

    def _learn(
        self, X: Any, y: Any, sample_weight: Any, classes: Any, known: Knowledge | None
    ) -> Self:
        check_choice("method", self.method, METHODS)
        if sample_weight is not None and self.method != "analytic":
            raise ValueError(
                "sample_weight needs an analytic model, since a GIM cannot weigh exactly"
            )
        recipe = self._recipe()
        for name, learned in _built_with(known.model).items() if known else ():
            if (wanted := getattr(self, name)) != learned:
                raise ValueError(
                    f"the model has the {name} {learned}, not {wanted}; fit starts afresh"
                )
        for name, default in self._idle_defaults().items():
            if getattr(self, name) != default:
                setting = 'gate="autoencoder"' if name == "features" else 'method="analytic"'
                raise ValueError(f"{name} does nothing with {setting}; leave it out")
        if known is not None and isinstance(model := known.model, GimModel):
            known = dataclasses.replace(known, model=dataclasses.replace(model, recipe=recipe))
        return super()._learn(X, y, sample_weight, classes, known)

    def _idle_defaults(self) -> dict[str, Any]:
        """The default of each argument that does nothing with the others."""
        defaults = SequenceClassifier().get_params()
        if self.method == "analytic":
            return {name: defaults[name] for name in ("gate", "hidden_size", "steps")}
        return {"features": defaults["features"]} if self.gate == "autoencoder" else {}

    def _adopt(self, known: Knowledge) -> Self:
        for name, default in self._idle_defaults().items():  # A stored model may have any values.
            setattr(self, name, default)
        return super()._adopt(known)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_knowledge" in state:
            self._adopt(self._knowledge)

    def _start(self, samples: Sequences, seed: int) -> Model:
        recipe = self._recipe()
        if self.method == "analytic":
            return SequenceModel.fitted_to(samples, recipe.gate_features, seed)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            gim = make_gim(self.n_features_in_, self.method.removeprefix("gim-"), recipe)
        return GimModel(Scaling.fit(samples.frames), gim, recipe)

    def _recipe(self) -> TrainingRecipe:
        check_choice("gate", self.gate, GATES)
        return TrainingRecipe(
            steps=0 if self.steps is None else checked_count("steps", self.steps),
            hidden_size=checked_count("hidden_size", self.hidden_size),
            gate=str(self.gate),
            gate_features=checked_count("features", self.features),
        )


class FeatureClassifier(Classifier):
    """Classifies vectors `[N, D]`, such as a frozen network's embeddings, and goes on learning.

    It is ridge regression on random cosines. Its methods and attributes are those of an analytic
    `SequenceClassifier`.

    Args:
        features: The random cosines. The model grows with their square, to 33 MB by default.
        max_novelty: Above this `novelty`, `fastcl predict` gives no label. `save` keeps it.
        random_state: Seeds the cosines.
        verbose: Whether to show a progress bar.

    Example:
        >>> clf = FeatureClassifier(random_state=0).partial_fit([[0, 1], [1, 0]], ["a", "b"])
        >>> clf.partial_fit([[1, 1]], ["c"]).predict([[0.9, 1.1], [0.1, 0.9]]).tolist()
        ['c', 'a']
    """

    _models: ClassVar[Mapping[str, Any]] = {"vector": VectorModel}

    def __init__(
        self,
        *,
        features: int = 4000,
        max_novelty: float | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.features, self.max_novelty = features, max_novelty
        self.random_state, self.verbose = random_state, verbose

    def _read(self, X: Any, is_first: bool) -> Sequences:
        return vectors_of(validate_data(self, plain(X), reset=is_first, dtype=np.float64))

    def _start(self, samples: Sequences, seed: int) -> Model:
        return VectorModel.fitted_to(samples, checked_count("features", self.features), seed)


@cpu_by_default()
def load(path: str | os.PathLike[str]) -> SequenceClassifier | FeatureClassifier:
    """Opens what `save`, `fastcl learn` or `fastcl run` wrote. No code in the file can run.

    Args:
        path: The file, or the folder of a run that saved one model.
    """
    file = model_file(Path(path))
    content = load_tensors(file, "model", MODEL_FORMAT, classifier=CLASSIFIER_FORMAT)
    if content["kind"] == "model":
        return _of_saved_model(saved_model_of(content, file, "cpu"))
    try:
        classes: Any = {cls.__name__: cls for cls in (SequenceClassifier, FeatureClassifier)}
        return classes[content["class"]]._from_state(content)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"{file}: is a damaged model ({one_line(error)})") from None


def _of_saved_model(saved: SavedModel) -> SequenceClassifier:
    gim, count = saved.gim, len(saved.class_names)
    model = GimModel(saved.scaling, gim, TrainingRecipe())
    shown = np.isin(np.arange(count), gim.classes.tolist())
    known = Knowledge(model, np.array(saved.class_names), np.zeros(count), shown, 0, saved.longest)
    return SequenceClassifier._knowing(known, **_built_with(model))


def _built_with(model: Model) -> dict[str, Any]:
    """The arguments of `SequenceClassifier` that a model keeps from its first call."""
    if not isinstance(model, GimModel):
        return {"method": "analytic"}
    gim = model.gim
    features = {"features": gim.gate_features} if gim.gate.name == "analytic" else {}
    method, gate = f"gim-{gim.experts.cell}", gim.gate.name
    return {"method": method, "gate": gate, "hidden_size": gim.experts.hidden_size, **features}
