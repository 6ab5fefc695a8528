"""GEM's whole run on 20 permutations of MNIST. Avalanche needs an environment of its own."""

import functools
import time
from types import SimpleNamespace

import pytest
import torch
from published import SETUPS, Mlp, read_split, shuffled, task_data
from torch import nn

from fastcl.data.downloads import locate
from fastcl.metrics import evaluate
from fastcl.strategies import GEM

TRAINER, PLUGIN = "Avalanche", "its plugin alone"
CASES = {
    "cpu": [
        ({"tasks": 20, "memory": 256}, {TRAINER: 2, PLUGIN: None}),
        (
            {"tasks": 20, "memory": 256, "sample_size": 64, "refresh_every": 3},
            {TRAINER: 5, PLUGIN: None},
        ),
    ]
}
SETUP = SETUPS["gem"]


@functools.cache
def pixels(data):
    folder = locate("mnist", ["train-images?idx3-ubyte*"], data).parent
    return [read_split(folder, name, standardise=False) for name in ("train", "t10k")]


def plain_mlp():
    network = Mlp(SETUP)
    return nn.Sequential(*network.trunk, network.head.heads[0])


def by_fastcl(model, optimizer, tasks, memory, **options):
    gem = GEM(model, memory, margin=0.5, ridge=1e-3, **options)
    for task in tasks:
        for batch in shuffled(task, SETUP.batch_size):
            gem.step(batch, optimizer)
        gem.end_task([task])


def by_trainer(model, optimizer, tasks, memory):
    """Avalanche as its manual uses it, with no logging."""
    from avalanche import benchmarks, training
    from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset as wrap

    datasets = [wrap(*task, task_labels=0) for task in tasks]
    trainer = training.GEM(
        model=model,
        optimizer=optimizer,
        criterion=nn.CrossEntropyLoss(),
        patterns_per_exp=memory,
        memory_strength=0.5,
        train_mb_size=SETUP.batch_size,
        evaluator=None,
    )
    for experience in benchmarks.benchmark_from_datasets(train=datasets).train_stream:
        trainer.train(experience)


def by_plugin(model, optimizer, tasks, memory):
    """Its GEM plugin in our bare loop, which spares it the cost of its trainer and data sets."""
    from avalanche.training.plugins import GEMPlugin

    plugin, loss = GEMPlugin(memory, 0.5), nn.CrossEntropyLoss()
    strategy = SimpleNamespace(model=model, optimizer=optimizer, device="cpu", _criterion=loss)
    for index, task in enumerate(tasks):
        strategy.clock = SimpleNamespace(train_exp_counter=index)
        for x, y in shuffled(task, SETUP.batch_size):
            plugin.before_training_iteration(strategy)
            optimizer.zero_grad()
            loss(model(x), y).backward()
            plugin.after_backward(strategy)
            optimizer.step()
        dataset = torch.utils.data.TensorDataset(*task, torch.zeros_like(task[1]))
        plugin.update_memory(dataset, index, SETUP.batch_size)


@functools.cache
def run(data, train, tasks, memory, **options):
    """The seconds of training, and the final mean accuracy."""
    torch.manual_seed(0)
    model, (whole, test) = plain_mlp(), pixels(data)
    subsets = (torch.randperm(len(whole[0]))[: SETUP.examples] for _ in range(tasks))
    stream = [
        task_data(SETUP, [v[rows] for v in whole], i, 0)[::2] for i, rows in enumerate(subsets)
    ]
    optimizer = torch.optim.SGD(model.parameters(), SETUP.learning_rate)
    start = time.perf_counter()
    # NumPy's threads would fight torch's for the cores, which makes Avalanche far slower.
    with pytest.importorskip("threadpoolctl").threadpool_limits(
        {"libscipy_openblas": 1, "libopenblas": 1}
    ):
        train(model, optimizer, stream, memory, **options)
    seconds = time.perf_counter() - start
    scores = [evaluate(model, [task_data(SETUP, test, i, 0)[::2]]) for i in range(tasks)]
    return seconds, sum(scores) / tasks


def test_permutations(record, request, shape, targets):
    pytest.importorskip("avalanche", reason="make bench runs this in Avalanche's environment")
    data = request.config.getoption("data")
    ours = run(data, by_fastcl, **shape)
    for name in targets:
        train = by_trainer if name == TRAINER else by_plugin
        theirs = run(data, train, shape["tasks"], shape["memory"])
        seconds, accuracies = zip(ours, theirs, strict=True)
        notes = [f"{accuracy:.1%} right" for accuracy in accuracies]
        record("GEM on MNIST", name, seconds, seconds[1] / seconds[0], notes)
