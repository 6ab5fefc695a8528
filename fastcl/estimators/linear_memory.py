"""Keeps an LMN's linear memory stable, on sequences of any length.

Over T steps the memory is multiplied by `w_mm` T times, so a gain above 1 explodes at some length.
It also sums T writes, so a change of its weights that suits 50 steps is far too large for 5,000.
"""

import torch
from torch import nn

from fastcl.estimators.recipe import TrainingRecipe
from fastcl.nn import LMN, ProgressiveRNN

_USUAL_LENGTH = 64


def time_step(recipe: TrainingRecipe, length: float) -> float:
    """A factor on the memory's writes and its rate, so that long sequences act as short ones."""
    return min(1, _USUAL_LENGTH / length) if recipe.stable_memory else 1


@torch.no_grad()
def start_memory(stack: ProgressiveRNN, recipe: TrainingRecipe, length: float) -> None:
    """With the identity as its orthogonal start, the newest LMN's memory adds up evidence.

    A random rotation makes the final state depend on the length, which slows a classifier.
    """
    for cell in learning_memories(stack):
        cell.w_hm.mul_(time_step(recipe, length))
        if recipe.memory_start == "identity":
            nn.init.eye_(cell.w_mm)


def learning_memories(module: nn.Module) -> list[LMN]:
    return [part for part in module.modules() if isinstance(part, LMN) and part.w_mm.requires_grad]


@torch.no_grad()
def limit_gain(cell: LMN) -> None:
    """Lowers each singular value of `w_mm` that is above 1 to 1, and leaves the others."""
    w = cell.w_mm.cpu().double()
    if w.isfinite().all():
        squares, directions = torch.linalg.eigh(w.T @ w)
        excess = 1 - squares.clamp(min=1).rsqrt()
        cell.w_mm.copy_(w - (w @ directions * excess) @ directions.T)
