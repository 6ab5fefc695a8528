"""How time and peak memory grow when a job grows tenfold. Needs Linux and glibc.

python bench/growth.py [NAME ...]
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scaling import extra_memory, give_memory_back
from torch import nn

from fastcl.experiments import run_experiment
from fastcl.strategies import AGEM, EWC, GEM, EmbeddingRegularization, Replay


def perceptron():
    return nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10))


def batches(count, size):
    x, y = torch.rand(count * size, 784), torch.randint(10, (count * size,))
    return list(zip(x.split(size), y.split(size), strict=True))


def steps(method, memory):
    strategy = method(perceptron(), memory_size=memory, sample_size=32)
    for _ in range(3):
        strategy.end_task(batches(memory // 100, 100))
    optimizer, task = torch.optim.SGD(strategy.model.parameters(), 1e-3), batches(100, 32)
    return lambda: [strategy.step(batch, optimizer) for batch in task]


def one_task(method, count):
    loader = batches(count, 1)
    return lambda: method(perceptron(), count).end_task(loader)


def many_tasks(method, count):
    def run(loader=batches(4, 64)):  # noqa: B008
        strategy = method(perceptron())
        for _ in range(count):
            strategy.end_task(loader)

    return run


def experiment(lengths, classes=4, **settings):
    y, path = np.arange(len(lengths)) % classes, Path(tempfile.mkdtemp(dir=SCRATCH.name), "a.npz")
    x = y.repeat(lengths)[:, None] + np.random.default_rng(0).normal(size=(sum(lengths), 4))
    np.savez(path, x_train=x, x_test=x, y_train=y, y_test=y, len_train=lengths, len_test=lengths)
    return partial(run_experiment, path, "gim-lmn", tasks=classes // 2, **settings)


SCRATCH = tempfile.TemporaryDirectory()
# For each job: how to make it, its usual size, and the growth in time that it needs.
CASES = {
    "Replay steps, by memory": (partial(steps, Replay), 5000, 1),
    "A-GEM steps, by memory": (partial(steps, AGEM), 5000, 1),
    "Sampled GEM steps, by memory": (partial(steps, GEM), 5000, 1),
    "Embedding steps, by memory": (partial(steps, EmbeddingRegularization), 5000, 1),
    "Replay's end_task, by batches": (partial(one_task, Replay), 2500, 10),
    "EWC's end_task, by batches": (partial(one_task, EWC), 100, 10),
    "Replay's end_task, by tasks": (partial(many_tasks, Replay), 10, 10),
    "GEM's end_task, by tasks": (partial(many_tasks, GEM), 10, 10),
    # Its matrix has a cell for each pair of tasks, and each expert reads all before it.
    "A GIM run, by tasks": (lambda n: experiment(40 * n * [20], 2 * n, steps=4), 4, 100),
    "A GIM run, by length": (lambda n: experiment(20 * [n], steps=10), 1000, 10),
    "A GIM run, by its one long sequence": (
        lambda n: experiment([n, *400 * [20]], steps=20),
        2000,
        10,
    ),
}


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main(names):
    torch.set_num_threads(2)
    chosen = {
        name: case for name, case in CASES.items() if not names or any(n in name for n in names)
    }
    # Memory comes first, since a heap that the timings have grown would hide its peaks.
    give_memory_back()
    peaks = {}
    for name, (make, size, _) in chosen.items():
        make(size)()  # Leaves out what a first call imports.
        peaks[name] = " to ".join(f"{extra_memory(make(n)):.0f}" for n in (size, 10 * size))
    give_memory_back(above=2**25)
    print("| Job | From | Seconds | Growth | Needed | Peak extra memory, MB |\n" + 6 * "|---" + "|")
    for name, (make, size, needed) in chosen.items():
        small, large = make(size), make(10 * size)
        turns = [(seconds(small), seconds(large)) for _ in range(3)]
        short, long = (min(own) for own in zip(*turns, strict=True))
        growth = f"{short:.2f} to {long:.2f} | {long / short:.1f}x | {needed}x"
        print(f"| {name} | {size:,} | {growth} | {peaks[name]} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
