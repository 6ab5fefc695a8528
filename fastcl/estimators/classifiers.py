"""The classifiers of sequences and of vectors."""

import dataclasses
import warnings
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import validate_data

from fastcl._checks import check_choice, checked_count, checked_device
from fastcl._choices import CLASSIFIER_METHODS, GATES
from fastcl.analytic.features import SequenceFeatures, VectorFeatures
from fastcl.analytic.model import Model
from fastcl.data import Sequences
from fastcl.estimators._host import working_on_cpu
from fastcl.estimators.base import Classifier
from fastcl.estimators.gim.model import GimModel
from fastcl.estimators.gim.recipe import TrainingRecipe
from fastcl.estimators.gim.saved_model import (
    SavedModel,
    warning_of_lengths,
)
from fastcl.estimators.inputs import (
    Array,
    Samples,
    is_table_of_numbers,
    sequences_of,
    stacked,
    vectors_of,
    warn_if_transposed,
)
from fastcl.estimators.learned import Learned, batches_of
from fastcl.estimators.provenance import Provenance
from fastcl.estimators.stream import SMOOTHING, Stream


class SequenceClassifier(Classifier):
    """Classifies sequences, and goes on learning new classes without their old samples.

    `X` is `[N, T, D]`, `[N, T]`, or a list of `[T, D]` of any lengths, from NumPy, torch or pandas.
    Data frames in a list are matched by their column names. Labels are numbers or text.

    Args:
        method: `"analytic"` is a linear classifier on random features. It knows only sums over its
            samples, so it can also merge and unlearn. `"gim-lmn"` and `"gim-lstm"` train one
            expert of Gated Incremental Memories on each call, as `fastcl run` does.
        channels_first: Whether `X` is `[N, D, T]`, or a list of `[D, T]`. By default it is not, and
            a first call with more channels than steps draws a warning.
        length: The usual length of a sequence, which sets the dilations of `"analytic"`. By default
            it is the first call's median. Models of one seed and length can merge.
        features: The random features of `"analytic"`, or of GIM's analytic gate. The model grows
            with their square.
        gate: GIM's gate: `"analytic"`, or the paper's `"autoencoder"`, which routes worse.
        hidden_size: The units of each of GIM's experts.
        steps: GIM's optimizer steps on each call. By default they follow the data's size.
        max_novelty: Above this `novelty`, a sample is of no known class. `save` keeps it.
        random_state: Seeds the random features and the training.
        verbose: Whether to show a progress bar, once learning has taken two seconds.

    An argument that would do nothing with the others is refused when the classifier learns.

    Example:
        >>> wave = np.sin(np.arange(30) * np.array([[0.2], [0.9], [2.0]]))
        >>> clf = SequenceClassifier(random_state=0).partial_fit(wave[:2], ["slow", "brisk"])
        >>> clf.partial_fit(wave[2:], ["fast"]).predict(wave).tolist()
        ['slow', 'brisk', 'fast']
    """

    _stored_as = "SequenceClassifier"

    def __init__(
        self,
        method: str = "analytic",
        *,
        channels_first: bool | None = None,
        length: int | None = None,
        features: int = TrainingRecipe.gate_features,
        gate: str = "analytic",
        hidden_size: int = TrainingRecipe.hidden_size,
        steps: int | None = None,
        max_novelty: float | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.method, self.channels_first, self.features = method, channels_first, features
        self.length, self.gate, self.hidden_size, self.steps = length, gate, hidden_size, steps
        self.max_novelty, self.random_state, self.verbose = max_novelty, random_state, verbose

    def stream(
        self, window: int | None = None, hop: int | None = None, *, smoothing: float = SMOOTHING
    ) -> Stream:
        """Takes live frames through its `push`, and answers for each window as it becomes whole.

        Args:
            window: The frames in a window. By default the model's own, or the one length that it
                has learned.
            hop: The frames from one window to the next. By default the model's own, or `window`.
            smoothing: How many windows' lengths a class usually lasts. 0 turns smoothing off.
        """
        window, hop = self.provenance_.window_and_hop(window, hop)
        return Stream(self, window, hop, smoothing)

    def tasks(self, X: Any) -> Array:
        """For a GIM, says which expert the gate picks for each sample, as an array `[N]`.

        Each call that taught the classifier added one expert, and they count from 0.

        Args:
            X: The samples, in any form that `fit` takes.
        """
        learned = self._gim("tasks")
        with working_on_cpu():
            batches = batches_of(self._read(X, learned))
            return np.concatenate([learned.model.tasks(x, n).numpy() for _, x, n in batches])

    def to(self, device: str | torch.device) -> Self:
        """Moves a GIM to the device on which it is to predict.

        Args:
            device: A device of torch, such as `"cuda:1"`.
        """
        self._gim("another device").model.gim.to(checked_device(str(device)))
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # To scikit-learn, a 2-D array's columns are a fixed number of features. Ours are steps.
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _gim(self, wanted: str) -> Learned:
        learned = self._fitted()
        if not isinstance(learned.model, GimModel):
            raise ValueError(f"only a GIM has {wanted}")
        return learned

    def _read(self, X: Any, learned: Learned | None) -> Sequences:
        if learned is None:
            samples = self._read_first(X)
        else:
            X = [X] if self._is_one_sequence(X, learned) else X
            names = getattr(self, "feature_names_in_", None)
            samples, _ = sequences_of(X, bool(self.channels_first), names)
        if (width := samples.frames.shape[1]) != self.n_features_in_:
            layout = "[D, T]" if self.channels_first else "[T, D], unless channels_first is set"
            raise ValueError(
                f"X has {width} channels, and the model reads {self.n_features_in_}; "
                f"each sequence must be {layout}"
            )
        if "feature_names_in_" not in vars(self):
            return samples
        frames = np.take(samples.frames.numpy(), self._channel_order(), 1)
        return dataclasses.replace(samples, frames=torch.from_numpy(frames))

    def _read_first(self, X: Any) -> Sequences:
        samples, names = sequences_of(X, bool(self.channels_first), None)
        self.n_features_in_ = samples.frames.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = np.array(names, object)
        elif self.channels_first is None:
            warn_if_transposed(samples)
        return samples

    def _is_one_sequence(self, X: Any, learned: Learned) -> bool:
        """A table with the model's channels is one, unless it could be sequences of one step."""
        shape: tuple[int, ...] = getattr(X, "shape", ())
        if len(shape) != 2 or not is_table_of_numbers(X):
            return False
        if self.n_features_in_ == 1:
            return shape[1] == 1 < (learned.provenance.shortest or 1)
        return bool(shape[0 if self.channels_first else 1] == self.n_features_in_)

    def _answers(self, X: Any, learned: Learned, with_novelty: bool) -> tuple[Array, Array]:
        with working_on_cpu():
            samples = self._read(X, learned)
            if warning := warning_of_lengths(samples.lengths, learned.provenance.longest):
                warnings.warn(warning, RuntimeWarning, stacklevel=3)
            return learned.answers(samples, with_novelty)

    def _channel_order(self) -> list[int]:
        """By name, so that the order of a table's columns changes nothing."""
        names = self._channels() or self.n_features_in_ * [""]
        return sorted(range(len(names)), key=lambda index: names[index].casefold())

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"Length": _built_with(self._learned.model).get("length")}

    def _learn(
        self, X: Any, y: Any, sample_weight: Any, classes: Any, learned: Learned | None
    ) -> Self:
        check_choice("method", self.method, CLASSIFIER_METHODS)
        if sample_weight is not None and self.method != "analytic":
            raise ValueError(
                "sample_weight needs an analytic model, since a GIM cannot weigh exactly"
            )
        recipe = self._recipe()
        if learned is not None:
            self._check_unchanged(learned)
        self._check_nothing_is_idle()
        if learned is not None and isinstance(learned.model, GimModel):
            model = dataclasses.replace(learned.model, recipe=recipe)
            learned = dataclasses.replace(learned, model=model)
        return super()._learn(X, y, sample_weight, classes, learned)

    def _check_unchanged(self, learned: Learned) -> None:
        for name, built in _built_with(learned.model).items():
            if (wanted := getattr(self, name)) not in (built, None):
                raise ValueError(
                    f"the model has the {name} {built}, not {wanted}; fit starts afresh"
                )

    def _check_nothing_is_idle(self) -> None:
        if self.method == "analytic":
            idle = dict.fromkeys(["gate", "hidden_size", "steps"], 'method="analytic"')
        else:
            idle = {"length": f'method="{self.method}"'}
            idle |= {"features": 'gate="autoencoder"'} if self.gate == "autoencoder" else {}
        for name, setting in idle.items():
            if getattr(self, name) != self._defaults()[name]:
                raise ValueError(f"{name} does nothing with {setting}; leave it out")

    def _untaught(self, samples: Samples, seed: int) -> Model | GimModel:
        recipe = self._recipe()
        if self.method != "analytic":
            assert isinstance(samples, Sequences)
            return GimModel.untaught(samples, self.method.removeprefix("gim-"), recipe, seed)
        length = int(samples.lengths.median()) if self.length is None else self.length
        shape = self.n_features_in_, checked_count("length", length)
        return Model.blank(SequenceFeatures.drawn(seed, *shape, recipe.gate_features))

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

    It is a linear classifier on random waves of each vector, and on its plain numbers.

    Args:
        features: The random waves of its direction. The model grows with their square.
        max_novelty: Above this `novelty`, a sample is of no known class. `save` keeps it.
        random_state: Seeds the waves.
        verbose: Whether to show a progress bar, once learning has taken two seconds.

    Example:
        >>> clf = FeatureClassifier(random_state=0).partial_fit([[0, 1], [1, 0]], ["a", "b"])
        >>> clf.partial_fit([[1, 1]], ["c"]).predict([[0.9, 1.1], [0.1, 0.9]]).tolist()
        ['c', 'a']
    """

    method = "features"
    _stored_as = "FeatureClassifier"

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

    def _read(self, X: Any, learned: Learned | None) -> Sequences:
        return vectors_of(validate_data(self, stacked(X), reset=learned is None, dtype=np.float64))

    def _untaught(self, samples: Samples, seed: int) -> Model:
        count = checked_count("features", self.features)
        return Model.blank(VectorFeatures.drawn(seed, self.n_features_in_, count))


def of_saved_model(saved: SavedModel) -> SequenceClassifier:
    names = tuple(saved.class_names)
    model = GimModel(saved.scaling, saved.gim, TrainingRecipe(), 0, names, len(names) * (0.0,))
    learned = Learned(model, Provenance(longest=saved.longest))
    return SequenceClassifier._of(learned, **_built_with(model))


def _built_with(model: Model | GimModel) -> dict[str, Any]:
    """The arguments of `SequenceClassifier` that a model keeps from its first call."""
    if isinstance(model, Model):
        return {"method": "analytic", "length": getattr(model.features, "length", None)}
    gim = model.gim
    features = {"features": gim.gate_features} if gim.gate.name == "analytic" else {}
    method, gate = f"gim-{gim.experts.cell}", gim.gate.name
    return {"method": method, "gate": gate, "hidden_size": gim.experts.hidden_size, **features}
