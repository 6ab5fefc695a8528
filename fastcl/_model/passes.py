"""Passes through the user's model that leave no trace on it."""

import contextlib
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastcl._devices import kept_random_state
from fastcl._model.attributes import Attributes
from fastcl._model.checkpointing import Context, checkpoint_in_eval, recomputing_within
from fastcl._model.packed import is_quantized
from fastcl._model.parameters import device_of
from fastcl._model.wrappers import may_be_compiled

# "own" is that of each module, and the next is the same with BatchNorm in eval mode.
Mode = Literal["eval", "own", "own with running statistics", "train"]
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


def extra_pass(model: nn.Module, mode: Mode = "eval") -> AbstractContextManager[None]:
    """Runs the model in that mode, and leaves no trace on it."""
    return _ExtraPass(model, mode).entered()


@contextlib.contextmanager
def trial_pass(model: nn.Module, mode: Mode = "eval") -> Iterator[None]:
    """An extra pass that only asks how the model behaves."""
    with (
        torch.no_grad(),
        kept_random_state(device_of(model)),
        extra_pass(model, mode),
        warnings.catch_warnings(action="ignore"),  # A wrong guess may draw some.
    ):
        yield


def start_run() -> None:
    """Within an extra pass, every run of the model finds it as the pass did."""
    if passes := _open.passes:
        passes[-1].start_run()


class _Open(threading.local):
    def __init__(self) -> None:
        self.passes: list[_ExtraPass] = []


_open = _Open()


class _ExtraPass:
    """It is entered again whenever a checkpointed part is recomputed for its backward pass."""

    def __init__(self, model: nn.Module, mode: Mode) -> None:
        self._modules = list(model.modules())
        self._modes = [_trains(module, mode) for module in self._modules]
        self._start: Attributes | None = None
        self._has_run = False

    @contextlib.contextmanager
    def entered(self, resumed: Attributes | None = None) -> Iterator[None]:
        modes = zip(self._modules, self._modes, strict=True)
        switched = [module for module, mode in modes if module.training != mode]
        with contextlib.ExitStack() as undo:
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

            undo.callback((found := Attributes(self._modules)).restore)
            if resumed is None:
                self._start = found
                found.lend_copies()
            else:
                resumed.restore()
            _open.passes.append(self)
            undo.callback(_open.passes.pop)
            undo.enter_context(recomputing_within(self._as_it_is_now))
            yield

    def start_run(self) -> None:
        if self._has_run and self._start:
            self._start.restore()
            self._start.lend_copies()
        self._has_run = True

    def _as_it_is_now(self) -> Context:
        return partial(self.entered, Attributes(self._modules))

    def _avoid_quirk(self, module: nn.Module, undo: contextlib.ExitStack) -> None:
        if isinstance(module, nn.RNNBase) and not module.training:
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


def _trains(module: nn.Module, mode: Mode) -> bool:
    if is_quantized(module):  # In eval mode, it may repack its weights for inference, for good.
        return True
    if mode == "eval":
        return False
    # Ranks run different passes, and so cannot share statistics.
    if isinstance(
        module, _BatchNorm if mode == "own with running statistics" else nn.SyncBatchNorm
    ):
        return False
    return mode == "train" or module.training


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
