"""Builds a GIM, and teaches it each task, as a recipe says."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable

import torch
from torch.optim import Optimizer

from fastcl._errors import SettingError
from fastcl.data import Sequences
from fastcl.estimators.gim.linear_memory import settle_memories, start_memory
from fastcl.estimators.gim.optimizer import (
    check_dropped_steps,
    make_optimizer,
    minimise,
    scheduled,
    was_dropped,
)
from fastcl.estimators.gim.recipe import TrainingRecipe
from fastcl.nn import GIM
from fastcl.nn.gim import without_idle_arguments


def make_gim(features: int, cell: str, recipe: TrainingRecipe) -> GIM:
    # The paper has 40 units for 4 features, and 200 for 128.
    gate_size = recipe.gate_size or min(max(2 * features, 40), 200)
    arguments = {
        "cell": cell,
        "gate": recipe.gate,
        "gate_size": gate_size if recipe.gate == "autoencoder" else None,
        "gate_features": recipe.gate_features,
        "orthogonality": recipe.orthogonality,
        "stable_memory": recipe.stable_memory or cell != "lmn",
    }
    return GIM(features, recipe.hidden_size, **without_idle_arguments(arguments))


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


def learn_task(
    gim: GIM,
    samples: Sequences,
    recipe: TrainingRecipe,
    generator: torch.Generator,
    on_progress: Callable[[float], None],
) -> None:
    """The whole of one task, on scaled samples. An experiment takes the same steps, and scores."""
    length = float(samples.lengths.double().mean())
    steps, dropped = recipe.steps_for(len(samples), length, lambda: (len(samples), length)), 0
    optimizers = start_task(gim, samples.labels.unique().tolist(), recipe, length)
    batches = samples.shuffled_batches(recipe.batch_size_for(length), generator)
    with torch.enable_grad():
        for step in scheduled(optimizers, recipe, steps):
            x, lengths, y = next(batches)
            minimise(gim(x, y, lengths=lengths), gim, optimizers)
            dropped += was_dropped(optimizers)
            on_progress((step + 1) / steps)
    check_dropped_steps(dropped, steps)
    if not all(value.isfinite().all() for value in gim.parameters()):
        raise SettingError("training diverged")
    if dropped:
        message = (
            f"{dropped:,} of {steps:,} steps were dropped, since their gradients were not finite"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    gim.zero_grad()
    settle_memories(gim)
    gim.end_task(list(samples.bounded_batches(128)))
