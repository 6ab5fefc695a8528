"""Passes through the user's model that leave no trace on it."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from fastcl._devices import kept_random_state
from fastcl._model.checkpointing import checkpoint_in_eval, recomputing_within
from fastcl._model.parameters import device_of
from fastcl._model.wrappers import may_be_compiled
from fastcl._precision import without_autocast

_WITH_QUIRKS = nn.RNNBase, nn.MultiheadAttention, nn.Embedding, nn.EmbeddingBag


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """For making tensors that a later training step uses. Gradients stay on or off."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    has_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        yield


def extra_pass(model: nn.Module, keep_mode: bool = False) -> AbstractContextManager[None]:
    """Runs the model in eval mode, unless `keep_mode`, and leaves no trace on it."""
    return _ExtraPass(model, keep_mode).entered()


@contextlib.contextmanager
def trial_pass(model: nn.Module) -> Iterator[None]:
    """An extra pass that only asks how the model behaves, so in full precision and with no trace.

    Autocast would also keep weights that were cast without a gradient, for the passes that follow.
    """
    device = device_of(model)
    with (
        torch.no_grad(),
        kept_random_state(device),
        without_autocast(device),
        extra_pass(model),
        warnings.catch_warnings(action="ignore"),  # A wrong guess may draw some.
    ):
        yield


class _ExtraPass:
    """It can be entered again, as it is when a checkpointed part is recomputed for its backward.

    The model runs on copies of its saved buffers, since restoring them in place would break a
    backward pass that has yet to run.
    """

    def __init__(self, model: nn.Module, keep_mode: bool) -> None:
        self._modules, self._keeps_mode = list(model.modules()), keep_mode
        self._modes = [keep_mode and module.training for module in self._modules]
        self._buffers = [
            (module._buffers, name, buffer.clone())
            for module in self._modules
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        originals = [(holder, name, holder[name]) for holder, name, _ in self._buffers]
        modes = zip(self._modules, self._modes, strict=True)
        switched = [module for module, mode in modes if module.training != mode]
        with contextlib.ExitStack() as undo:
            undo.callback(_assign, originals)
            _assign(self._buffers)
            _without_accelerate_autocast(self._modules[0], undo)
            _switch_modes(switched)
            undo.callback(_switch_modes, switched)
            for module in self._modules:
                if isinstance(module, _WITH_QUIRKS):
                    self._avoid_quirk(module, undo)
            if torch.is_grad_enabled():
                checkpoint_in_eval(self._modules, undo)
            # Compiled code would skip our hooks, and recompile for our modes and batch sizes.
            if may_be_compiled() and not torch.compiler.is_compiling():
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(recomputing_within(self.entered))
            yield

    def _avoid_quirk(self, module: nn.Module, undo: contextlib.ExitStack) -> None:
        if isinstance(module, nn.RNNBase) and not self._keeps_mode:
            # cuDNN refuses backward in eval mode.
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        elif isinstance(module, nn.MultiheadAttention):
            # The fast path runs only without gradients, and gives other values for padding.
            mha = torch.backends.mha
            undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
        elif getattr(module, "max_norm", None) is not None and "weight" in module._parameters:
            # Each call rescales rows in place, so each gets a copy, with the layers tied to it.
            weight: Any = module.weight
            holders = [m._parameters for m in self._modules]
            uses = [
                (held, name, weight) for held in holders for name in held if held[name] is weight
            ]

            def use_a_copy(*_: Any) -> None:
                copy = weight.clone()
                _assign([(holder, name, copy) for holder, name, _ in uses])

            undo.callback(_assign, uses)
            undo.callback(module.register_forward_pre_hook(use_a_copy).remove)


def _without_accelerate_autocast(model: nn.Module, undo: contextlib.ExitStack) -> None:
    """Accelerate wraps `forward` in an autocast, and an extra pass must follow the caller's."""
    attributes = vars(model)
    if "_original_forward" in attributes and "forward" in attributes:
        undo.callback(attributes.__setitem__, "forward", attributes["forward"])
        attributes["forward"] = attributes["_original_forward"]


def _switch_modes(modules: list[nn.Module]) -> None:
    """Setting the flag directly skips overrides of train(), some of which rewrite weights."""
    modes = [module.training for module in modules]  # A compiled wrapper shares its module's flag.
    for module, mode in zip(modules, modes, strict=True):
        if "training" in vars(module):  # A module's own __setattr__ takes ten times as long.
            vars(module)["training"] = not mode
        else:
            module.training = not mode


def _assign(entries: Iterable[tuple[Any, str, Any]]) -> None:
    for holder, name, value in entries:
        holder[name] = value
