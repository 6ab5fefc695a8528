"""Gated Incremental Memories: progressive recurrent experts behind a gate."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastcl.nn._growing import GrowingModule, freeze
from fastcl.nn.autoencoder import LSTMAutoencoder
from fastcl.nn.gate import AutoencoderGate
from fastcl.nn.progressive import ProgressiveRNN
from fastcl.ops._checks import (
    check_choice,
    check_per_sample,
    checked_count,
    checked_index,
    checked_labels,
    checked_non_negative,
    tasks_in,
)
from fastcl.ops._library import is_eager


class GIM(GrowingModule):
    """A sequence classifier that never changes what it has learned.

    Each task gets an expert and an autoencoder. At test time, the autoencoder that reconstructs
    a sequence best names the expert that classifies it.

    Args:
        input_size: Features per step.
        hidden_size: Units of each expert.
        cell: `"lmn"` or `"lstm"`.
        gate: `"autoencoder"`.
        memory_size: Memory units of each LMN expert; `hidden_size` by default.
        gate_size: Units of each autoencoder; `hidden_size` by default.
        orthogonality: Weight of the newest LMN's `orthogonality_penalty` in the loss.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        cell: str = "lmn",
        gate: str = "autoencoder",
        memory_size: int | None = None,
        gate_size: int | None = None,
        *,
        orthogonality: float = 0.0,
    ) -> None:
        super().__init__()
        check_choice("gate", gate, ("autoencoder",))
        self.experts = ProgressiveRNN(input_size, hidden_size, cell, memory_size)
        self.gate = AutoencoderGate()
        self.gate_size = checked_count("gate_size", hidden_size if gate_size is None else gate_size)
        self.orthogonality = checked_non_negative("orthogonality", orthogonality)

    @property
    def task_count(self) -> int:
        return self.experts.task_count

    @property
    def task_classes(self) -> list[Tensor]:
        """Each task's labels, in the order of its expert's outputs."""
        return [getattr(self, f"classes_{task}") for task in range(self.task_count)]

    @property
    def classes(self) -> Tensor:
        """The labels of all tasks, sorted, each once."""
        return torch.cat([self._placement.long(), *self.task_classes]).unique()

    def arguments(self) -> dict[str, Any]:
        """Plain values, such that `GIM(**arguments)` can load this model's `state_dict`."""
        experts = self.experts
        return {
            "input_size": experts.input_size,
            "hidden_size": experts.hidden_size,
            "cell": experts.cell,
            "gate": "autoencoder",
            "memory_size": experts.memory_size,
            "gate_size": self.gate_size,
            "orthogonality": self.orthogonality,
        }

    def add_task(self, classes: Iterable[int]) -> None:
        """Freezes everything so far, and adds an expert and an autoencoder for these labels."""
        labels = checked_labels("classes", classes)
        buffer = torch.tensor(labels, device=self._placement.device)
        autoencoder = self._placed(LSTMAutoencoder(self.experts.input_size, self.gate_size))

        self.experts.add_task(len(labels))
        freeze(self.gate)
        self.gate.append(autoencoder)
        self.register_buffer(f"classes_{self.task_count - 1}", buffer)

    def forward(self, x: Tensor, y: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The training loss: the newest expert's cross-entropy plus its autoencoder's error."""
        logits = self.experts(x, lengths)
        check_per_sample("y", y, len(x))
        classes = self.task_classes[-1]
        matches = y.to(classes.device)[:, None] == classes
        known = matches.any(1)
        if is_eager() and known.is_cpu and not known.all():
            raise ValueError(
                f"y must hold the newest task's classes {classes.tolist()}, got {int(y[~known][0])}"
            )
        # Where labels cannot be read without a stall, a foreign one shows as a NaN loss.
        losses = cross_entropy(logits, matches.int().argmax(1), reduction="none")
        loss = losses.masked_fill(~known, math.nan).mean()

        newest: Any = self.gate.autoencoders[-1]
        loss = loss + newest.loss(x, lengths)
        if self.orthogonality:
            loss = loss + self.orthogonality * self.experts.orthogonality_penalty()
        return loss

    def end_task(self, loader: Iterable[Any]) -> None:
        """Ends the newest task. The autoencoder gate learns in `forward`, and reads no batch."""
        self._check_has_tasks()

    def route(
        self, x: Tensor, lengths: Tensor | None = None, groups: Tensor | None = None
    ) -> Tensor:
        """The task of each sequence, [B]. Equal ids in `groups` [B] share one task."""
        self._check_has_tasks()
        return self.gate.route(x, lengths, groups)

    @torch.no_grad()
    def predict(
        self,
        x: Tensor,
        lengths: Tensor | None = None,
        task: int | Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """The label of each sequence, [B].

        The gate picks the expert, per sample or per group, unless `task` names it: one index, or
        one per sample.
        """
        tasks = self._tasks_for(x, lengths, task, groups)
        labels, task_classes = tasks.new_empty(len(tasks)), self.task_classes
        for index, samples, logits in self.experts.routed(x, lengths, tasks):
            labels[samples] = task_classes[index][logits.argmax(1)]
        return labels

    @torch.no_grad()
    def predict_proba(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The chosen expert's probabilities, [B, C], with columns that follow `classes`."""
        tasks = self.route(x, lengths)
        classes, task_classes = self.classes, self.task_classes
        result = self._placement.new_zeros(len(tasks), len(classes))
        for index, samples, logits in self.experts.routed(x, lengths, tasks):
            columns = torch.searchsorted(classes, task_classes[index])
            result[samples[:, None], columns] = logits.softmax(1, dtype=result.dtype)
        return result

    def relatedness(self, loader: Iterable[Any], task: int) -> Tensor:
        """How like `task` each task is, [N]: its autoencoder's error over each autoencoder's.

        `loader` yields held-out batches of `task`, as `(x, y)` or `(x, lengths, y)`.
        """
        self._check_has_tasks()
        task = checked_index("task", task, self.task_count)
        errors = [self.gate.errors(x, lengths) for x, lengths in self._sequences_of(loader)]
        if not sum(map(len, errors)):
            raise ValueError("loader must yield at least one sample, got none")
        means = torch.cat(errors).mean(0)
        return torch.where(means == means[task], 1, means[task] / means)

    def _sequences_of(self, loader: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor | None]]:
        for batch in loader:
            if not isinstance(batch, (tuple, list)) or len(batch) not in (2, 3):
                found = f"{len(batch)} items" if isinstance(batch, (tuple, list)) else type(batch)
                raise TypeError(f"loader must yield (x, y) or (x, lengths, y), got {found}")
            x = batch[0].to(self._placement.device) if isinstance(batch[0], Tensor) else batch[0]
            yield x, batch[1] if len(batch) == 3 else None

    def _tasks_for(
        self, x: Tensor, lengths: Tensor | None, task: int | Tensor | None, groups: Tensor | None
    ) -> Tensor:
        if task is None:
            return self.route(x, lengths, groups)
        if groups is not None:
            raise ValueError("groups must be None when task is given: there is nothing to route")
        self.experts._check_input(x)
        tasks_in(task, len(x), self.task_count)
        return torch.as_tensor(task).to(x.device, torch.int64).expand(len(x))

    def _check_has_tasks(self) -> None:
        if not self.task_count:
            raise RuntimeError("the model has no tasks yet; call add_task first")

    def _empty_copy(self) -> "GIM":
        return GIM(**self.arguments())

    def _grow_to(self, state: Mapping[str, Any]) -> None:
        while (key := f"classes_{self.task_count}") in state:
            self.add_task(state[key].tolist())
