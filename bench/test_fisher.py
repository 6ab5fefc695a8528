import torch
from torch import nn

from fastcl.strategies import EWC

WORK, LOOP = "Exact Fisher", "per-sample loop"
CASES = {"cpu": [({"samples": 200, "units": 400}, {LOOP: 30})]}


def per_sample_loop(model, x):
    parameters = list(model.parameters())
    totals = [torch.zeros_like(parameter) for parameter in parameters]
    for sample in x.split(1):
        for log_prob in model(sample).log_softmax(1)[0]:
            grads = torch.autograd.grad(log_prob, parameters, retain_graph=True)
            torch._foreach_addcmul_(totals, grads, grads, log_prob.exp().item() / len(x))
    return totals


def by_fastcl(model, x):
    ewc = EWC(model, fisher="exact")
    ewc.end_task((part, torch.zeros(len(part), dtype=torch.int64)) for part in x.split(100))
    return list(ewc.importance.values())


def test_exact_fisher(race, shape):
    samples, H = shape.values()
    model = nn.Sequential(
        nn.Linear(784, H), nn.ReLU(), nn.Linear(H, H), nn.ReLU(), nn.Linear(H, 10)
    )
    x = torch.randn(samples, 784)
    torch.testing.assert_close(by_fastcl(model, x[:20]), per_sample_loop(model, x[:20]))
    race(lambda: by_fastcl(model, x), {LOOP: lambda: per_sample_loop(model, x)})
