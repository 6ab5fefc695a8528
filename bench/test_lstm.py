import torch
from peak import PEAK, at_peak
from timing import REPLAY, TYPES, captured, type_of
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
        ({"T": 50, "B": 128, "D": 128, "H": 512}, {DENSE: None, PEAK: None}),
    ],
    "cuda": [
        ({"T": 40, "B": 32, "D": 4, "H": 40}, {DENSE: None}),
        *(
            (
                {"T": 200, "B": B, "D": 4, "H": H, "type": name},
                {DENSE: 1.5 if name == "float16" else 3, "reference": None, REPLAY: None},
            )
            for B, H in ((64, 256), (32, 512), (16, 768), (64, 768))
            for name in TYPES
        ),
        ({"T": 200, "shortest": 100, "B": 32, "D": 4, "H": 512}, {PACKED: 3, "reference": None}),
    ],
}


def test_training(race, device, shape, rival):
    T, B, D, H = (shape[letter] for letter in "TBDH")
    like = torch.empty(0, dtype=type_of(shape), device=device)
    x, incoming = torch.randn(B, T, D).to(like), torch.randn(B, T, H).to(like)
    lengths = torch.randint(shape["shortest"], T + 1, (B,)) if "shortest" in shape else None
    ours, theirs = fastcl.nn.LSTM(D, H).to(like), nn.LSTM(D, H, batch_first=True).to(like)
    parameters = list(theirs.parameters())

    def step():
        return torch.autograd.grad(ours(x, lengths)[0], ours.weight, incoming)

    baselines = {DENSE: lambda: torch.autograd.grad(theirs(x)[0], parameters, incoming)}
    if rival == PEAK:
        baselines[PEAK] = at_peak(B * T * 4 * H * (2 * D + 3 * H))
    if rival == REPLAY:
        baselines[REPLAY] = captured(step)
    if lengths is not None:
        packed, grad = (pack_padded_sequence(v, lengths, True, False) for v in (x, incoming))
        baselines[PACKED] = lambda: torch.autograd.grad(
            theirs(packed)[0].data, parameters, grad.data
        )
    race(step, baselines)
