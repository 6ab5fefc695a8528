"""Builds the CUDA emulator, and sends CPU tensors through the CUDA dispatch into it."""

import contextlib
import functools
import importlib.util
import sysconfig

import pytest
from native_builds import ROOT, cmake_build, python_options

from fastcl.ops import _extension

# As in cuda_runtime.h.
SMALL, TINY, TURING, AMPERE, HOPPER, WITHOUT_KERNEL_IMAGE, OLD_CODE = range(7)
STREAM = 0x5EED


def build(target):
    """Builds a target of cuda/emulator/CMakeLists.txt, and returns its folder."""
    source = ROOT / "tests/cuda/emulator"
    return cmake_build("emulator", source, target, f"-DCSRC={ROOT / 'csrc'}", *python_options())


@functools.cache
def emulator():
    name = "emulated_cuda"
    path = build(name) / f"{name}{sysconfig.get_config_var('EXT_SUFFIX')}"
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def emulated(device_index=SMALL):
    """Replaces only what asks torch about a GPU. Yields the emulator, with no launches logged."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_extension, "cuda", emulator())
        patch.setattr(_extension, "is_cuda", lambda device: device.type == "cpu")
        patch.setattr(_extension, "is_capturing", lambda device: False)
        target = contextlib.nullcontext((device_index, STREAM))
        patch.setattr(_extension, "cuda_target", lambda device: target)
        emulator().take_launches()
        yield emulator()


def launches_of(device, *calls):
    """What these checks would launch. Nothing runs, so their comparisons mean nothing."""
    with emulated(device) as cuda:
        cuda.set_dry_run(True)
        try:
            for call in calls:
                with contextlib.suppress(AssertionError):
                    call()
        finally:
            cuda.set_dry_run(False)
        return cuda.take_launches()


@contextlib.contextmanager
def stuck_stamps(bit):
    """Breaks the exchange between blocks: every word that they send has this stamp."""
    emulator().stick_stamps(bit)
    try:
        yield
    finally:
        emulator().stick_stamps(None)
