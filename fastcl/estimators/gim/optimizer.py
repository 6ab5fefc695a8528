"""The optimizer of one task."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastcl._errors import SettingError
from fastcl.estimators.gim.linear_memory import learning_memories, time_step
from fastcl.estimators.gim.recipe import TrainingRecipe


def make_optimizer(module: nn.Module, recipe: TrainingRecipe, length: float) -> Optimizer:
    """Over the parameters that learn. Its `step` clips gradients."""
    parameters = [value for value in module.parameters() if value.requires_grad]
    memories = learning_memories(module) if recipe.stable_memory else []
    slow = dict.fromkeys(p for cell in memories for p in (cell.w_hm, cell.w_mm, cell.b_m))
    groups: list[dict[str, Any]] = [{"params": [p for p in parameters if p not in slow]}]
    if slow:
        groups.append(
            {"params": list(slow), "lr": recipe.learning_rate * time_step(recipe, length)}
        )
    options: dict[str, Any] = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay}
    optimizer: Optimizer
    if recipe.optimizer == "adam":
        optimizer = torch.optim.Adam(groups, fused=True, **options)
    elif recipe.optimizer == "rmsprop":
        optimizer = torch.optim.RMSprop(groups, momentum=recipe.momentum, **options)
    else:
        optimizer = torch.optim.SGD(groups, momentum=recipe.momentum, **options)

    def clip(*_: Any) -> None:
        if not nn.utils.clip_grad_norm_(parameters, recipe.clip_norm).isfinite():
            optimizer.zero_grad()  # One exploding batch must not end a run.

    if recipe.clip_norm:
        optimizer.register_step_pre_hook(clip)
    return optimizer


def was_dropped(optimizers: Sequence[Optimizer]) -> bool:
    """Whether the last step was left out, because its gradient was not finite."""
    return any(
        all(p.grad is None for g in own.param_groups for p in g["params"]) for own in optimizers
    )


def scheduled(optimizers: Sequence[Optimizer], recipe: TrainingRecipe, steps: int) -> Iterator[int]:
    """Counts the steps of a task, and sets the learning rates for each."""
    rates = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    for step in range(steps):
        if recipe.schedule == "cosine":
            for group, rate in rates:
                group["lr"] = (1 + math.cos(math.pi * (step / steps))) / 2 * rate
        yield step


def minimise(loss: Tensor, model: nn.Module, optimizers: Sequence[Optimizer]) -> Tensor:
    """Takes one step, and returns the loss, detached."""
    model.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.detach()


def check_dropped_steps(dropped: int, steps: int) -> None:
    if 2 * dropped > steps:
        raise SettingError(
            f"{dropped:,} of {steps:,} steps were dropped, since their gradients were not finite; "
            "lower a rate or a strength, or set stable_memory"
        )
