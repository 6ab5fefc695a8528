"""One GEM step on a convolutional network. Avalanche needs an environment of its own."""

from types import SimpleNamespace

import pytest
import torch
from networks import NETWORKS, random_batch, stepper
from peers import AVALANCHE
from torch import nn

from fastcl.strategies import GEM

WORK, MEMORY = "GEM step", 100
CASES = {"cpu": [({"network": "CIFAR", "past tasks": 4, "B": 32}, {AVALANCHE: None})]}


def by_avalanche(network, past_tasks, B):
    """Its plugin's two hooks around a plain step, without its trainer's own overhead."""
    from avalanche.training.plugins import GEMPlugin

    (model, shape), plugin = NETWORKS[network](), GEMPlugin(MEMORY, 0.5)
    for task in range(past_tasks):
        plugin.memory_x[task], plugin.memory_y[task] = random_batch(shape, MEMORY)
        plugin.memory_tid[task] = torch.zeros(MEMORY, dtype=torch.int64)
    optimizer, (x, y) = torch.optim.SGD(model.parameters(), 1e-5), random_batch(shape, B)
    clock, loss = SimpleNamespace(train_exp_counter=past_tasks), nn.CrossEntropyLoss()
    trainer = SimpleNamespace(
        model=model, optimizer=optimizer, clock=clock, _criterion=loss, device="cpu"
    )

    def step():
        plugin.before_training_iteration(trainer)
        optimizer.zero_grad()
        loss(model(x), y).backward()
        plugin.after_backward(trainer)
        optimizer.step()

    return step


def test_step(race, shape):
    pytest.importorskip("avalanche", reason="make bench-peers runs this in Avalanche's environment")
    from threadpoolctl import ThreadpoolController

    ours = stepper(
        lambda model: GEM(model, MEMORY, margin=0.5, ridge=1e-3, chunk_size=MEMORY),
        *shape.values(),
        MEMORY,
    )
    with ThreadpoolController().select(internal_api="openblas").limit(limits=1):
        race(ours, {AVALANCHE: by_avalanche(*shape.values())})
