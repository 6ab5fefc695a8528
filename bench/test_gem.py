"""GEM's whole run on 20 permutations of MNIST. Avalanche needs an environment of its own."""

import functools
import time

import pytest
import torch
from published import SETUPS, Mlp, read_split, shuffled, task_data
from torch import nn

from fastcl.data.downloads import locate
from fastcl.metrics import evaluate
from fastcl.strategies import GEM

TASKS, MEMORY, SETUP = 20, 256, SETUPS["gem"]
SAMPLED = {"sample_size": 64, "refresh_every": 3}
# As installed, NumPy's threads fight torch's for the cores. The targets are against the better.
TUNED, AS_INSTALLED = "Avalanche, NumPy on 1 thread", "Avalanche as installed"
CASES = {
    "cpu": [
        ({"tasks": TASKS, "memory": MEMORY}, {TUNED: 2, AS_INSTALLED: None}),
        (SAMPLED, {TUNED: 5, AS_INSTALLED: None}),
    ]
}


def by_fastcl(model, optimizer, tasks, **options):
    gem = GEM(model, MEMORY, margin=0.5, ridge=1e-3, **options)
    for task in tasks:
        for batch in shuffled(task, SETUP.batch_size):
            gem.step(batch, optimizer)
        gem.end_task([task])
        yield


def by_avalanche(model, optimizer, tasks, numpy_threads=None):
    from avalanche import benchmarks, training
    from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset as wrap
    from threadpoolctl import ThreadpoolController

    blas = ThreadpoolController().select(internal_api="openblas")
    datasets = [wrap(*task, task_labels=0) for task in tasks]
    trainer = training.GEM(
        model=model,
        optimizer=optimizer,
        criterion=nn.CrossEntropyLoss(),
        patterns_per_exp=MEMORY,
        memory_strength=0.5,
        train_mb_size=SETUP.batch_size,
        evaluator=None,
    )
    for experience in benchmarks.benchmark_from_datasets(train=datasets).train_stream:
        with blas.limit(limits=numpy_threads):
            trainer.train(experience)
        yield


TRAINERS = {
    "exact": by_fastcl,
    "sampled": functools.partial(by_fastcl, **SAMPLED),
    TUNED: functools.partial(by_avalanche, numpy_threads=1),
    AS_INSTALLED: by_avalanche,
}


@functools.cache
def outcomes(data):
    """Each trainer's seconds and final mean accuracy. They take turns, a task at a time."""
    folder = locate("mnist", ["train-images?idx3-ubyte*"], data).parent
    train, test = (read_split(folder, name, standardise=False) for name in ("train", "t10k"))
    subsets = [torch.randperm(len(train[0]))[: SETUP.examples] for _ in range(TASKS)]
    tasks = [
        task_data(SETUP, [v[rows] for v in train], i, 0)[::2] for i, rows in enumerate(subsets)
    ]

    models, runs, seconds = {}, {}, dict.fromkeys(TRAINERS, 0)
    for name, trainer in TRAINERS.items():
        torch.manual_seed(0)
        network = Mlp(SETUP)
        model = models[name] = nn.Sequential(*network.trunk, network.head.heads[0])
        runs[name] = trainer(model, torch.optim.SGD(model.parameters(), SETUP.learning_rate), tasks)
    for _ in tasks:
        for name, run in runs.items():
            time.sleep(0.2)  # Lets the last trainer's threads stop spinning.
            start = time.perf_counter()
            next(run)
            seconds[name] += time.perf_counter() - start

    def accuracy(model):
        return (
            sum(evaluate(model, [task_data(SETUP, test, i, 0)[::2]]) for i in range(TASKS)) / TASKS
        )

    return {name: (seconds[name], accuracy(model)) for name, model in models.items()}


def test_permutations(record, request, shape, targets):
    pytest.importorskip("avalanche", reason="make bench runs this in Avalanche's environment")
    results = outcomes(request.config.getoption("data"))
    for name in targets:
        ours = results["sampled" if shape == SAMPLED else "exact"]
        seconds, accuracies = zip(ours, results[name], strict=True)
        notes = [f"{accuracy:.1%} right" for accuracy in accuracies]
        record("GEM on MNIST", name, seconds, seconds[1] / seconds[0], notes)
