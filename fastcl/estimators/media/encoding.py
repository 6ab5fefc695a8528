"""The calls of a classifier that stands behind a pretrained encoder."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from fastcl._checks import checked_count, checked_device
from fastcl._devices import CPU
from fastcl._progress import progress
from fastcl.analytic.features import EmbeddingFeatures
from fastcl.analytic.model import Model
from fastcl.data import DataError, Sequences
from fastcl.estimators.base import Classifier
from fastcl.estimators.export.front_ends import Network
from fastcl.estimators.inputs import Samples, vectors_of
from fastcl.estimators.learned import Learned
from fastcl.estimators.media.encoder import Encoder
from fastcl.estimators.media.pin import Pin, described, difference

Location = str | os.PathLike[str]
FEATURES = 4000


@dataclasses.dataclass(frozen=True)
class Unencoded:
    """Samples that are encoded as they are read, so that only a lot of them is ever in memory."""

    encoder: Encoder
    samples: list[Any]
    verbose: bool

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def lengths(self) -> Tensor:
        return torch.ones(len(self), dtype=torch.int64)

    def take(self, indices: Tensor) -> Self:
        return dataclasses.replace(self, samples=[self.samples[i] for i in indices.tolist()])

    def bounded_batches(self, size: int, dtype: torch.dtype) -> Iterator[tuple[Tensor, ...]]:
        for lot in self._lots():
            yield from vectors_of(lot.numpy()).bounded_batches(size, dtype)

    def in_memory(self) -> Sequences:
        return vectors_of(torch.cat([*self._lots()]).numpy())

    def _lots(self) -> Iterator[Tensor]:
        starts = range(0, len(self), self.encoder.lot)
        for start in progress("Encoding", starts) if self.verbose else starts:
            yield self.encoder.embeddings(self.samples[start : start + self.encoder.lot])


class EncodingClassifier(Classifier):
    """It opens its encoder when that is first needed, and holds it to the pin from then on."""

    encoder: Location
    device: str | torch.device | None
    features: int
    encoder_: Pin

    def has_features_of(self, other: Classifier) -> bool:
        return super().has_features_of(other) and not self._unlike_encoder(other)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_open"}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.string = False, True
        return tags

    def _new_encoder(self, name: str, commit: str | None, device: torch.device) -> Encoder:
        raise NotImplementedError

    def _encoder(self, pin: Pin | None) -> Encoder:
        name, settings = os.fspath(self.encoder), (self.encoder, self.device)
        opened_with, encoder = vars(self).get("_open", (None, None))
        if opened_with != settings:
            commit = pin["commit"] if pin and pin["name"] == name else None
            encoder = self._new_encoder(name, commit, _device_for(self.device))
        if pin and (unlike := difference(pin, encoder.pin)):
            raise DataError(
                f"the model learned with the encoder {described(pin)}, and "
                f"{described(encoder.pin)} has {unlike}"
            )
        self._open = settings, encoder
        return encoder

    def _read(self, X: Any, learned: Learned | None) -> Unencoded:
        encoder = self._encoder(self.encoder_ if learned else None)
        if learned is None:
            self.encoder_, self.n_features_in_ = encoder.pin, encoder.width
        return Unencoded(encoder, encoder.checked(X), self.verbose)

    def _untaught(self, samples: Samples, seed: int) -> Model:
        count = checked_count("features", self.features)
        return Model.blank(EmbeddingFeatures.drawn(seed, self.n_features_in_, count))

    @contextlib.contextmanager
    def _progress(self) -> Iterator[Callable[[float], None]]:
        yield lambda share: None  # The encoder has the bar, since it does nearly all the work.

    def _unlike_encoder(self, other: Any) -> str | None:
        is_pinned = hasattr(self, "encoder_") and hasattr(other, "encoder_")
        return difference(self.encoder_, other.encoder_) if is_pinned else None

    def _alike(self, other: Any) -> Learned:
        if unlike := self._unlike_encoder(other):
            raise ValueError(
                f"the model has the encoder {described(self.encoder_)}, and the other one's, "
                f"{described(other.encoder_)}, has {unlike}"
            )
        return super()._alike(other)

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"Channels": None, "Encoder": described(self.encoder_)}

    def _front_end(self) -> Network:
        encoder = self._encoder(self.encoder_)
        if encoder.device != CPU:
            encoder = copy.copy(self).set_params(device="cpu")._encoder(self.encoder_)
        return encoder.exported()

    def _state(self) -> dict[str, Any]:
        state = super()._state()
        state["parameters"] |= {"encoder": self.encoder_["name"], "device": None}
        return state | {"encoder": self.encoder_}

    @classmethod
    def _from_state(cls, state: Mapping[str, Any]) -> Self:
        self = super()._from_state(state)
        self.encoder_ = state["encoder"]
        return self


def _device_for(device: str | torch.device | None) -> torch.device:
    if device is not None:
        return checked_device(device)
    return torch.accelerator.current_accelerator(check_available=True) or CPU
