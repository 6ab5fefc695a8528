"""The methods of an experiment, by name."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from fastcl.experiments.methods.analytic import AnalyticLearner
from fastcl.experiments.methods.gim import GimLearner
from fastcl.experiments.methods.learner import Learner, Setup
from fastcl.experiments.methods.network import JointLearner, NetworkLearner
from fastcl.experiments.methods.progressive import ProgressiveLearner
from fastcl.experiments.recipe import COPY, LABELLED, SEQUENCES
from fastcl.experiments.scenarios.stream import Batch
from fastcl.strategies import (
    AGEM,
    EWC,
    GEM,
    SI,
    EmbeddingRegularization,
    LwF,
    Naive,
    Replay,
    Strategy,
)

_OWN_NETWORKS_CHUNK = 256  # The built-in networks are small, and one large pass is the quickest.


@dataclasses.dataclass(frozen=True)
class Method:
    summary: str
    kinds: tuple[str, ...]
    make: Callable[[Setup], Learner]
    takes_model: bool = False  # Whether it can train the user's own network.


def strategy_method(summary: str, make: Callable[[NetworkLearner], Strategy]) -> Method:
    return Method(summary, LABELLED, partial(NetworkLearner, make=make), takes_model=True)


def _sizes(learner: NetworkLearner) -> dict[str, Any]:
    recipe = learner.recipe
    return {
        "memory_size": recipe.memory_size,
        "sample_size": recipe.sample_size or recipe.memory_size,
        "chunk_size": None if learner.setup.make_model else _OWN_NETWORKS_CHUNK,
    }


def _gem(learner: NetworkLearner) -> GEM:
    recipe = learner.recipe
    sizes: dict[str, Any] = _sizes(learner) | {"sample_size": recipe.sample_size or None}
    return GEM(
        learner.model,
        margin=recipe.margin,
        ridge=recipe.ridge,
        refresh_every=recipe.refresh_every,
        project_step=recipe.project_step,
        **sizes,
    )


def _agem(learner: NetworkLearner) -> AGEM:
    return AGEM(learner.model, project_step=learner.recipe.project_step, **_sizes(learner))


def _ewc(learner: NetworkLearner, is_online: bool = False) -> EWC:
    recipe = learner.recipe
    decay = recipe.ewc_decay if is_online else None
    return EWC(learner.model, recipe.ewc_strength, decay=decay, max_samples=recipe.fisher_samples)


def _lwf(learner: NetworkLearner) -> LwF:
    def old_outputs(model: nn.Module, batch: Batch, tasks_done: int) -> Tensor:
        labels = {label for task in learner.stream.tasks[:tasks_done] for label in task.classes}
        return learner.unmasked(model, batch)[:, sorted(labels)]

    return LwF(learner.model, learner.recipe.lwf_strength, old_outputs=old_outputs)


def _embedding(learner: NetworkLearner) -> EmbeddingRegularization:
    recipe = learner.recipe
    return EmbeddingRegularization(
        learner.model,
        strength=recipe.embedding_strength,
        sampling=recipe.sampling,
        two_step=recipe.two_step,
        **_sizes(learner),
    )


def _naive(learner: NetworkLearner) -> Naive:
    return Naive(learner.model)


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
    "analytic": Method("SequenceClassifier, with no experts", (SEQUENCES,), AnalyticLearner),
    "a-lmn": _ungated("lmn"),
    "a-lstm": _ungated("lstm"),
    "lmn": _plain("lmn"),
    "lstm": _plain("lstm"),
    "embedding": strategy_method("embedding regularization", _embedding),
    "gem": strategy_method("gradient episodic memory", _gem),
    "agem": strategy_method("averaged GEM", _agem),
    "ewc": strategy_method("elastic weight consolidation", _ewc),
    "online-ewc": strategy_method(
        "EWC with one decaying importance", partial(_ewc, is_online=True)
    ),
    "si": strategy_method(
        "synaptic intelligence", lambda own: SI(own.model, own.recipe.si_strength)
    ),
    "lwf": strategy_method("learning without forgetting", _lwf),
    "replay": strategy_method("experience replay", lambda own: Replay(own.model, **_sizes(own))),
    "naive": strategy_method("no defence: the lower bound", _naive),
    "joint": Method("all tasks so far at once: the upper bound", LABELLED, JointLearner, True),
}


def methods_for(kind: str) -> list[str]:
    """The first is the default."""
    return [name for name, method in METHODS.items() if kind in method.kinds]
