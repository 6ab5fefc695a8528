import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fastcl

WORK = "LSTM forward + backward"
DENSE, PACKED = "nn.LSTM", "packed nn.LSTM"
CASES = {
    "cpu": [
        ({"T": 80, "shortest": 20, "B": 32, "D": 4, "H": 40}, {PACKED: None, "reference": None}),
        ({"T": 40, "B": 4, "D": 4, "H": 64}, {DENSE: None}),
        ({"T": 10, "B": 64, "D": 128, "H": 200}, {DENSE: None}),
        ({"T": 50, "B": 128, "D": 128, "H": 512}, {DENSE: None}),
    ],
    "cuda": [({"T": 40, "B": 32, "D": 4, "H": 40}, {DENSE: None})],
}


def test_training(race, device, shape):
    T, B, D, H = (shape[letter] for letter in "TBDH")
    x, incoming = torch.randn(B, T, D, device=device), torch.randn(B, T, H, device=device)
    lengths = torch.randint(shape["shortest"], T + 1, (B,)) if "shortest" in shape else None
    ours, theirs = fastcl.nn.LSTM(D, H).to(device), nn.LSTM(D, H, batch_first=True).to(device)
    parameters = list(theirs.parameters())

    def step():
        return torch.autograd.grad(ours(x, lengths)[0], ours.weight, incoming)

    baselines = {DENSE: lambda: torch.autograd.grad(theirs(x)[0], parameters, incoming)}
    if lengths is not None:
        packed, grad = (pack_padded_sequence(v, lengths, True, False) for v in (x, incoming))
        baselines[PACKED] = lambda: torch.autograd.grad(
            theirs(packed)[0].data, parameters, grad.data
        )
    race(step, baselines)
