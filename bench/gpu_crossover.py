"""Times the CUDA kernels under `native` beside their references and cuDNN, from narrow to wide.

    python bench/gpu_crossover.py

`auto` takes a kernel wherever one serves, but for an LSTM's largest batches. The last lines say
whether the kernel wins at all sizes.
"""

import sys

import torch
from table import three_digits
from test_scoring import lstm_loop
from timing import turn
from torch import nn

import fastcl
from fastcl.nn import LMN, LSTM, AutoencoderGate, LSTMAutoencoder

T, D, N = 100, 4, 4
BATCHES = (1, 32, 256, 1024)
WIDTHS = (32, 64, 96, 128, 160, 256, 257, 384, 512)  # 257 takes the next tile.


def training(model, x):
    with fastcl.backend("torch"):
        incoming = torch.randn_like(model(x)[0])
    return lambda: torch.autograd.grad(model(x)[0], list(model.parameters()), incoming)


# Each gives the number of recurrent weights, our call, and cuDNN's if it has one.
def lmn_training(x, H):
    model = LMN(D, H).to(x.device)
    return 3 * H * H, training(model, x), None


def lstm_training(x, H):
    ours, theirs = LSTM(D, H).to(x.device), nn.LSTM(D, H, batch_first=True).to(x.device)
    return 4 * H * H, training(ours, x), training(theirs, x)


def scoring(x, H):
    modules = [
        nn.ModuleList(
            [nn.LSTM(D, H, batch_first=True), nn.LSTM(1, H, batch_first=True), nn.Linear(H, D)]
        ).to(x.device)
        for _ in range(N)
    ]
    gate = AutoencoderGate(LSTMAutoencoder.from_torch(*parts) for parts in modules)
    return 4 * H * (D + H), lambda: gate.errors(x), torch.no_grad()(lambda: lstm_loop(modules, x))


def seconds(call, backend, device):
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    with fastcl.backend(backend):
        return turn(lambda: (call(), wait()))


def measure(work, B, H, device):
    """The KiB of weights, the kernel's seconds, and the others' times over the kernel's."""
    weights, ours, cudnn = work(torch.randn(B, T, D, device=device), H)
    kernel = seconds(ours, "native", device)
    ratios = [call and seconds(call, "torch", device) / kernel for call in (ours, cudnn)]
    return weights * 4 / 1024, kernel, ratios


def verdict(ratios):
    """`ratios` are pairs of a size in KiB and the reference's time over the kernel's."""
    losses = [size for size, ratio in ratios if ratio < 1]
    wins = [size for size, _ in ratios if not losses or size < min(losses)]
    parts = [f"wins at every batch size up to {max(wins):,.0f} KiB"] if wins else []
    parts += [f"first loses at {min(losses):,.0f} KiB"] if losses else []
    return ", and ".join(parts) or "was not timed"


def main(device="cuda", batches=BATCHES, widths=WIDTHS):
    """Returns how many shapes failed."""
    print(f"float32, T={T}, D={D}, N={N}. A ratio above 1 means that the kernel is faster.\n")
    print("| Work | H | B | Weights, KiB | Kernel, ms | Reference, ratio | cuDNN, ratio |")
    print("|---" * 7 + "|")
    found, failures = {lmn_training: [], lstm_training: [], scoring: []}, 0
    for H in widths:  # Outermost, so that a run that is cut short has some rows for each work.
        for work, pairs in found.items():
            for B in batches:
                try:
                    size, kernel, ratios = measure(work, B, H, device)
                except RuntimeError as error:
                    is_served = "too large for" not in str(error)
                    failures += is_served
                    cells = [f"FAILED: {str(error).splitlines()[0]}" if is_served else "no kernel"]
                else:
                    pairs.append((size, ratios[0]))
                    cells = [three_digits(v) if v else "" for v in (size, 1e3 * kernel, *ratios)]
                print(f"| {work.__name__} | {H} | {B} | {' | '.join(cells)} |", flush=True)
    print()
    for work, pairs in found.items():
        print(f"{work.__name__}: against its reference, the kernel {verdict(pairs)}.")
    return failures


if __name__ == "__main__":
    sys.exit(main() > 0)
