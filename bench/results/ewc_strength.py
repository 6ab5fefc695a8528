"""EWC's `strength="auto"` beside a sweep of plain strengths, on a perceptron and on a CNN."""

from functools import partial

import torch
from torch import nn
from torch.optim import SGD, Adam

from bench.results.tables import Cell, Trial, best_on_validation, percent, spread
from fastcl.experiments.scenarios.cifar import load_cifar
from fastcl.experiments.scenarios.mnist import load_mnist
from fastcl.metrics import evaluate
from fastcl.nn import TaskMask
from fastcl.strategies import EWC

TASKS = 5
STRENGTHS = 1, 10, 100, 1000, 10_000


def splits_of(data, train_size):
    """Training, validation and test, each as `(x, y)` with pixels in 0..1."""
    order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(0))
    parts = data.train.take(order[:train_size]), data.train.take(order[-2000:]), data.test
    return [(part.pixels / 255, part.labels) for part in parts]


def permuted_mnist(folder):
    splits, orders = splits_of(load_mnist(folder), 6000), torch.rand(TASKS, 784).argsort()
    tasks = [[(x.flatten(1)[:, order], y) for x, y in splits] for order in orders]
    layers = nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    return nn.Sequential(*layers), tasks


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = [(nn.Conv2d(a, b, 3, 2, 1), nn.ReLU()) for a, b in ((3, 16), (16, 32), (32, 32))]
        head = nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)
        self.layers = nn.Sequential(*(layer for block in blocks for layer in block), *head)
        self.mask = TaskMask(torch.arange(10).view(TASKS, 2).tolist())

    def forward(self, x, task):
        return self.mask(self.layers(4 * x - 2), task)


def split_cifar(folder):
    splits = splits_of(load_cifar(10, folder), 8000)
    tasks = [
        [(x[y // 2 == task], y[y // 2 == task] // 2, y[y // 2 == task]) for x, y in splits]
        for task in range(TASKS)
    ]
    return Cnn(), tasks


# The problem, its optimizer and its epochs.
SETUPS = {
    "perceptron-adam": (permuted_mnist, partial(Adam, lr=1e-3, fused=True), 3),
    "perceptron-sgd": (permuted_mnist, partial(SGD, lr=0.1), 3),
    "cnn-adam": (split_cifar, partial(Adam, lr=2e-3, fused=True), 8),
}


def shuffled(tensors):
    return [[own[rows] for own in tensors] for rows in torch.randperm(len(tensors[0])).split(32)]


def measure(name, strength, folder, seed, _):
    torch.manual_seed(seed)
    problem, make_optimizer, epochs = SETUPS[name]
    model, tasks = problem(folder)
    ewc = EWC(model, strength, fisher="sampled")
    for train, *_ in tasks:
        optimizer = make_optimizer(model.parameters())
        for batch in (batch for _ in range(epochs) for batch in shuffled(train)):
            ewc.step(batch, optimizer)
        if not all(value.isfinite().all() for value in model.parameters()):
            return {"figures": {"validation": 0, "test": 0}}  # It has diverged, and has no answers.
        ewc.end_task(shuffled(train))
    validation, test = (sum(evaluate(model, [own[i]]) for own in tasks) / TASKS for i in (1, 2))
    return {"figures": {"validation": validation, "test": test}}


def row(name, title):
    def trial(strength):
        return Trial(f"EWC on {name}, strength {strength}", partial(measure, name, strength))

    def best(*swept):
        strength, runs = best_on_validation(STRENGTHS, swept)
        return f"{spread(runs['test'])} at {strength:,}"

    swept = Cell([*map(trial, STRENGTHS)], best)
    return [title, percent(trial(0), "test"), swept, percent(trial("auto"), "test")]


TABLES = {
    "ewc-strength": [
        ["Model and data", "No penalty", "Best swept strength", '`"auto"`'],
        row("perceptron-adam", "Perceptron, Adam, 6,000 permuted MNIST digits"),
        row("perceptron-sgd", "The same with SGD, which diverges at high strengths"),
        row("cnn-adam", "CNN, Adam, the CIFAR-10 subset with the task known"),
    ]
}
