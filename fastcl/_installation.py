"""The versions and the kernels in use, for `fastcl info` and for results."""

import os
import platform

import numpy as np
import torch

import fastcl
from fastcl._precision import HALVES, wants_exact_float32
from fastcl.ops import _extension, _guard
from fastcl.ops._backend import use_kernel
from fastcl.ops._choice import current_backend

_WIDE_LAYERS = {"lmn": (144, 144), "lstm": (128,)}


def versions() -> dict[str, str]:
    return {
        "fastcl": fastcl.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }


def describe_installation() -> dict[str, str]:
    facts = versions() | _kernel_facts() | _cuda_facts()
    if not setup_problem():
        name, chosen = current_backend(), os.environ.get("FASTCL_BACKEND")
        in_use = "native kernels" if name != "torch" and _extension.module else "pure PyTorch"
        source = "set by FASTCL_BACKEND" if chosen else "the default"
        facts["backend"] = f"{name} ({source}): {in_use}"
    return facts


def kernel_launches() -> int:
    return _extension.launch_count


def setup_problem() -> str:
    """What would stop an op from running on the CPU, or an empty string."""
    try:
        if current_backend() != "auto" or _extension.module:  # Otherwise the references will serve.
            use_kernel("lmn", torch.device("cpu"), torch.float32, 1, 1)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return ""


def _cuda_facts() -> dict[str, str]:
    if _extension.cuda is None:
        return {"cuda": "not built: no nvcc, a failed CUDA build, or FASTCL_BUILD=cpu"}
    gpus = _gpus()
    seen = "" if gpus else "; torch sees no NVIDIA GPU"
    facts = {"cuda": f"built for {_extension.cuda.architectures}{seen}"}
    for device, name in gpus.items():
        outcome = "; ".join(_faults(device)) or "every kernel matches its PyTorch reference"
        facts[str(device)] = f"{name}: {outcome}"
    return facts


def _faults(device: torch.device) -> list[str]:
    """Of the narrow kernels, or if those are sound, of the wide one wherever it would run."""
    narrow = [
        f"{op} in {dtype} takes the PyTorch reference: {fault}"
        for op in _guard.trials
        for dtype in (torch.float32, torch.float64)
        if (fault := _guard.fault(op, device, dtype))
    ]
    return narrow or [
        f"a wide {op} in {dtype} takes the PyTorch reference: {fault}"
        for op, sizes in _WIDE_LAYERS.items()
        for dtype in (*HALVES, *(() if wants_exact_float32() else (torch.float32,)))
        if _extension.cuda_choice(op, device, dtype, *sizes).is_wide
        and (fault := _guard.fault(op, device, dtype, *sizes))
    ]


def _gpus() -> dict[torch.device, str]:
    devices = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    return {d: torch.cuda.get_device_name(d) for d in devices if _extension.is_cuda(d)}


def _kernel_facts() -> dict[str, str]:
    module = _extension.module
    if module is None:
        return {"kernels": f"none: {_extension.missing_because}"}
    offered = ", ".join(module.cpu.instruction_sets())
    reason = "set by FASTCL_CPU" if os.environ.get("FASTCL_CPU") else f"the best of {offered}"
    threads = f"{torch.get_num_threads()}, shared with torch"
    return {
        "kernels": f"built with {module.compiler}",
        "instructions": f"{module.cpu.instruction_set()} ({reason})",
        "threads": threads if _extension.openmp else "1: no OpenMP runtime was found in torch",
    }
