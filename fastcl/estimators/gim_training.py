"""Builds a GIM, and readies it for each task, as a recipe says."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fastcl.estimators.optimizer import make_optimizer
from fastcl.estimators.recipe import TrainingRecipe
from fastcl.nn import GIM, ProgressiveRNN


def make_gim(features: int, cell: str, recipe: TrainingRecipe) -> GIM:
    # The paper has 40 units for 4 features, and 200 for 128.
    gate_size = recipe.gate_size or min(max(2 * features, 40), 200)
    return GIM(
        features,
        recipe.hidden_size,
        cell,
        recipe.gate,
        gate_size=gate_size if recipe.gate == "autoencoder" else None,
        gate_features=recipe.gate_features,
        orthogonality=recipe.orthogonality,
    )


def start_task(gim: GIM, classes: Iterable[int], recipe: TrainingRecipe) -> list[Optimizer]:
    """Adds an expert. Returns its optimizer, and the gate's if that learns by gradient."""
    gim.add_task(classes)
    start_memory(gim.experts, recipe)
    for_gate = dataclasses.replace(
        recipe,
        optimizer="adam",
        learning_rate=recipe.gate_learning_rate,
        weight_decay=recipe.gate_weight_decay,
    )
    parts = (gim.experts, recipe), (gim.gate, for_gate)
    return [make_optimizer(part, own) for part, own in parts if list(part.parameters())]


def start_memory(stack: ProgressiveRNN, recipe: TrainingRecipe) -> None:
    """With the identity as its orthogonal start, the newest LMN's memory adds up evidence.

    A random rotation makes the final state depend on the length, which slows a classifier.
    """
    newest: Any = stack.cells[-1]
    if stack.cell == "lmn" and recipe.memory_start == "identity":
        nn.init.eye_(newest.w_mm)
