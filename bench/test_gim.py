import torch

from fastcl.nn import GIM

WORK = "Ten GIM-LMN steps"
CASES = {"cpu": [({"task": 3, "B": 32, "H=M": 64}, {"torch backend": 5})]}


def test_steps(race, shape):
    tasks, B, H = shape.values()
    gim = GIM(4, H, gate_size=40)
    for task in range(tasks):
        classes = [2 * task, 2 * task + 1]
        gim.add_task(classes)
    batches = []
    for lengths in torch.randint(20, 61, (10, B)):  # about those of pen strokes
        y = torch.tensor(classes)[torch.randint(2, (B,))]
        batches.append((torch.randn(B, int(lengths.max()), 4), lengths, y))
    optimizer = torch.optim.Adam((p for p in gim.parameters() if p.requires_grad), 1e-4, fused=True)

    def steps():
        for x, lengths, y in batches:
            optimizer.zero_grad()
            gim(x, y, lengths=lengths).backward()
            optimizer.step()

    race(steps, {})
