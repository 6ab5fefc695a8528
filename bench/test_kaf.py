import torch

from fastcl.nn import KAF
from fastcl.ops._kaf import kaf_reference

WORK, FORMULA = "KAF forward + backward", "plain formula"
CASES = {
    "cpu": [
        ({"x": "32 x 32 x 32 x 32", "kernel": "gaussian"}, {FORMULA: 40, "reference": None}),
        ({"x": "32 x 32 x 32 x 32", "kernel": "softplus"}, {FORMULA: None}),
        ({"x": "64 x 280", "kernel": "gaussian"}, {FORMULA: None}),
    ]
}


def test_training(race, shape):
    x, incoming = torch.randn(2, *map(int, shape["x"].split(" x ")))
    layer = KAF(x.shape[1], kernel=shape["kernel"])
    inputs = x.requires_grad_(), layer.alpha

    def ours():
        return torch.autograd.grad(layer(x), inputs, incoming)

    def formula():
        output = kaf_reference(x.movedim(1, -1), layer.alpha, layer._basis()).movedim(-1, 1)
        return torch.autograd.grad(output, inputs, incoming)

    torch.testing.assert_close(ours(), formula(), rtol=1e-3, atol=1e-3)
    race(ours, {FORMULA: formula})
