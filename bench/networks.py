"""The two networks of the embedding-regularization paper, and strategies that are under way."""

import torch
from torch import nn


def perceptron():
    hidden = [part for size in (784, 400, 400) for part in (nn.Linear(size, 400), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(400, 10)), (784,)


def cifar():
    layers = []
    for inputs, outputs in ((3, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(outputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 6 * 6, 10)), (3, 32, 32)


NETWORKS = {"perceptron": perceptron, "CIFAR": cifar}


def random_batch(shape, size):
    return torch.randn(size, *shape), torch.randint(10, (size,))


def stepper(make_strategy, network, past_tasks, B, samples=100):
    """One step of SGD, after one on each past task."""
    model, shape = NETWORKS[network]()
    # So slow a rate keeps the cost of a step the same, however often it is repeated.
    strategy, optimizer = make_strategy(model), torch.optim.SGD(model.parameters(), 1e-5)
    for _ in range(past_tasks):
        strategy.step(random_batch(shape, B), optimizer)
        strategy.end_task([random_batch(shape, samples)])
    batch = random_batch(shape, B)
    return lambda: strategy.step(batch, optimizer)
