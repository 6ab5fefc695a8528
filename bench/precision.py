"""The errors of wide layers against float64, with products in float32 and in bfloat16.

    python bench/precision.py

A processor without AVX-512 BF16 emulates that instruction. Each error is the norm of the difference
over that of the exact value, and a layer's gradients show their worst.
"""

import copy
from unittest import mock

import torch

import fastcl
from fastcl.ops import _crossover

T, B, D = 100, 16, 128


def outputs_and_gradients(layer, x, incoming, in_bfloat16=False):
    x = x.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
        outputs = layer(x)[0]
    return outputs, *torch.autograd.grad(outputs, [x, *layer.parameters()], incoming.to(outputs))


def errors(layer, x, incoming, in_bfloat16):
    exact = outputs_and_gradients(copy.deepcopy(layer).double(), x.double(), incoming)
    results = outputs_and_gradients(layer, x, incoming, in_bfloat16)
    pairs = zip(results, exact, strict=True)
    first, *others = (((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in pairs)
    return f"{first:.1e} | {max(others):.1e}"


def main():
    torch.manual_seed(0)
    print("| Layer | float32: outputs | gradients | bfloat16: outputs | gradients |")
    print("|---|---|---|---|---|")
    for H in (256, 512):
        x, incoming = torch.randn(B, T, D), torch.randn(B, T, H)
        for cell in (fastcl.nn.LSTM, fastcl.nn.LMN):
            layer, name = cell(D, H), cell.__name__
            figures = (errors(layer, x, incoming, in_bfloat16) for in_bfloat16 in (False, True))
            print(f"| {name}, H={H} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    with (
        fastcl.backend("native"),
        mock.patch.object(_crossover, "bfloat16_is_faster", return_value=True),
    ):
        main()
