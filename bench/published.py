"""Repeats published MNIST set-ups of the baselines, and prints each final mean accuracy.

    python bench/published.py DIR [NAME ...] [--seed S] [--strength X] [--validate] [--raw] ...

DIR holds MNIST's four IDX files.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim import SGD, Adam

from fastcl.data import read_idx
from fastcl.data.idx import find_idx
from fastcl.metrics import evaluate
from fastcl.nn import MultiHeadClassifier
from fastcl.strategies import AGEM, EWC, GEM, SI, DERPlusPlus, LwF, Naive, OnlineReplay


@dataclass
class Setup:
    strategy: Callable  # from the model and the strength
    hidden: tuple
    optimizer: Callable
    learning_rate: float
    batch_size: int
    epochs: int
    permutations: int = 0  # With none, the tasks are pairs of digits.
    examples: int | None = None
    strength: float = 0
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
        lambda model, _: method(model, 500, batch_size, **options),
        *((100, 100), SGD, learning_rate, batch_size, 1, permutations),
        has_xavier_start=True,
        is_raw=True,
    )


def lwf(model, strength):
    return LwF(
        model, strength, old_outputs=lambda model, batch, done: model(*batch[:2])[:, : 2 * done]
    )


SETUPS = {
    "gem": one_pass(lambda model, _: GEM(model, 256, margin=0.5, ridge=1e-3), 0.1),
    "gem-sampled": one_pass(
        lambda model, _: GEM(model, 256, margin=0.5, ridge=1e-3, sample_size=64, refresh_every=3),
        0.1,
    ),
    "agem": one_pass(lambda model, _: AGEM(model, 256, sample_size=256), 0.1),
    "naive": one_pass(lambda model, _: Naive(model), 0.03),
    "ewc": Setup(EWC, (512,), SGD, 1e-3, 256, 10, permutations=10, strength=1),
    "si": Setup(SI, (1000,), Adam, 1e-3, 256, 10, permutations=10, strength=1),
    "si-split": Setup(SI, (256, 256), Adam, 1e-3, 64, 10, strength=1, has_heads=True),
    "lwf-split": Setup(lwf, (200,), SGD, 1e-3, 128, 21, strength=1, activation=nn.Tanh),
    "replay-split": mammoth(OnlineReplay, 0.05, 10),
    "replay-permuted": mammoth(OnlineReplay, 0.1, 128, permutations=20),
    "der++-split": mammoth(DERPlusPlus, 0.03, 10, alpha=1, beta=0.5),
    "der++-permuted": mammoth(DERPlusPlus, 0.2, 128, permutations=20, alpha=1, beta=0.5),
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


def read_split(folder, name, standardise):
    def read(kind):
        return torch.from_numpy(read_idx(find_idx(folder, f"{name}-{kind}-ubyte")))

    pixels = read("images-idx3").view(-1, 784) / 255
    if standardise:
        pixels = (pixels - 0.1307) / 0.3081
    return pixels, read("labels-idx1").long()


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


def run(setup, train, test, seed, strength, task_count):
    torch.manual_seed(seed)
    model = Mlp(setup)
    strategy = setup.strategy(model, strength)
    optimizer = setup.optimizer(model.parameters(), setup.learning_rate)
    for index in range(task_count):
        rows = torch.randperm(len(train[0]))[: setup.examples]
        data = task_data(setup, [part[rows] for part in train], index, seed)
        for _ in range(setup.epochs):
            for batch in shuffled(data, setup.batch_size):
                strategy.step(batch, optimizer)
        strategy.end_task(shuffled(data, 1000))
    return np.mean([evaluate(model, [task_data(setup, test, i, seed)]) for i in range(task_count)])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(SETUPS), help=", ".join(SETUPS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strength", type=float)
    parser.add_argument("--tasks", type=int)
    parser.add_argument("--raw", action="store_true", help="leave pixels in 0..1")
    parser.add_argument(
        "--validate", action="store_true", help="score 10,000 held-out training images"
    )
    arguments = parser.parse_args()

    for name in arguments.names:
        standardise = not (arguments.raw or SETUPS[name].is_raw)
        train, test = (read_split(arguments.folder, n, standardise) for n in ("train", "t10k"))
        if arguments.validate:
            train, test = zip(*(part.split(50_000) for part in train), strict=True)
        setup, start = SETUPS[name], time.perf_counter()
        strength = setup.strength if arguments.strength is None else arguments.strength
        task_count = arguments.tasks or setup.permutations or 5
        accuracy = run(setup, train, test, arguments.seed, strength, task_count)
        seconds = time.perf_counter() - start
        print(f"{name}, strength {strength:g}: {accuracy:.3f} in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
