"""Quantized layers, which keep their weights packed in integers or in 8-bit floats."""

import torch
from torch import Tensor, nn

_PACKING_INTEGERS = torch.int16, torch.int32


def is_quantized(module: nn.Module) -> bool:
    """Whether it holds such a matrix itself. Counters and labels are int64, and masks are bool."""
    if type(module).__module__.startswith("torch.nn.modules."):  # None of torch's own does.
        return False
    tensors = *module._parameters.values(), *module._buffers.values()
    return any(tensor is not None and _is_packed(tensor) for tensor in tensors)


def weights_among_buffers(module: nn.Module) -> set[str]:
    """The names of a quantized layer's matrices: the packed ones, with their scales and zeros."""
    if not is_quantized(module):
        return set()
    buffers = module._buffers.items()
    return {name for name, buffer in buffers if buffer is not None and buffer.ndim > 1}


def _is_packed(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    is_narrow = dtype.itemsize == 1 and dtype != torch.bool
    # For sharding, bitsandbytes can store its four bits in floats.
    is_packing = is_narrow or dtype in _PACKING_INTEGERS or hasattr(tensor, "quant_state")
    return is_packing and tensor.ndim > 1
