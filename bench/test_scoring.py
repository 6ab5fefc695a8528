import torch
from peers import COMPILE, JAX, ONNX, on_compile
from torch import nn

from fastcl.nn import AutoencoderGate, LSTMAutoencoder

WORK, LOOP = "Scoring", "nn.LSTM loop"
OTHERS = {ONNX: 1, COMPILE: None, "reference": None}
CASES = {
    "cpu": [
        ({"N": 5, "T": 40, "B": 1, "D": 4, "H": 40}, {LOOP: 40, JAX: 3, **OTHERS}),
        ({"N": 3, "T": 30, "B": 1, "D": 128, "H": 200}, {LOOP: None, ONNX: 1}),
        ({"N": 32, "T": 40, "B": 32, "D": 4, "H": 40}, {LOOP: 4, JAX: None, **OTHERS, COMPILE: 4}),
        ({"N": 4, "T": 10, "B": 64, "D": 128, "H": 200}, {LOOP: 1.3, JAX: None, **OTHERS}),
    ],
    "cuda": [
        ({"N": 32, "T": 40, "B": 32, "D": 4, "H": 40}, {LOOP: 3, "reference": None}),
        ({"N": 4, "T": 10, "B": 64, "D": 128, "H": 200}, {LOOP: None, "reference": None}),
        ({"N": 4, "T": 200, "B": 32, "D": 4, "H": 512}, {LOOP: None, "reference": None}),
    ],
}


def lstm_loop(modules, x):
    zeros = x.new_zeros(*x.shape[:2], 1)
    errors = []
    for encoder, decoder, readout in modules:
        decoded, _ = decoder(zeros, encoder(x)[1])
        errors.append((readout(decoded) - x).square().mean((1, 2)))
    return torch.stack(errors, 1)


@torch.no_grad()
def test_errors(race, device, shape, rival):
    N, T, B, D, H = shape.values()
    modules = [
        nn.ModuleList(
            [nn.LSTM(D, H, batch_first=True), nn.LSTM(1, H, batch_first=True), nn.Linear(H, D)]
        ).to(device)
        for _ in range(N)
    ]
    gate = AutoencoderGate(LSTMAutoencoder.from_torch(*parts) for parts in modules)
    x = torch.randn(B, T, D, device=device)

    stacked = [
        torch.stack(own) for own in zip(*(a.weights() for a in gate.autoencoders), strict=True)
    ]

    baselines, results = {LOOP: lambda: lstm_loop(modules, x)}, [gate.errors(x)]
    if rival == JAX:
        from peers import on_jax

        baselines[JAX] = on_jax.scoring(stacked, x)
        results.append(on_jax.as_tensor(baselines[JAX]()))
    if rival == ONNX:
        from peers import on_onnx

        baselines[ONNX] = on_onnx.scoring(gate.autoencoders, x)
        results.append(torch.from_numpy(baselines[ONNX]()[0]))
    if rival == COMPILE:
        baselines[COMPILE] = on_compile.scoring(stacked, x)
        results.append(baselines[COMPILE]())
    for errors in results:
        torch.testing.assert_close(errors, lstm_loop(modules, x), rtol=2e-3, atol=0)  # TF32
    race(lambda: gate.errors(x), baselines)
