"""Migrates a classifier of formats 1 to 3, or a run's analytic gate, to today's state.

Any raw samples that it held are left behind.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcl._stored import digests, gates
from fastcl._stored.answers import Ridge, StoredAnswers, Strangeness
from fastcl._stored.features import FittedFeatures, FittedSequences, FittedVectors
from fastcl._stored.heads import sums_of
from fastcl.analytic.model import Model
from fastcl.analytic.ridge import ridge_regression
from fastcl.analytic.state import State, prefixed
from fastcl.analytic.sums import Sums

Content = Mapping[str, Any]
# The default of each argument that did nothing for an analytic model, where any value was stored.
_IDLE = {"gate": "analytic", "hidden_size": 64, "steps": None}


def upgraded(content: Content) -> Content:
    if "model_type" not in content:
        return content
    labels, shown = content["labels"], content["shown"]
    is_gim = content["model_type"] == "gim"
    model, answering, ridge = _gim(content) if is_gim else _analytic(content)

    hidden = {labels[k]: content["counts"][k] for k in range(len(labels)) if not shown[k]}
    answers = StoredAnswers(ridge, _strangeness(content, answering), {} if is_gim else hidden)
    lengths = content["lengths"][1] if content.get("lengths") else []
    files = zip(*(content.get("files") or 3 * [[]]), strict=True)
    provenance = {
        "table": content["table"],
        "sources": [digests.source_of(labels[k], file, weight) for k, file, weight in files],
        "shortest": min(lengths, default=1),
        "longest": content["longest"] or None,
    }
    return {
        "class": content["class"],
        "parameters": _parameters(content["parameters"]),
        "channels": content["channels"],
        "model": model,
        "declared": [label for k, label in enumerate(labels) if shown[k] and k not in answering],
        "is_blank": not labels,
        "provenance": provenance,
        "stored": answers.state() if answering else None,
    }


def of_checkpoint(gate: State, stream: Any) -> tuple[dict[str, Any], int]:
    """A run of the method "analytic" stored a gate. Returns its classifier, and the tasks done."""
    tasks, names = stream.tasks[: len(gates.class_counts_of(gate))], stream.class_names
    outputs = torch.tensor([label for task in tasks for label in task.classes])
    counts = torch.cat([task.train.labels for task in tasks]).bincount(minlength=len(names))

    weights = gates.features_of(gate)
    levels = FittedSequences.from_state(weights).levels
    by_output = gates.joined(gate, "class_sums", levels.width)
    totals = by_output.new_zeros(levels.width, len(names)).index_add_(1, outputs, by_output)
    sums = {"gram": gate["gram"], "sums": totals, "counts": counts}
    head = {"features": levels.width, "ridge": levels.ridge}
    content = {
        "class": "SequenceClassifier",
        "parameters": {"method": "analytic", "channels_first": False},
        "model_type": "sequence",
        "model": {"scaling": vars(stream.scaling), "weights": weights, "head": head, "sums": sums},
        "labels": names,
        "counts": len(names) * [0],
        "shown": len(names) * [True],
        "longest": None,
        "channels": None,
        "table": {},
    }
    return {**upgraded(content), "declared": []}, len(tasks)


def _parameters(stored: Content) -> dict[str, Any]:
    if stored.get("method") == "analytic":
        return {**stored, **_IDLE}
    if stored.get("gate") == "autoencoder":
        return {**stored, "features": 2000}
    return dict(stored)


def _gim(content: Content) -> tuple[dict[str, Any], list[int], None]:
    state, shown = content["model"]["state"], content["shown"]
    tasks = (classes.tolist() for name, classes in state.items() if name.startswith("classes_"))
    taught = {output for outputs in tasks for output in outputs}
    model = {
        **content["model"],
        "kind": "gim",
        "outputs": content["labels"],
        "counts": content["counts"],
        "hidden": [output for output in taught if not shown[output]],
        "seed": content["seed"],
    }
    return model, [output for output in sorted(taught) if shown[output]], None


def _analytic(content: Content) -> tuple[dict[str, Any], list[int], Ridge | None]:
    stored, labels = content["model"], content["labels"]
    scaling = {name: torch.as_tensor(value) for name, value in stored["scaling"].items()}
    kind: type[FittedFeatures] = (
        FittedVectors if content["model_type"] == "vector" else FittedSequences
    )
    features = kind.from_state({**stored["weights"], **prefixed("scaling", scaling)})

    heads = stored.get("heads", [stored])  # Formats 1 and 2 have one.
    sums = [_sums(head, len(labels)) for head in heads]
    taught = sums[0].weights().nonzero()[:, 0].tolist()
    answering = [index for index in taught if content["shown"][index]]
    whole = Model(features, tuple(labels), tuple(sums))
    model = whole.without({*labels} - {labels[index] for index in answering})
    state = {"kind": kind.kind, "labels": [*model.labels], "state": model.state(solved=False)}
    if not answering:
        return state, [], None

    order = answering + [index for index in taught if index not in answering]
    weight = torch.empty(features.width, len(order), dtype=torch.float64)
    bias, fits = weight.new_zeros(2, len(order))
    for head, part, saved in zip(features.heads, sums, heads, strict=True):
        its_weight, its_bias = (head.prior * value[..., order] for value in _solution(saved, part))
        head.of(weight.T).copy_(its_weight.T)
        bias += its_bias
        fits += (part.means()[order] * its_weight.T).sum(1) + its_bias
    sizes = sums[0].sizes()[order].numpy()
    return state, answering, Ridge.of(weight, bias, sizes, fits.numpy(), len(answering))


def _sums(head: Content, count: int) -> Sums:
    """A pickle's head has been migrated by itself."""
    state, width = head["sums"], head["head"]["features"]
    sums = Sums.from_state(state, width) if "means" in state else sums_of(state, width)
    return sums.relabelled(range(len(sums.classes)), count)


def _solution(head: Content, sums: Sums) -> tuple[Tensor, Tensor]:
    solution = head["sums"].get("solution") or head["sums"]
    if "weight" in solution:
        weight = solution["weight"].double()
        return weight, solution.get("bias", 0 * weight[0]).double()
    settings = head["head"]
    return ridge_regression(sums, settings["ridge"], settings.get("standardize", False))[:2]


def _strangeness(content: Content, answering: list[int]) -> Strangeness | None:
    if not content.get("roughness") or not answering:
        return None
    classes, powers, totals = content["roughness"]
    moments = np.zeros((3, len(content["labels"])))
    moments[powers, classes] = totals
    shortest = min(content["lengths"][1], default=1)
    return Strangeness.of(shortest, torch.from_numpy(moments[:, answering]))
