"""How time and peak memory grow when one size of an op grows tenfold. Needs Linux and glibc.

python bench/scaling.py
"""

import ctypes
import re
from pathlib import Path
from statistics import median

import torch
from timing import turn

from fastcl.nn import LMN, LSTM, AutoencoderGate, LSTMAutoencoder
from fastcl.ops import gem_project

_M_MMAP_THRESHOLD = -3


def training(cell):
    def make(T=200, B=32):
        model, x, incoming = cell(4, 64), torch.randn(B, T, 4), torch.randn(B, T, 64)
        return lambda: torch.autograd.grad(model(x)[0], list(model.parameters()), incoming)

    return make


def scoring(T=40, B=32, N=8):
    gate, x = AutoencoderGate(LSTMAutoencoder(4, 40) for _ in range(N)), torch.randn(B, T, 4)
    return lambda: gate.errors(x)


def projection(P=1_100_000):
    rows = torch.randn(19, P)
    grad = -rows.sum(0)
    return lambda: gem_project(grad, rows)


CASES = {
    "LMN": (training(LMN), {"T": 200, "B": 32}),
    "LSTM": (training(LSTM), {"T": 200, "B": 32}),
    "Scoring": (scoring, {"T": 40, "B": 32, "N": 8}),
    "Projection": (projection, {"P": 1_100_000}),
}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024e-6


def extra_memory(call):
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = megabytes("VmRSS")
    call()
    return max(0, megabytes("VmHWM") - before)


def give_memory_back(above=2**17):
    """Blocks of more than `above` bytes are then fresh on every call, so that its peak shows."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, above)


def main():
    torch.set_num_threads(2)
    give_memory_back()
    print("| Op | Size | Time | Peak extra memory, MB |\n|---|---|---|---|")
    for name, (make, sizes) in CASES.items():
        for letter, size in sizes.items():
            small, large = make(**{letter: size}), make(**{letter: 10 * size})
            growth = median(turn(large) / turn(small) for _ in range(5))
            memory = f"{extra_memory(small):.1f} to {extra_memory(large):.1f}"
            print(f"| {name} | {letter} from {size:,} | {growth:.1f}x | {memory} |", flush=True)


if __name__ == "__main__":
    main()
