"""GEM's whole run on 20 permutations of MNIST. Avalanche needs an environment of its own."""

import time

import pytest
import torch
from peers import AS_INSTALLED, AVALANCHE
from torch import nn

from bench.results.published import SETUPS, Mlp, flattened, shuffled, task_data
from fastcl.experiments.scenarios.mnist import load_mnist
from fastcl.metrics import evaluate
from fastcl.strategies import GEM

WORK = "GEM on MNIST"
TASKS, MEMORY, SETUP = 20, 256, SETUPS["gem"]
SAMPLED = {"sample_size": 64, "refresh_every": 3}
CASES = {
    "cpu": [
        ({"tasks": TASKS, "memory": MEMORY}, {AVALANCHE: 2, AS_INSTALLED: None}),
        (SAMPLED, {AVALANCHE: 6}),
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


class Run:
    def __init__(self, trainer, tasks, **options):
        torch.manual_seed(0)
        network = Mlp(SETUP)
        self.model, self.seconds = nn.Sequential(*network.trunk, network.head.heads[0]), 0
        optimizer = torch.optim.SGD(self.model.parameters(), SETUP.learning_rate)
        self._tasks = trainer(self.model, optimizer, tasks, **options)

    def next_task(self):
        start = time.perf_counter()
        next(self._tasks)
        self.seconds += time.perf_counter() - start

    def accuracy(self, test):
        batches = (task_data(SETUP, test, task, 0)[::2] for task in range(TASKS))
        return sum(evaluate(self.model, [batch]) for batch in batches) / TASKS


def test_permutations(timer, record, request, device, shape, rival):
    """A round is one task, and takes longer than the last. The ratio is that of the totals."""
    pytest.importorskip("avalanche", reason="make bench-peers runs this in Avalanche's environment")
    mnist = load_mnist(request.config.getoption("data"))
    train, test = (flattened(images, is_raw=True) for images in (mnist.train, mnist.test))
    subsets = [torch.randperm(len(train[0]))[: SETUP.examples] for _ in range(TASKS)]
    tasks = [
        task_data(SETUP, [v[rows] for v in train], i, 0)[::2] for i, rows in enumerate(subsets)
    ]

    ours = Run(by_fastcl, tasks, **(SAMPLED if shape == SAMPLED else {}))
    if rival not in (AVALANCHE, AS_INSTALLED):
        timer.pedantic(ours.next_task, rounds=TASKS)
        return

    def our_turn():
        time.sleep(0.2)  # Lets the last trainer's threads stop spinning.
        ours.next_task()
        time.sleep(0.2)

    theirs = Run(by_avalanche, tasks, numpy_threads=1 if rival == AVALANCHE else None)
    timer.pedantic(theirs.next_task, setup=our_turn, rounds=TASKS)
    notes = [f"{run.accuracy(test):.1%} right" for run in (ours, theirs)]
    record((ours.seconds, theirs.seconds), theirs.seconds / ours.seconds, notes)
