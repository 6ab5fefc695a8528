import torch
from torch import nn

from fastcl.strategies import DERPlusPlus, OnlineReplay

WORK = "Online step"
METHODS = {"OnlineReplay": OnlineReplay, "DERPlusPlus": DERPlusPlus}
SMALL = "the same at a capacity of 500"
# Admitting samples takes time, so the stream's length matters. In the first case, both memories
# admit a tenth of each batch. In the others, the large one admits a tenth or all, the small few.
STREAMS = (500_000, 5000), (500_000, 500_000), (50_000, 50_000)
CASES = {
    "cpu": [
        ({"method": name, "capacity": 50_000, "seen": seen, "seen by 500": other}, {SMALL: 0.9})
        for name in METHODS
        for seen, other in STREAMS
    ]
}


def stepper(method, capacity, seen, B=32):
    model = nn.Sequential(
        nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10)
    )
    strategy, optimizer = method(model, capacity), torch.optim.SGD(model.parameters(), 1e-3)
    x, y = torch.rand(1000, 784), torch.randint(10, (1000,))
    for _ in range(seen // len(x)):
        strategy.memory.offer((x, y))
        strategy.memory.commit()
    return lambda: strategy.step((x[:B], y[:B]), optimizer)


def test_step_at_any_capacity(race, shape):
    name, capacity, seen, other = shape.values()
    large, small = stepper(METHODS[name], capacity, seen), stepper(METHODS[name], 500, other)
    race(large, {SMALL: small})
