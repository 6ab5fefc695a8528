"""Published MNIST set-ups of the baselines, beside the figures of other libraries."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.optim import SGD, Adam

from bench.results.tables import Trial, percent
from fastcl.experiments.scenarios.mnist import load_mnist
from fastcl.metrics import evaluate
from fastcl.nn import MultiHeadClassifier
from fastcl.strategies import AGEM, EWC, GEM, SI, DERPlusPlus, LwF, Naive, OnlineReplay


@dataclass
class Setup:
    strategy: Callable  # from the model
    hidden: tuple
    optimizer: Callable
    learning_rate: float
    batch_size: int
    epochs: int
    permutations: int = 0  # With none, the tasks are pairs of digits.
    examples: int | None = None
    has_heads: bool = False
    activation: Callable = nn.ReLU
    has_xavier_start: bool = False
    is_raw: bool = False


def one_pass(strategy, learning_rate):
    return Setup(
        strategy,
        (100, 100),
        SGD,
        learning_rate,
        10,
        1,
        permutations=20,
        examples=1000,
        has_xavier_start=True,
    )


def mammoth(method, learning_rate, batch_size, permutations=0, **options):
    """Its replay takes one mean where ours adds two, so our rates for that are half of its own."""
    return Setup(
        lambda model: method(model, 500, batch_size, **options),
        *((100, 100), SGD, learning_rate, batch_size, 1, permutations),
        has_xavier_start=True,
        is_raw=True,
    )


def lwf(model):
    return LwF(model, 1, old_outputs=lambda model, batch, done: model(*batch[:2])[:, : 2 * done])


SETUPS = {
    "gem": one_pass(lambda model: GEM(model, 256, margin=0.5, ridge=1e-3), 0.1),
    "gem-sampled": one_pass(
        lambda model: GEM(model, 256, margin=0.5, ridge=1e-3, sample_size=64, refresh_every=3),
        0.1,
    ),
    "agem": one_pass(lambda model: AGEM(model, 256, sample_size=256, chunk_size=256), 0.1),
    "naive": one_pass(Naive, 0.03),
    "ewc": Setup(partial(EWC, strength=1), (512,), SGD, 1e-3, 256, 10, permutations=10),
    "si": Setup(partial(SI, strength=1), (1000,), Adam, 1e-3, 256, 10, permutations=10),
    "si-split": Setup(partial(SI, strength=1), (256, 256), Adam, 1e-3, 64, 10, has_heads=True),
    "lwf-split": Setup(lwf, (200,), SGD, 1e-3, 128, 21, activation=nn.Tanh),
    "replay-split": mammoth(OnlineReplay, 0.05, 10),
    "replay-permuted": mammoth(OnlineReplay, 0.1, 128, permutations=20),
    "der++-split": mammoth(DERPlusPlus, 0.03, 10, alpha=1, beta=0.5),
    "der++-permuted": mammoth(DERPlusPlus, 0.2, 128, permutations=20, alpha=1, beta=0.5),
}
SETUPS |= {
    f"{name}-raw": replace(SETUPS[name], is_raw=True)
    for name in ("gem", "gem-sampled", "agem", "naive")
}


class Mlp(nn.Module):
    def __init__(self, setup):
        super().__init__()
        sizes = (784, *setup.hidden)
        layers = [
            part for pair in pairwise(sizes) for part in (nn.Linear(*pair), setup.activation())
        ]
        self.trunk = nn.Sequential(*layers)
        self.head = MultiHeadClassifier(sizes[-1], [2] * 5 if setup.has_heads else [10])
        for layer in self.modules():
            if setup.has_xavier_start and isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, x, head):
        return self.head(self.trunk(x), head)


def flattened(images, is_raw):
    pixels = images.pixels.flatten(1) / 255
    return pixels if is_raw else (pixels - 0.1307) / 0.3081, images.labels


def task_data(setup, split, index, seed):
    """Inputs, head indices and labels."""
    x, y = split
    if setup.permutations:
        order = torch.randperm(784, generator=torch.Generator().manual_seed(1000 * seed + index))
        return x[:, order], 0 * y, y
    x, y = x[y // 2 == index], y[y // 2 == index]
    return (x, y // 2, y % 2) if setup.has_heads else (x, 0 * y, y)


def shuffled(data, size):
    return ([part[rows] for part in data] for rows in torch.randperm(len(data[0])).split(size))


def measure(name, folder, seed, _):
    setup, mnist = SETUPS[name], load_mnist(folder)
    train, test = (flattened(images, setup.is_raw) for images in (mnist.train, mnist.test))
    task_count = setup.permutations or 5
    torch.manual_seed(seed)
    model = Mlp(setup)
    strategy = setup.strategy(model)
    optimizer = setup.optimizer(model.parameters(), setup.learning_rate)
    for index in range(task_count):
        rows = torch.randperm(len(train[0]))[: setup.examples]
        data = task_data(setup, [part[rows] for part in train], index, seed)
        for _ in range(setup.epochs):
            for batch in shuffled(data, setup.batch_size):
                strategy.step(batch, optimizer)
        strategy.end_task(shuffled(data, 1000))
    accuracies = [evaluate(model, [task_data(setup, test, i, seed)]) for i in range(task_count)]
    return {"figures": {"accuracy": np.mean(accuracies)}}


def row(name, summary, reference):
    trial = Trial(f"published set-up {name}", partial(measure, name))
    return [f"`{name}`", summary, percent(trial, "accuracy"), reference]


TABLES = {
    "published": [
        ["Name", "Set-up", "fastcl", "Reference"],
        row(
            "gem",
            "20 permutations, 1,000 samples each, one pass; 2 x 100 units; memory 256, margin 0.5",
            "82, 81; repeated: 81",
        ),
        row("gem-raw", "", ""),
        row("gem-sampled-raw", "the same, with `sample_size=64` and `refresh_every=3`", ""),
        row("agem", "as `gem`, with a reference batch of 256", "66, 66; repeated: 55, 57"),
        row("agem-raw", "", "repeated: 67, 60, 61, 66"),
        row("naive", "the same, at learning rate 0.03", "57, 61"),
        row("naive-raw", "", ""),
        row("ewc", "10 permutations; 512 units; SGD, 10 epochs; strength 1", "83"),
        row("si", "10 permutations; 1,000 units; Adam, 10 epochs; strength 1", "83; its paper: 95"),
        row("si-split", "five pairs of digits, one head each; strength 1", "97"),
        row("lwf-split", "five pairs of digits, one head; strength 1, not tuned", "23"),
    ],
    "streams": [
        ["Name", "Set-up", "fastcl", "Mammoth"],
        row("replay-split", "five pairs of digits; batch and draw 10; rate 0.05", "86.1"),
        row("der++-split", "the same, at rate 0.03", "91.0"),
        row("replay-permuted", "20 permutations; batch and draw 128; rate 0.1", "80.6"),
        row("der++-permuted", "the same, at rate 0.2", "88.2"),
    ],
}
