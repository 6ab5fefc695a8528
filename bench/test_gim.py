import torch

from fastcl.experiments.methods.network import _limit_gains
from fastcl.nn import GIM

WORK = "Ten GIM-LMN steps"
PAPER, CLAMPED = "the paper's form", "the same, with its singular values clamped"
CASES = {
    "cpu": [({"task": 3, "B": 32, "H=M": 64}, {"torch backend": 5, PAPER: None, CLAMPED: 1})],
}


def stepper(tasks, H, batches, stable_memory=True, after_step=lambda cell: None):
    gim = GIM(4, H, gate_size=40, stable_memory=stable_memory)
    for _ in range(tasks):
        gim.add_task([0, 1])
    optimizer = torch.optim.Adam((p for p in gim.parameters() if p.requires_grad), 1e-4, fused=True)

    def steps():
        for x, lengths, y in batches:
            optimizer.zero_grad()
            gim(x, y, lengths=lengths).backward()
            optimizer.step()
            after_step(gim.experts.cells[-1])

    return steps


def test_steps(race, shape, rival):
    tasks, B, H = shape.values()
    batches = [
        (torch.randn(B, int(lengths.max()), 4), lengths, torch.randint(2, (B,)))
        for lengths in torch.randint(20, 61, (10, B))  # about those of pen strokes
    ]
    baselines = {
        PAPER: stepper(tasks, H, batches, False),
        CLAMPED: stepper(tasks, H, batches, False, lambda cell: _limit_gains([cell])),
    }
    race(stepper(tasks, H, batches), baselines, "auto" if rival in baselines else "torch")
