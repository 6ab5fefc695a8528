"""How a recipe starts, paces and ends the training of an LMN's linear memory.

A memory sums T writes, so a change of its weights that suits 50 steps is far too large for 5,000.
A recipe knows T, and makes up for it. It thus needs none of the caution with which `GIM` starts.
"""

import torch
from torch import nn

from fastcl.estimators.gim.recipe import TrainingRecipe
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
            cell.w_mm.zero_().diagonal().fill_(1)
        elif cell.stable_memory:
            nn.init.orthogonal_(cell.w_mm)
        if cell.scales is not None:
            cell.scales.fill_(1)


def settle_memories(module: nn.Module) -> None:
    """For after a task. Files then hold the very weights of the equations, which run soonest."""
    for part in module.modules():
        if isinstance(part, LMN):
            part._take_paper_form()


def learning_memories(module: nn.Module) -> list[LMN]:
    return [part for part in module.modules() if isinstance(part, LMN) and part.w_mm.requires_grad]
