import torch
from torch import nn

import fastcl
from fastcl.ops import _extension

WORK = "Forward + backward under bfloat16 autocast"
FLOAT32, TORCH = "our float32", "nn.LSTM under autocast"
SHAPES = {"T": 50, "B": 64, "D": 128, "H": 256}, {"T": 50, "B": 128, "D": 128, "H": 512}
WIDE_LAYERS = [
    *(({"layer": "LSTM"} | shape, {FLOAT32: 1.5, TORCH: 1}) for shape in SHAPES),
    *(({"layer": "LMN"} | shape, {FLOAT32: 1.5}) for shape in SHAPES),
]
# Without that instruction, we multiply in float32, and torch takes many seconds for a step.
CASES = {"cpu": WIDE_LAYERS if _extension.instruction_set() == "avx512bf16" else []}


def training_step(layer, x, incoming, in_bfloat16):
    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
            outputs = layer(x)[0]
        return torch.autograd.grad(outputs, [*layer.parameters()], incoming.to(outputs))

    return step


def test_training(race, device, shape):
    name, T, B, D, H = shape.values()
    layer, batch = getattr(fastcl.nn, name)(D, H), (torch.randn(B, T, D), torch.randn(B, T, H))
    baselines = {
        FLOAT32: training_step(layer, *batch, False),
        TORCH: training_step(nn.LSTM(D, H, batch_first=True), *batch, True),
    }
    race(training_step(layer, *batch, True), baselines, "auto")
