"""Access to the user's model that leaves no trace on it."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._batches import Samples, map_leaves
from fastcl._precision import HALVES
from fastcl._wrappers import may_be_compiled, parameters_by_name


def trainable(model: nn.Module) -> dict[str, Tensor]:
    """Looked up on every use, since users freeze, grow and replace parameters between tasks."""
    return {name: value for name, value in parameters_by_name(model).items() if value.requires_grad}


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def dtype_of(model: nn.Module) -> torch.dtype | None:
    """The dtype of its parameters, if they share one."""
    dtypes = {parameter.dtype for parameter in model.parameters()}
    return dtypes.pop() if len(dtypes) == 1 else None


def placed(samples: Samples, model: nn.Module, stale: Collection[torch.dtype] = ()) -> Samples:
    """`samples` on the model's device.

    Tensors of a `stale` dtype take the model's. So do halves, which only autocast lets it read.
    """
    device, dtype = device_of(model), dtype_of(model)

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.to(device, dtype if leaf.dtype in stale or leaf.dtype in HALVES else None)

    return Samples(map_leaves(place, samples.batch), samples.per_sample, samples.size)


@contextlib.contextmanager
def extra_pass(model: nn.Module) -> Iterator[None]:
    """Runs the model in eval mode on copies of its buffers, and puts back each submodule's mode."""
    # Setting the flag directly skips overrides of train(), some of which rewrite weights.
    modules = list(model.modules())
    training = [module for module in modules if module.training]
    uses_cudnn = torch.backends.cudnn.enabled
    try:
        for module in training:
            module.training = False
        if any(isinstance(module, nn.RNNBase) for module in modules):
            torch.backends.cudnn.enabled = False  # Its RNNs refuse backward in eval mode.
        with same_mode_pass(model):
            yield
    finally:
        torch.backends.cudnn.enabled = uses_cudnn
        for module in training:
            module.training = True


@contextlib.contextmanager
def same_mode_pass(model: nn.Module) -> Iterator[None]:
    """Runs the model uncompiled, on copies of its saved buffers.

    Restoring buffers in place would break a backward pass that has yet to run. Compiled code would
    skip our hooks, and recompile for our modes and batch sizes.
    """
    originals = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]
    try:
        for module, name, buffer in originals:
            module._buffers[name] = buffer.clone()
        can_opt_out = may_be_compiled() and not torch.compiler.is_compiling()
        with torch.compiler.set_stance("force_eager") if can_opt_out else contextlib.nullcontext():
            yield
    finally:
        for module, name, buffer in originals:
            module._buffers[name] = buffer
