"""The reference's time over a backend's, on a grid that includes the kernels' worst shapes.

    python bench/crossover.py [auto|native]

`fastcl/ops/_crossover.py` is fitted to the figures for `native`, so that `auto` stays near or
above 1.
"""

import sys
import timeit

import torch

import fastcl
from fastcl.nn import LMN, LSTM

SHAPES = [(1, 1), (1, 32), (4, 1), (4, 32), (16, 4), (16, 32), (64, 1), (64, 4), (4, 256)]


def seconds(call, backend):
    with fastcl.backend(backend):
        return min(timeit.repeat(call, number=1, repeat=4))


def ratio(model, x, is_training, backend):
    def call():
        with torch.set_grad_enabled(is_training):
            outputs, _ = model(x)
        return is_training and torch.autograd.grad(outputs.sum(), list(model.parameters()))

    return seconds(call, "torch") / seconds(call, backend)


def main(backend="auto"):
    torch.set_num_threads(2)
    print(f"{'T, B':>22}", *(f"{T:>3},{B:<3}" for T, B in SHAPES))
    for cell in (LMN, LSTM):
        for is_training in (True, False):
            for H in (64, 128, 256, 512, 1024):
                model = cell(16, H)
                ratios = (
                    ratio(model, torch.randn(B, T, 16), is_training, backend) for T, B in SHAPES
                )
                name = f"{cell.__name__} {'training' if is_training else 'forward'} H={H}"
                print(f"{name:>22}", *(f"{value:7.2f}" for value in ratios), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
