"""What the pretrained encoders share: how they are opened, and how they run."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._devices import CPU, seeded
from fastcl._errors import one_line
from fastcl._precision import without_autocast, without_tf32
from fastcl.data import DataError
from fastcl.estimators.export.front_ends import Network
from fastcl.estimators.media.hub import found
from fastcl.estimators.media.pin import Pin, digest_of


class Encoder:
    lot: int  # the samples that it takes at once
    network: nn.Module

    def __init__(self, name: str, commit: str | None, device: torch.device) -> None:
        folder, name, commit = found(name, commit)
        self.device = device
        self._lock = threading.Lock()  # A tokenizer serves one thread at a time.
        try:
            with _quietly(), seeded(CPU, 0):  # So the user's random numbers stay as they are.
                self.network = self._opened(folder).eval().requires_grad_(False)
            digest = digest_of(self.network)
            self.network.to(device)
            (probe,) = self.embeddings([self._probe()]).tolist()
        except Exception as error:  # A library may raise anything on a folder of another kind.
            cause = one_line(error)
            if "trust_remote_code" in str(error):
                cause = "it needs code from its own repository, which fastcl never runs"
            raise DataError(f"the encoder {name} cannot be used: {cause}") from None
        self.pin = Pin(name=name, commit=commit, digest=digest, probe=probe)

    @property
    def width(self) -> int:
        return len(self.pin["probe"])

    def embeddings(self, samples: Sequence[Any]) -> Tensor:
        """[N, D] on the CPU. They are in full precision, so that samples can be unlearned."""
        exactly = without_tf32() if self.device.type == "cuda" else contextlib.nullcontext()
        with self._lock, torch.no_grad(), without_autocast(self.device), exactly:
            embeddings = self._embeddings(samples).cpu()
        if not embeddings.isfinite().all():
            raise ValueError("the encoder gave an embedding that is NaN or infinite")
        return embeddings

    def checked(self, X: Any) -> list[Any]:
        """The samples in `X`. It refuses what it can before any slow work."""
        raise NotImplementedError

    def exported(self) -> Network:
        raise NotImplementedError

    def _opened(self, folder: Path) -> nn.Module:
        """In float32, on the CPU."""
        raise NotImplementedError

    def _probe(self) -> Any:
        """A sample. Stored classifiers hold its embedding, so it must never change."""
        raise NotImplementedError

    def _embeddings(self, samples: Sequence[Any]) -> Tensor:
        raise NotImplementedError


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Transformers draws a bar for each model, and lists the weights of any head that it drops."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
