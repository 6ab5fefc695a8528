"""The methods of an experiment, by name."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from fastcl.data import collate_sequences
from fastcl.experiments.methods.learner import (
    AnalyticLearner,
    GimLearner,
    JointLearner,
    Learner,
    NetworkLearner,
    ProgressiveLearner,
    Setup,
)
from fastcl.experiments.recipe import COPY, IMAGES, SEQUENCES
from fastcl.experiments.scenarios.stream import Batch
from fastcl.strategies import AGEM, EWC, GEM, SI, EmbeddingRegularization, LwF, Naive, Replay


@dataclasses.dataclass(frozen=True)
class Method:
    summary: str
    kinds: tuple[str, ...]
    make: Callable[[Setup], Learner]


def _options(learner: NetworkLearner) -> dict[str, Any]:
    # Images take the default loss, for which GEM and EWC have faster paths.
    loss = None if learner.setup.stream.kind == IMAGES else learner.loss
    return {"model": learner.model, "forward": learner.forward, "loss": loss}


def _with_memory(learner: NetworkLearner) -> dict[str, Any]:
    recipe, is_ragged = learner.recipe, learner.setup.stream.kind == SEQUENCES
    return _options(learner) | {
        "memory_size": recipe.memory_size,
        "sample_size": recipe.sample_size or recipe.memory_size,
        "collate": collate_sequences if is_ragged else None,
    }


def _gem(learner: NetworkLearner) -> GEM:
    recipe = learner.recipe
    options: dict[str, Any] = _with_memory(learner) | {"sample_size": recipe.sample_size or None}
    return GEM(
        margin=recipe.margin, ridge=recipe.ridge, refresh_every=recipe.refresh_every, **options
    )


def _ewc(learner: NetworkLearner, is_online: bool = False) -> EWC:
    recipe = learner.recipe
    return EWC(
        strength=recipe.ewc_strength,
        decay=recipe.ewc_decay if is_online else None,
        max_samples=recipe.fisher_samples,
        **_options(learner),
    )


def _si(learner: NetworkLearner) -> SI:
    return SI(strength=learner.recipe.si_strength, **_options(learner))


def _lwf(learner: NetworkLearner) -> LwF:
    def old_outputs(model: nn.Module, batch: Batch, tasks_done: int) -> Tensor:
        tasks = learner.setup.stream.tasks[:tasks_done]
        return model(*batch[:2])[:, sorted({label for task in tasks for label in task.classes})]

    return LwF(strength=learner.recipe.lwf_strength, old_outputs=old_outputs, **_options(learner))


def _embedding(learner: NetworkLearner) -> EmbeddingRegularization:
    recipe = learner.recipe
    return EmbeddingRegularization(
        strength=recipe.embedding_strength,
        sampling=recipe.sampling,
        two_step=recipe.two_step,
        **_with_memory(learner),
    )


def _naive(learner: NetworkLearner) -> Naive:
    return Naive(**_options(learner))


def _strategy(summary: str, make: Callable[[NetworkLearner], Any]) -> Method:
    return Method(summary, (SEQUENCES, IMAGES), partial(NetworkLearner, make=make))


def _plain(cell: str) -> Method:
    make = partial(NetworkLearner, make=_naive, cell=cell)
    return Method(f"one {cell.upper()}, with no defence", (SEQUENCES, COPY), make)


def _ungated(cell: str) -> Method:
    make = partial(ProgressiveLearner, cell=cell)
    return Method(f"one {cell.upper()} per task, with no gate", (SEQUENCES, COPY), make)


def _gated(cell: str) -> Method:
    make = partial(GimLearner, cell=cell)
    return Method(f"one {cell.upper()} per task, picked by a gate", (SEQUENCES,), make)


METHODS = {
    "gim-lmn": _gated("lmn"),
    "gim-lstm": _gated("lstm"),
    "analytic": Method("the analytic gate alone, as a classifier", (SEQUENCES,), AnalyticLearner),
    "a-lmn": _ungated("lmn"),
    "a-lstm": _ungated("lstm"),
    "lmn": _plain("lmn"),
    "lstm": _plain("lstm"),
    "embedding": _strategy("embedding regularization", _embedding),
    "gem": _strategy("gradient episodic memory", _gem),
    "agem": _strategy("averaged GEM", lambda learner: AGEM(**_with_memory(learner))),
    "ewc": _strategy("elastic weight consolidation", _ewc),
    "online-ewc": _strategy("EWC with one decaying importance", partial(_ewc, is_online=True)),
    "si": _strategy("synaptic intelligence", _si),
    "lwf": _strategy("learning without forgetting", _lwf),
    "replay": _strategy("experience replay", lambda learner: Replay(**_with_memory(learner))),
    "naive": _strategy("no defence: the lower bound", _naive),
    "joint": Method("all tasks so far at once: the upper bound", (SEQUENCES, IMAGES), JointLearner),
}


def methods_for(kind: str) -> list[str]:
    """The first is the default."""
    return [name for name, method in METHODS.items() if kind in method.kinds]
