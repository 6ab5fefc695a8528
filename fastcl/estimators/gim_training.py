"""Builds a GIM, and readies it for each task, as a recipe says."""

import dataclasses
from collections.abc import Iterable

from torch.optim import Optimizer

from fastcl.estimators.linear_memory import start_memory
from fastcl.estimators.optimizer import make_optimizer
from fastcl.estimators.recipe import TrainingRecipe
from fastcl.nn import GIM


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


def start_task(
    gim: GIM, classes: Iterable[int], recipe: TrainingRecipe, length: float
) -> list[Optimizer]:
    """Adds an expert for sequences of a mean `length`.

    Returns its optimizer, and the gate's if that learns by gradient.
    """
    gim.add_task(classes)
    start_memory(gim.experts, recipe, length)
    for_gate = dataclasses.replace(
        recipe,
        optimizer="adam",
        learning_rate=recipe.gate_learning_rate,
        weight_decay=recipe.gate_weight_decay,
    )
    parts = (gim.experts, recipe), (gim.gate, for_gate)
    return [make_optimizer(part, own, length) for part, own in parts if list(part.parameters())]
