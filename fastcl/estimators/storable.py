"""What a classifier holds, and its forms as a file, a pickle and an ONNX graph."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from fastcl._checks import checked_non_negative
from fastcl._stored import classifiers as stored
from fastcl._stored import pickles
from fastcl.data.storage import replacing, save_tensors, write_text
from fastcl.estimators._host import working_on_cpu
from fastcl.estimators.export.description import Description, described
from fastcl.estimators.export.front_ends import FrontEnd, Network
from fastcl.estimators.gim.model import GimModel
from fastcl.estimators.learned import Learned

CLASSIFIER_FORMAT = 4


class Storable(BaseEstimator):  # type: ignore[misc]
    random_state: Any
    max_novelty: float | None = None
    _learned: Learned
    _stored_as: ClassVar[str]  # the class that `load` gives, also for a subclass

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `load`, whole or not at all. It holds tensors, and no code.

        Args:
            path: The file to write or to replace.
        """
        save_tensors(Path(path), "classifier", CLASSIFIER_FORMAT, self._state())

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Writes one ONNX file that needs neither fastcl nor torch. It needs the extra `onnx`.

        A classifier of texts also writes its tokenizer, as `model.tokenizer.json` for `model.onnx`.

        Args:
            path: The file to write or to replace.
        """
        from fastcl.estimators.export.onnx_file import as_onnx

        with working_on_cpu():
            description = self._described()
            content = as_onnx(description)
        if isinstance(description.front_end, Network):
            for suffix, text in description.front_end.files.items():
                write_text(Path(path).with_suffix(suffix), text)
        with replacing(Path(path)) as file:
            file.write(content)

    def __copy__(self) -> Self:
        """What has been learned never changes in place, so a copy can share it."""
        other = object.__new__(type(self))
        other.__dict__.update(
            {name: value for name, value in vars(self).items() if name != "_lock"}
        )
        return other

    def __getstate__(self) -> dict[str, Any]:
        """What it has learned is pickled as `save` writes it."""
        state = {name: value for name, value in super().__getstate__().items() if name != "_lock"}
        if "_learned" in state:
            with working_on_cpu():
                state["_learned"] = state["_learned"].state()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        with working_on_cpu():
            state = pickles.upgraded(state, self._stored_as, self._defaults())
            super().__setstate__(state)
            if "_learned" in state:
                self._adopt(Learned.from_state(state["_learned"]))

    def _fitted(self) -> Learned:
        if "_learned" not in vars(self):
            check_is_fitted(self, "_learned")
        return self._learned

    def _taught(self) -> Learned:
        learned = self._fitted()
        if not learned.columns:
            raise NotFittedError("the classifier is blank; teach it, or merge another into it")
        return learned

    def _adopt(self, learned: Learned) -> Self:
        counts = learned.counts
        self._learned, self.classes_ = learned, learned.classes
        self.class_count_ = counts if (counts % 1).any() else counts.astype(np.int64)
        return self

    def _channels(self) -> list[str]:
        return [*map(str, getattr(self, "feature_names_in_", ()))]

    def _channel_order(self) -> list[int] | None:
        """The user's channel for each of the model's, or None for vectors."""
        return None

    def _front_end(self) -> FrontEnd | None:
        return None

    def _described(self) -> Description:
        learned = self._taught()
        return described(self._front_end(), learned, self._channel_order(), self._metadata())

    def _checked_max_novelty(self) -> float | None:
        limit = self.max_novelty
        return None if limit is None else checked_non_negative("max_novelty", limit)

    def _metadata(self) -> dict[str, Any]:
        optional = {
            "channels": self._channels() or None,
            "max_novelty": self._checked_max_novelty(),
        }
        given = {name: value for name, value in optional.items() if value is not None}
        return {"classes": self.classes_.tolist(), **given, **self._fitted().provenance.table}

    def _state(self) -> dict[str, Any]:
        parameters = {name: getattr(self, name) for name in self._defaults()}
        parameters["verbose"] = self._defaults()["verbose"]
        parameters["max_novelty"] = self._checked_max_novelty()
        if isinstance(self.random_state, np.random.RandomState):
            parameters["random_state"] = None
        for name, value in parameters.items():
            parameters[name] = value.item() if isinstance(value, np.generic) else value
        with working_on_cpu():
            learned = self._fitted().state()
        channels = self._channels() or None
        return {"class": self._stored_as, "parameters": parameters, "channels": channels, **learned}

    @classmethod
    def _from_state(cls, state: Mapping[str, Any]) -> Self:
        with working_on_cpu():
            state = stored.upgraded(state)
            self = cls._of(Learned.from_state(state), **state["parameters"])
        if state["channels"] is not None:
            self.feature_names_in_ = np.array(state["channels"], object)
        return self

    @classmethod
    def _of(cls, learned: Learned, **parameters: Any) -> Self:
        self, model = cls(**parameters)._adopt(learned), learned.model
        is_gim = isinstance(model, GimModel)
        self.n_features_in_ = model.gim.experts.input_size if is_gim else model.features.channels
        return self

    @classmethod
    @functools.cache
    def _defaults(cls) -> dict[str, Any]:
        """Of each argument of the class that `load` gives."""
        stored_as = next(base for base in cls.__mro__ if base.__name__ == cls._stored_as)
        return stored_as().get_params()
