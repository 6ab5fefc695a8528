"""Each strategy at its defaults, on split and permuted MNIST, under SGD and AdamW."""

from functools import partial

import torch
from torch import nn
from torch.optim import SGD, AdamW

from bench.results.ewc_strength import TASKS, shuffled, splits_of
from bench.results.tables import Trial, percent
from fastcl.experiments.scenarios.mnist import load_mnist
from fastcl.metrics import evaluate
from fastcl.strategies import AGEM, EWC, GEM, Naive, Replay

SAMPLES = 6400  # of each task, seen once
OPTIMIZERS = {"SGD": partial(SGD, lr=0.05), "AdamW": partial(AdamW, lr=1e-3, fused=True)}
METHODS = {
    "Plain training": Naive,
    "Replay": Replay,
    "GEM": GEM,
    "GEM, `margin=0`": partial(GEM, margin=0),
    "GEM, `project_step=False`": partial(GEM, project_step=False),
    "A-GEM": AGEM,
    "A-GEM, `project_step=False`": partial(AGEM, project_step=False),
    "EWC": EWC,
    'EWC, `"auto"`': partial(EWC, strength="auto"),
}


def tasks_of(scenario, folder):
    splits = [(x.flatten(1), y) for x, y in splits_of(load_mnist(folder), 50_000)]
    if scenario == "split":
        return [[(x[y // 2 == i], y[y // 2 == i]) for x, y in splits] for i in range(TASKS)]
    splits[0] = [part[:SAMPLES] for part in splits[0]]
    return [[(x[:, order], y) for x, y in splits] for order in torch.rand(TASKS, 784).argsort()]


def measure(make, scenario, optimizer_name, folder, seed, _):
    torch.manual_seed(seed)
    tasks = tasks_of(scenario, folder)
    layers = nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10)
    model = nn.Sequential(*layers)
    strategy, optimizer = make(model), OPTIMIZERS[optimizer_name](model.parameters())
    for train, *_ in tasks:
        batches = shuffled([part[:SAMPLES] for part in train])
        for batch in batches:
            strategy.step(batch, optimizer)
        strategy.end_task(batches)
    validation, test = (sum(evaluate(model, [own[i]]) for own in tasks) / TASKS for i in (1, 2))
    return {"figures": {"validation": validation, "test": test}}


SETUPS = [(scenario, name) for scenario in ("split", "permuted") for name in OPTIMIZERS]


def row(method):
    def trial(scenario, optimizer):
        name = f"defaults on {scenario} MNIST with {optimizer}: {method}"
        return Trial(name, partial(measure, METHODS[method], scenario, optimizer))

    return [method, *(percent(trial(*setup), "test") for setup in SETUPS)]


TABLES = {
    "defaults": [
        ["Method", *(f"{scenario.capitalize()}, {name}" for scenario, name in SETUPS)],
        *map(row, METHODS),
    ]
}
