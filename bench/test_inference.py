import torch
from peers import ONNX

import fastcl

WORK = "Inference"
NEVER_SLOWER, AS_A_FRAME = {ONNX: 1}, {ONNX: 0.67}


def cases(layer, targets, *shapes):
    return [({"layer": layer} | dict(zip("TBDH", shape, strict=True)), targets) for shape in shapes]


NARROW = (30, 1, 4, 16), (40, 1, 4, 40), (200, 1, 4, 64), (30, 1, 300, 32)
WIDE = (100, 1, 32, 128), (30, 1, 64, 200), (100, 1, 128, 256), (50, 1, 128, 512)
BATCHES = (40, 32, 4, 40), (10, 64, 128, 200), (30, 8, 128, 256), (30, 16, 128, 512)
CASES = {
    "cpu": [
        *cases("LSTM", AS_A_FRAME, (1, 1, 4, 64), (1, 1, 128, 512)),
        *cases("LSTM", NEVER_SLOWER, *NARROW, *WIDE, *BATCHES, (1, 32, 128, 512)),
        *cases("LMN", AS_A_FRAME, (1, 1, 4, 64)),
        *cases("LMN", NEVER_SLOWER, (200, 1, 4, 64), (30, 1, 128, 512), (10, 64, 128, 200)),
    ],
}


@torch.no_grad()
def test_inference(race, device, shape, rival):
    """A single step goes on from a state on both sides, as it would in a stream."""
    from peers import on_onnx

    name, T, B, D, H = shape.values()
    layer, x = getattr(fastcl.nn, name)(D, H), torch.randn(B, T, D)
    state = layer.advance(x)[1] if T == 1 else None
    ours = (lambda: layer.advance(x, state)) if T == 1 else (lambda: layer(x))

    baselines = {}
    if rival == ONNX:
        baselines[ONNX] = getattr(on_onnx, name.lower())(layer, x, state)
        outputs = torch.from_numpy(baselines[ONNX]()[0]).view(T, B, H).transpose(0, 1)
        torch.testing.assert_close(outputs, ours()[0], rtol=1e-3, atol=1e-3)
    race(ours, baselines)
