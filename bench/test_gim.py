import torch

from fastcl.experiments.scenarios.strokes import load_strokes
from fastcl.nn import GIM

CASES = {"cpu": [({"task": 3, "B": 32, "H=M": 64}, {"torch backend": 5})]}


def test_step_on_strokes(race, request, shape):
    tasks, B, H = shape.values()
    gim = GIM(4, H, gate_size=40)
    for task in range(tasks):
        classes = [2 * task, 2 * task + 1]
        gim.add_task(classes)
    train = load_strokes(request.config.getoption("data")).train.of_classes(classes)
    batches = list(train.at_most(10 * B).batches(B))
    optimizer = torch.optim.Adam((p for p in gim.parameters() if p.requires_grad), 1e-4, fused=True)

    def steps():
        for x, lengths, y in batches:
            optimizer.zero_grad()
            gim(x, y, lengths=lengths).backward()
            optimizer.step()

    race("Ten GIM-LMN steps on strokes", steps, {})
