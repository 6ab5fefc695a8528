"""Every strategy, and small problems to run them on."""

from functools import partial

import torch
from outside_methods import Balanced
from torch import nn

from fastcl.nn import MultiHeadClassifier
from fastcl.strategies import (
    AGEM,
    EWC,
    GEM,
    SI,
    DERPlusPlus,
    EmbeddingRegularization,
    LwF,
    Naive,
    OnlineReplay,
    Replay,
)

Embedding = partial(EmbeddingRegularization, memory_size=32, sample_size=16)

# Each takes `strength`.
PENALTIES = {
    **{
        f"ewc {name}": partial(EWC, fisher=name)
        for name in ("exact", "empirical", "predicted", "sampled")
    },
    "online ewc": partial(EWC, decay=0.9),
    "si": SI,
    "lwf": LwF,
    **{
        f"embedding {name}": partial(Embedding, sampling=name)
        for name in ("uniform", "frequency", "distance", "reference")
    },
    "embedding two-step": partial(Embedding, two_step=True),
}
# These need no end_task.
ONLINE = {
    "online replay": partial(OnlineReplay, capacity=40, sample_size=16),
    "der++": partial(DERPlusPlus, capacity=40, sample_size=16),
}
METHODS = {
    "gem": partial(GEM, memory_size=32, margin=0.5),
    "gem sampled": partial(GEM, memory_size=32, margin=0.5, sample_size=16),
    "gem staggered": partial(GEM, memory_size=32, margin=0.5, sample_size=16, refresh_every=2),
    "agem": partial(AGEM, memory_size=32, sample_size=24),
    "replay": partial(Replay, memory_size=32),
    **ONLINE,
    "outside": Balanced,
    **PENALTIES,
}
STRATEGIES = {"naive": Naive, **METHODS}


def make_model():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))


def make_task(index, size=48):
    y = 2 * index + torch.randint(2, (size,))
    x = 0.3 * torch.randn(size, 6) + torch.eye(6)[y] + 0.5
    return list(zip(x.split(16), y.split(16), strict=True))


def train(strategy, batches, learning_rate=0.1):
    optimizer = torch.optim.SGD(strategy.model.parameters(), learning_rate)
    return [strategy.step(batch, optimizer) for batch in batches]


def learn(strategy, tasks, learning_rate=0.1):
    for task in tasks:
        train(strategy, task, learning_rate)
        strategy.end_task(task)
    return strategy.model


def same_bits(first, second):
    """For modules, or any nest of tensors and plain values."""
    if isinstance(first, nn.Module):
        return same_bits(first.state_dict(), second.state_dict())
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same_bits(first[k], second[k]) for k in first)
    if isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(map(same_bits, first, second))
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


def grown(linear, out_features):
    """A wider layer that starts with the old one's rows."""
    wider = nn.Linear(linear.in_features, out_features)
    wider.weight.data[: linear.out_features] = linear.weight.data
    wider.bias.data[: linear.out_features] = linear.bias.data
    return wider


class TwoPart(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.heads = nn.Linear(6, 8), MultiHeadClassifier(8)

    def forward(self, x, task):
        return self.heads(self.trunk(x).tanh(), task)


class Bias(nn.Module):
    """Logits that are one parameter, whatever the input."""

    def __init__(self, *values):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor(values))

    def forward(self, x):
        return self.logits.expand(len(x), -1)


def blank(*labels):
    """A batch for `Bias`."""
    return torch.zeros(len(labels), 1), torch.tensor(labels)
