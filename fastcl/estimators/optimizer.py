"""The optimizer of one task."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastcl.estimators.recipe import TrainingRecipe


def make_optimizer(module: nn.Module, recipe: TrainingRecipe) -> Optimizer:
    """Over the parameters that learn. Its `step` clips their gradients first."""
    parameters = [value for value in module.parameters() if value.requires_grad]
    options: dict[str, Any] = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay}
    optimizer: Optimizer
    if recipe.optimizer == "adam":
        optimizer = torch.optim.Adam(parameters, fused=True, **options)
    elif recipe.optimizer == "rmsprop":
        optimizer = torch.optim.RMSprop(parameters, momentum=recipe.momentum, **options)
    else:
        optimizer = torch.optim.SGD(parameters, momentum=recipe.momentum, **options)

    def clip(*_: Any) -> None:
        if not nn.utils.clip_grad_norm_(parameters, recipe.clip_norm).isfinite():
            optimizer.zero_grad()  # One exploding batch must not end a run.

    if recipe.clip_norm:
        optimizer.register_step_pre_hook(clip)
    return optimizer


def scheduled(optimizers: Sequence[Optimizer], recipe: TrainingRecipe, steps: int) -> Iterator[int]:
    """Counts the steps of a task, and sets the learning rates for each."""
    for step in range(steps):
        if recipe.schedule == "cosine":
            share = (1 + math.cos(math.pi * (step / steps))) / 2
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = share * optimizer.defaults["lr"]
        yield step


def minimise(loss: Tensor, model: nn.Module, optimizers: Sequence[Optimizer]) -> Tensor:
    """Takes one step, and returns the loss, detached."""
    model.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.detach()
