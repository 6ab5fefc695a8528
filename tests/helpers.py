"""Inputs and comparisons that several test files share."""

import contextlib
import io
import os
import subprocess
import sys
from unittest import mock

import torch

from fastcl.ops import _crossover, _extension

TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-12, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_near(actual, expected, tolerance=None):
    """Compares relative to the largest expected value, since sums may cancel."""
    tolerance = tolerance or TOLERANCE[actual.dtype]
    scale = float(expected.detach().abs().max()) if expected.numel() else 0.0
    torch.testing.assert_close(
        actual.cpu().double(), expected.cpu().double(), rtol=0, atol=tolerance * scale
    )


def tf32(is_allowed):
    """Sets cuDNN's switch, which the wide CUDA kernel follows in float32."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=is_allowed)


def small_gate(gate, features, size=None):
    """The arguments for this gate, without those that it would refuse."""
    if gate == "analytic":
        return {"gate": gate, "gate_features": features}
    return {"gate": gate} | ({"gate_size": size} if size else {})


def assert_same_weights(first, second, tolerance=1e-4):
    for ours, theirs in zip(first.parameters(), second.parameters(), strict=True):
        assert_near(ours, theirs, tolerance)


def ragged(x):
    """Unsorted lengths, among them 1 and T, and a copy of `x` with NaN for padding."""
    B, T, _ = x.shape
    lengths = torch.randint(1, T + 1, (B,))
    lengths[0], lengths[B // 2] = 1, T
    return padded(x, lengths), lengths


def padded(x, lengths, value=float("nan")):
    padding = torch.arange(x.shape[1]) >= lengths.cpu()[:, None]
    return x.masked_fill(padding[..., None].to(x.device), value)


def strided(tensor):
    """The same values as a misaligned slice of a larger tensor, with reversed strides."""
    dims = list(reversed(range(tensor.ndim)))
    larger = tensor.new_full([2 * tensor.shape[dim] + 1 for dim in dims], -7)
    return larger[(slice(1, None, 2),) * tensor.ndim].permute(dims).copy_(tensor)


def instruction_sets():
    return _extension.module.cpu.instruction_sets() if _extension.module else ["native"]


@contextlib.contextmanager
def instruction_set(name):
    before = _extension.module.cpu.instruction_set()
    _extension.module.cpu.use_instruction_set(name)
    try:
        yield
    finally:
        _extension.module.cpu.use_instruction_set(before)


def _always(*_):
    """Unlike a mock, it can be compiled."""
    return True


@contextlib.contextmanager
def bfloat16_products():
    """Autocast, under which the CPU kernels multiply in bfloat16 at any size on any processor."""
    with (
        mock.patch.object(_crossover, "bfloat16_is_faster", _always),
        mock.patch.object(_crossover, "_HAS_AMX", False),
        torch.autocast("cpu", torch.bfloat16),
    ):
        yield


def run_python(code, cwd=None, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("FASTCL_")} | variables
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=cwd, capture_output=True, text=True
    )


@torch.no_grad()
def constant_output(autoencoder, value):
    """Makes an autoencoder reconstruct everything as `value`."""
    autoencoder.readout.zero_()
    autoencoder.readout[-1] = value
    return autoencoder


def reloaded(state):
    """`state` after a trip through a file, loaded as safely as torch allows."""
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)
