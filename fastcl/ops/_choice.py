"""The backend that the user has chosen."""

import contextlib
import os
import threading
from collections.abc import Iterator

from fastcl.ops._checkpoints import recompute_within

BACKENDS = ("auto", "native", "torch")
_DEFAULT = os.environ.get("FASTCL_BACKEND") or "auto"


class _Choice(threading.local):  # torch.compile can trace this, but not a ContextVar.
    def __init__(self) -> None:
        self.name = _DEFAULT


_choice = _Choice()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """A context that chooses how ops run on this thread, overriding the variable `FASTCL_BACKEND`.

    A backward pass always follows the choice that its forward pass made. So does the second run of
    a function under `torch.utils.checkpoint` with `use_reentrant=False`.

    Args:
        name: `"auto"` takes a kernel where one serves the call and is the faster, and else the
            PyTorch reference. `"native"` takes a kernel, and raises `RuntimeError` where none
            serves. `"torch"` takes the reference.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {name!r}")
    recompute_within(backend, _choice.name)
    outer, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = outer


def current_backend() -> str:
    name = _choice.name
    if name not in BACKENDS:
        raise ValueError(f"FASTCL_BACKEND must be one of {', '.join(BACKENDS)}, got {name!r}")
    recompute_within(backend, name)
    return name
