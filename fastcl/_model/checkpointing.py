"""Gradient checkpointing within an extra pass.

A checkpointed part runs again during backward, after the pass has put back the model's mode and
buffers. The reentrant kind also hides its parameters from `autograd.grad`. Torch offers no hook for
either, so while a pass is open we stand in for the two functions that `checkpoint` calls.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch.utils.checkpoint
from torch import nn

Context = Callable[[], AbstractContextManager[None]]
_Result = TypeVar("_Result")

_torch: Any = torch.utils.checkpoint
_reentrant = _torch.CheckpointFunction.apply
_non_reentrant = _torch._checkpoint_without_reentrant_generator
_lock = threading.Lock()
_open: dict[int, list[Callable[[], Context]]] = {}  # The passes of each thread that has any.


@contextlib.contextmanager
def recomputing_within(context_now: Callable[[], Context]) -> Iterator[None]:
    """Whatever this thread checkpoints meanwhile is later recomputed inside a context.

    `context_now()` gives that, at the moment of the checkpoint.
    """
    thread = threading.get_ident()
    with _lock:
        if not _open:
            _torch.CheckpointFunction.apply = staticmethod(_without_reentry)
            _torch._checkpoint_without_reentrant_generator = _within_context
        _open.setdefault(thread, []).append(context_now)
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


def recomputed(run: Callable[[], _Result], module: nn.Module) -> _Result:
    """`run()`, which keeps no activations, and runs again during backward."""
    if not torch.is_grad_enabled():
        return run()
    # Torch replays the autocast and the random state of those devices that it finds in arguments.
    marks = [torch.empty(0, device=own) for own in {p.device for p in module.parameters()}]
    return _torch.checkpoint(lambda *_: run(), *marks, use_reentrant=False)


def is_checkpointed(model: nn.Module) -> bool:
    """Whether Hugging Face's own switch for it is on."""
    return any(vars(module).get("gradient_checkpointing") for module in model.modules())


def checkpoint_in_eval(modules: list[nn.Module], undo: contextlib.ExitStack) -> None:
    """Hugging Face's layers checkpoint only in training mode. They now do, until `undo`."""
    for module in modules:
        if not vars(module).get("gradient_checkpointing") or module.training:
            continue
        config: Any = getattr(module, "config", None)
        if getattr(config, "use_cache", False):  # A rerun would fill the cache twice.
            undo.callback(setattr, config, "use_cache", True)
            config.use_cache = False
        if any(base.__name__ == "GradientCheckpointingLayer" for base in type(module).__mro__):
            undo.enter_context(_checkpointed(module))


@contextlib.contextmanager
def _checkpointed(layer: nn.Module) -> Iterator[None]:
    forward, is_replaced = layer.forward, "forward" in vars(layer)
    layer.forward = lambda *args, **kwargs: recomputed(partial(forward, *args, **kwargs), layer)
    try:
        yield
    finally:
        layer.forward = forward
        if not is_replaced:
            del layer.forward


def outside_checkpoint() -> AbstractContextManager[None]:
    """For a graph that is used at once. A checkpoint around it would have to rerun for that."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)


def _without_reentry(function: Callable[..., Any], keeps_rng: bool, *inputs: Any) -> Any:
    if threading.get_ident() not in _open:
        return _reentrant(function, keeps_rng, *inputs)
    return _torch.checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=keeps_rng)


def _within_context(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    passes = _open.get(threading.get_ident())
    context = passes[-1]() if passes else contextlib.nullcontext

    def recompute(*inputs: Any, **options: Any) -> Any:
        with context():
            return function(*inputs, **options)

    return _non_reentrant(recompute, *arguments, **keywords)
