import torch
from networks import perceptron, random_batch, stepper
from torch.nn.functional import cross_entropy

from fastcl.strategies import EWC, SI

WORK, PLAIN = "A step with a penalty", "plain step"
CASES = {
    "cpu": [
        ({"method": "EWC", "B": 32}, {PLAIN: 0.71, "reference": None}),
        ({"method": "SI", "B": 32}, {PLAIN: 0.59, "reference": None}),
    ]
}


def test_step(race, shape):
    name, B = shape.values()
    model, size = perceptron()
    optimizer, (x, y) = torch.optim.SGD(model.parameters(), 1e-5), random_batch(size, B)

    def plain():
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()

    race(stepper({"EWC": EWC, "SI": SI}[name], "perceptron", 1, B), {PLAIN: plain})
