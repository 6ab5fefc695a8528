"""The optimizer of one task."""

import math
from typing import Any

import torch
from torch import nn

from fastcl.experiments.recipe import Recipe


def make_optimizer(module: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """Over the parameters that learn. Its `step` clips their gradients first."""
    parameters = [value for value in module.parameters() if value.requires_grad]
    options: dict[str, Any] = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay}
    optimizer: torch.optim.Optimizer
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


def set_rate(optimizer: torch.optim.Optimizer, recipe: Recipe, progress: float) -> None:
    """`progress` runs from 0 to 1 over the task."""
    if recipe.schedule == "cosine":
        share = (1 + math.cos(math.pi * progress)) / 2
        optimizer.param_groups[0]["lr"] = share * optimizer.defaults["lr"]
