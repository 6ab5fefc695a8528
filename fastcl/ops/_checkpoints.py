"""Lets the second run of a checkpointed function take place under the conditions of its first.

`torch.utils.checkpoint` restores autocast and the random state, and has no hook for anything else.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

_torch: Any = torch._C._autograd


def recompute_within(context: Callable[[str], AbstractContextManager[None]], name: str) -> None:
    """If a checkpoint is recording, it will rerun inside `context(name)`. The first call wins."""
    if torch.compiler.is_compiling():  # A graph has made its choices for good.
        return
    hooks = _torch._top_saved_tensors_default_hooks(False)
    if hooks is None or not getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook."):
        return
    frame = inspect.getclosurevars(hooks[0]).nonlocals["frame"]
    if not isinstance(frame.recompute_fn, _Recomputation):
        frame.recompute_fn = _Recomputation(frame.recompute_fn, lambda: context(name))


class _Recomputation:
    def __init__(
        self, run: Callable[..., Any], context: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._run, self._context = run, context

    def __call__(self, *arguments: Any) -> Any:
        with self._context():
            return self._run(*arguments)
