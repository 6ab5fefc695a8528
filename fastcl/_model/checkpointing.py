"""Makes gradient checkpointing safe within an extra pass.

A checkpointed part runs again during backward, after the pass has put back the model's mode and
buffers. The reentrant kind also hides its parameters from `autograd.grad`. Torch offers no hook for
either, so while a pass is open we stand in for the two functions that `checkpoint` calls.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch.utils.checkpoint

Context = Callable[[], AbstractContextManager[None]]

_torch: Any = torch.utils.checkpoint
_reentrant = _torch.CheckpointFunction.apply
_non_reentrant = _torch._checkpoint_without_reentrant_generator
_lock = threading.Lock()
_open: dict[int, list[Context]] = {}  # The passes of each thread that has any.


@contextlib.contextmanager
def recomputing_within(context: Context) -> Iterator[None]:
    """Whatever this thread checkpoints meanwhile is later recomputed inside `context()`."""
    thread = threading.get_ident()
    with _lock:
        if not _open:
            _torch.CheckpointFunction.apply = staticmethod(_without_reentry)
            _torch._checkpoint_without_reentrant_generator = _within_context
        _open.setdefault(thread, []).append(context)
    try:
        yield
    finally:
        with _lock:
            _open[thread].pop()
            if not _open[thread]:
                del _open[thread]
            if not _open:
                del _torch.CheckpointFunction.apply  # It inherits its own.
                _torch._checkpoint_without_reentrant_generator = _non_reentrant


def _without_reentry(function: Callable[..., Any], keeps_rng: bool, *inputs: Any) -> Any:
    if threading.get_ident() not in _open:
        return _reentrant(function, keeps_rng, *inputs)
    return _torch.checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=keeps_rng)


def _within_context(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    context = _open.get(threading.get_ident(), [contextlib.nullcontext])[-1]

    def recompute(*inputs: Any, **options: Any) -> Any:
        with context():
            return function(*inputs, **options)

    return _non_reentrant(recompute, *arguments, **keywords)
