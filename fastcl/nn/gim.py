"""Gated Incremental Memories: progressive recurrent experts behind a gate."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fastcl._checks import (
    check_choice,
    check_per_sample,
    checked_count,
    checked_index,
    checked_labels,
    checked_non_negative,
    tasks_in,
)
from fastcl._choices import GATES
from fastcl._devices import sent
from fastcl._precision import cast, widened
from fastcl.analytic.state import part_of
from fastcl.nn._by_length import by_length
from fastcl.nn._growing import GrowingModule
from fastcl.nn.analytic import AnalyticGate
from fastcl.nn.gate import AutoencoderGate, Gate
from fastcl.nn.lmn import LMN
from fastcl.nn.progressive import ProgressiveRNN
from fastcl.ops._library import is_eager

_GATE_FEATURES = 2000
# How a stable LMN expert starts. A memory sums its writes, so over many steps it grows large, and
# one step on the weights that read a memory can then saturate tanh for good. So an expert starts
# forgetful, and those weights are scaled down, which also slows their learning.
_FIRST_GAIN, _FEEDBACK_SCALE, _LATERAL_SCALE = 0.8, 1 / 2, 1 / 16


class GIM(GrowingModule):
    """A sequence classifier that never changes what it has learned.

    Each task gets a recurrent network of its own, its *expert*. At test time, a *gate* weighs which
    task a sequence is from. A new `GIM` with the same arguments loads the `state_dict` of a grown
    one, also inside your own module. A state with other sizes, or with fewer tasks, is refused.

    An argument that would do nothing is refused: `gate_features` with the autoencoder gate, and the
    LMN's arguments with an LSTM.

    From "Continual Learning with Gated Incremental Memories for Sequential Data Processing".

    Args:
        input_size: Features per step.
        hidden_size: Units of each expert.
        cell: `"lmn"` or `"lstm"`.
        gate: `"autoencoder"`, the paper's, or `"analytic"`, which is better on single sequences.
        memory_size: Memory units of each LMN expert; `hidden_size` by default.
        gate_size: Units of each autoencoder, by default `hidden_size`. With the analytic gate it
            matters only to load a state of the first release of 0.1.0, and is 128 by default.
        gate_features: Random features of the analytic gate.
        orthogonality: Weight of the newest LMN's `orthogonality_penalty` in the loss.
        stable_memory: Keeps LMN experts from diverging, under any optimizer and at any length.
            False gives the paper's form.

    Attributes:
        experts: The `ProgressiveRNN`.
        gate: The `AutoencoderGate` or the `AnalyticGate`. Autoencoders like a higher learning rate
            than experts, so each of the two may have its own optimizer.

    Example:
        >>> gim, x, y = GIM(3, 8), torch.randn(4, 10, 3), torch.tensor([0, 1, 0, 1])
        >>> gim.add_task([0, 1])
        >>> gim(x, y).backward()  # The model gives its own loss.
        >>> gim.end_task([(x, y)])
        >>> gim.predict(x).shape
        torch.Size([4])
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
        gate_features: int = _GATE_FEATURES,
        orthogonality: float = 0.0,
        stable_memory: bool = True,
    ) -> None:
        super().__init__()
        check_choice("gate", gate, GATES)
        self.experts = ProgressiveRNN(
            input_size, hidden_size, cell, memory_size, stable_memory=stable_memory
        )
        if gate_size is None:
            gate_size = 128 if gate == "analytic" else hidden_size
        self.gate_size = checked_count("gate_size", gate_size)
        self.gate_features = checked_count("gate_features", gate_features)
        self.gate: Gate = (
            AnalyticGate(input_size, self.gate_size, self.gate_features)
            if gate == "analytic"
            else AutoencoderGate()
        )
        self.orthogonality = checked_non_negative("orthogonality", orthogonality)
        if gate != "analytic" and self.gate_features != _GATE_FEATURES:
            raise ValueError('gate_features applies to gate="analytic" alone')
        if cell != "lmn" and self.orthogonality:
            raise ValueError('orthogonality applies to cell="lmn" alone')
        self._labels: list[int] = []  # of every expert's outputs, as numbers that a tracer can read

    @property
    def task_count(self) -> int:
        """The number of tasks that have been added."""
        return self.experts.task_count

    @property
    def task_classes(self) -> list[Tensor]:
        """Each task's labels, in the order of its expert's outputs."""
        return [getattr(self, f"classes_{task}") for task in range(self.task_count)]

    @property
    def classes(self) -> Tensor:
        """The labels of all tasks, sorted, each once."""
        return self._placement.new_tensor(sorted({*self._labels}), dtype=torch.int64)

    def arguments(self) -> dict[str, Any]:
        """Gives plain values, such that `GIM(**arguments)` can load this model's `state_dict`."""
        experts = self.experts
        arguments = {
            "input_size": experts.input_size,
            "hidden_size": experts.hidden_size,
            "cell": experts.cell,
            "gate": self.gate.name,
            "memory_size": experts.memory_size,
            "gate_size": self.gate_size,
            "gate_features": self.gate_features,
            "orthogonality": self.orthogonality,
        }
        return without_idle_arguments(arguments)

    def add_task(self, classes: Iterable[int]) -> None:
        """Freezes everything so far, and adds an expert. Build a new optimizer after it.

        Args:
            classes: The task's labels, which are any integers. Tasks may share labels.
        """
        labels = checked_labels("classes", classes)
        self._check_task_ended()
        self._add_task(labels)

    def reset_parameters(self) -> None:
        """Restores the labels and the experts' start, as after `to_empty`.

        The parts reset their own weights. Call theirs first, as `Module.apply` does.
        """
        labels = iter(self._labels)
        for classes, cell in zip(self.task_classes, self.experts.cells, strict=True):
            classes.copy_(classes.new_tensor([*itertools.islice(labels, len(classes))]))
            self._start_cautiously(cell)

    def forward(self, x: Tensor, y: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Gives the training loss: the newest expert's cross-entropy, and any autoencoder's error.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
            y: Labels `[B]`, from those of the newest task.
        """
        logits = self.experts(x, lengths)
        positions, known = self._positions_of(y, x.shape[0])
        # Where labels cannot be read without a stall, a foreign one shows as a NaN loss.
        losses = cross_entropy(logits, positions, reduction="none")
        loss = losses.masked_fill(~known, math.nan).mean() + self.gate.loss(x, lengths)
        if self.orthogonality:
            loss = loss + self.orthogonality * self.experts.orthogonality_penalty()
        return loss

    def end_task(self, loader: Iterable[Any], *, process_group: Any = None) -> None:
        """Ends the newest task. The analytic gate learns it now.

        The autoencoder gate has learned in `forward`, and reads no batch.

        Args:
            loader: The task's training batches, as `(x, y)` or `(x, lengths, y)`.
            process_group: Under `torch.distributed`, the ranks that call this together, each with
                its own shard. By default they are all ranks.
        """
        self._check_has_tasks()
        labels = [classes.tolist() for classes in self.task_classes]
        self.gate.end_task(self._relabelled(loader), labels, process_group)

    def route(
        self, x: Tensor, lengths: Tensor | None = None, groups: Tensor | None = None
    ) -> Tensor:
        """Gives the task that the gate picks for each sequence, `[B]`, counted from 0.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
            groups: An id for each sample, `[B]`. Samples with equal ids share one choice, which is
                made on their summed errors.
        """
        self._check_can_route()
        return self.gate.route(x, lengths, groups)

    def novelty(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Says how unlike every known task each sequence is, as `[B]`.

        To refuse such sequences, set a threshold at a quantile of held-out data's scores.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
        """
        self._check_can_route()
        return self._novelty(x, lengths)

    @torch.no_grad()
    def predict(
        self,
        x: Tensor,
        lengths: Tensor | None = None,
        task: int | Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """Gives the label of each sequence, `[B]`. By default it is the likeliest one.

        It raises `ValueError` if a sequence has no answer, because it holds a NaN or its expert has
        diverged. `predict_proba` gives NaN for just those rows.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
            task: The task, if you know it, as one index or one for each sample. Its expert then
                answers alone.
            groups: An id for each sample, `[B]`. The gate picks one expert for all samples with
                equal ids, and that expert answers alone.
        """
        labels, has_answer = self._answers(x, lengths, task, groups)
        if is_eager() and not has_answer.all():
            raise ValueError(
                f"sequence {int((~has_answer).nonzero()[0])} has no label: it holds a NaN, or its "
                "expert has diverged on it; predict_proba gives NaN for such rows alone"
            )
        return labels

    @torch.no_grad()
    def predict_proba(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Gives the gate's evidence times each expert's, as probabilities `[B, C]`.

        The columns follow `classes`.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
        """
        self._check_can_route()
        self.experts._check_input(x)

        def of_part(x: Tensor, lengths: Tensor | None) -> Tensor:
            return self._probabilities(self._evidence(x, lengths), self._outputs(x, lengths))

        return by_length(of_part, x, lengths)

    def relatedness(self, loader: Iterable[Any], task: int) -> Tensor:
        """Says how like one task each task is, as `[N]`.

        That is the gate's mean error for the one task, divided by its mean error for each.

        Args:
            loader: Held-out batches of that task, as `(x, y)` or `(x, lengths, y)`.
            task: Its index.
        """
        self._check_can_route()
        task = checked_index("task", task, self.task_count)
        errors = [self.gate.errors(x, lengths) for x, lengths, _ in self._batches_of(loader)]
        if not sum(map(len, errors)):
            raise ValueError("loader must yield at least one sample, got none")
        means = torch.cat(errors).mean(0)
        return torch.where(means == means[task], 1, means[task] / means)

    def _answers(
        self,
        x: Tensor,
        lengths: Tensor | None,
        task: int | Tensor | None,
        groups: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The labels, and which of them are real."""
        if task is not None:
            if groups is not None:
                raise ValueError(
                    "groups must be None when task is given: there is nothing to route"
                )
            return by_length(self._answers_of_experts, x, lengths, self._checked_tasks(task, x))

        self._check_can_route()
        gate, are_distinct = self.gate, len({*self._labels}) == len(self._labels)
        if groups is None and not (are_distinct and is_eager()):
            best, columns = self.predict_proba(x, lengths).max(1)
            return self.classes[columns], ~best.isnan()
        if groups is None and not gate.defers_to_one_expert:
            self.experts._check_input(x)
            return by_length(self._answers_by_odds, x, lengths)
        return by_length(self._answers_of_experts, x, lengths, gate.route(x, lengths, groups))

    def _answers_by_odds(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """The same where each label has one output, so that no probabilities need be added up."""
        odds = evidence = self._evidence(x, lengths)
        if not self.gate._overrules_experts(evidence):
            odds = self._log_odds(evidence, self._outputs(x, lengths))
        best, outputs = odds.max(1)
        return torch.cat(self.task_classes).index_select(0, outputs), best.isfinite()

    def _answers_of_experts(
        self, x: Tensor, lengths: Tensor | None, tasks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The same, from the expert that `tasks` names for each sample."""
        experts, parts = self.experts, []
        for task, samples, logits in experts.routed(x, lengths, tasks):
            their_lengths = None if lengths is None else lengths.to(samples.device)[samples]
            labels = getattr(self, f"classes_{task}").index_select(0, logits.argmax(1))
            parts.append((samples, labels, experts._is_sound(logits, x, their_lengths)))
        if len(parts) == 1:  # One expert has answered them all, in order.
            return parts[0][1:]

        labels, has_answer = torch.empty_like(tasks), torch.empty_like(tasks, dtype=torch.bool)
        for samples, *answers in parts:
            labels[samples], has_answer[samples] = answers
        return labels, has_answer

    def _evidence(self, x: Tensor, lengths: Tensor | None, earlier: Tensor | None = None) -> Tensor:
        return self.gate._evidence(x, lengths, self._labels, earlier)

    def _novelty(self, x: Tensor, lengths: Tensor | None, hidden: Collection[int] = ()) -> Tensor:
        """As if these labels were unknown."""
        if isinstance(self.gate, AnalyticGate):
            return self.gate._novelty(x, lengths, self._labels, hidden)
        errors = self.gate.errors(x, lengths)
        if hidden:
            errors = errors[:, self._tasks_beyond(hidden)]
        return errors.masked_fill(errors.isnan(), math.inf).amin(1)

    def _tasks_beyond(self, hidden: Collection[int]) -> list[int]:
        """Those that have some other label."""
        tasks = enumerate(self.task_classes)
        return [task for task, classes in tasks if {*classes.tolist()} - {*hidden}]

    def _outputs(self, x: Tensor, lengths: Tensor | None) -> list[Tensor]:
        """Those of each expert, with NaN where it has diverged."""
        experts = self.experts
        return [experts._sound(logits, x, lengths) for logits in experts.every_output(x, lengths)]

    def _probabilities(self, evidence: Tensor, outputs: list[Tensor]) -> Tensor:
        joint = self._log_odds(evidence, outputs).softmax(1)
        result = joint.new_zeros(joint.shape[0], len({*self._labels})).index_add_(
            1, self._columns(), joint
        )
        return cast(result, self._placement.dtype)

    def _log_odds(self, evidence: Tensor, outputs: list[Tensor]) -> Tensor:
        """Of each output of each expert."""
        experts = [widened(logits).log_softmax(1) for logits in outputs]
        return self.gate._weigh(evidence, experts)

    def _columns(self) -> Tensor:
        """The place among `classes` of each output of each expert."""
        places = {label: place for place, label in enumerate(sorted({*self._labels}))}
        return self._placement.new_tensor([places[own] for own in self._labels], dtype=torch.int64)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_labels" not in state:  # The first release pickled it without them.
            self._labels = [label for own in self.task_classes for label in own.tolist()]

    def _batches_of(self, loader: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor | None, Any]]:
        for batch in loader:
            if not isinstance(batch, (tuple, list)) or len(batch) not in (2, 3):
                found = f"{len(batch)} items" if isinstance(batch, (tuple, list)) else type(batch)
                raise TypeError(f"loader must yield (x, y) or (x, lengths, y), got {found}")
            x = batch[0].to(self._placement.device) if isinstance(batch[0], Tensor) else batch[0]
            yield x, batch[1] if len(batch) == 3 else None, batch[-1]

    def _relabelled(self, loader: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor | None, Tensor]]:
        """Its batches, with each label counted from 0 within the newest task."""
        for x, lengths, y in self._batches_of(loader):
            positions, known = self._positions_of(y, len(x))
            yield x, lengths, positions.masked_fill(~known, -1)

    def _positions_of(self, y: Tensor, batch: int) -> tuple[Tensor, Tensor]:
        """Each label's place among the newest task's classes, and whether it has one."""
        check_per_sample("y", y, batch)
        classes = self.task_classes[-1]
        known, positions = (sent(y, classes.device)[:, None] == classes).max(1)
        if is_eager() and known.is_cpu and not known.all():
            raise ValueError(
                f"y must hold the newest task's classes {classes.tolist()}, got {int(y[~known][0])}"
            )
        return positions, known

    def _add_task(self, labels: list[int]) -> None:
        buffer = torch.tensor(labels, device=self._placement.device)
        self.gate.add_task(self.experts.input_size, self.gate_size, self._placement)
        self.experts.add_task(len(labels))
        self._start_cautiously(self.experts.cells[-1])
        self.register_buffer(f"classes_{self.task_count - 1}", buffer)
        self._labels = [*self._labels, *labels]

    @torch.no_grad()
    def _start_cautiously(self, cell: nn.Module) -> None:
        if isinstance(cell, LMN) and cell.scales is not None:
            cell.w_mm.zero_().diagonal().fill_(_FIRST_GAIN)
            cell.scales[self.experts.input_size : cell.input_size] = _LATERAL_SCALE
            cell.scales[cell.input_size :] = _FEEDBACK_SCALE

    def _checked_tasks(self, task: int | Tensor, x: Tensor) -> Tensor:
        self.experts._check_input(x)
        tasks_in(task, len(x), self.task_count)
        return torch.as_tensor(task).to(x.device, torch.int64).expand(len(x))

    def _check_has_tasks(self) -> None:
        if not self._labels:
            raise RuntimeError("the model has no tasks yet; call add_task first")

    def _check_task_ended(self) -> None:
        if self.gate.awaits_end(self.task_count):
            raise RuntimeError(
                "the analytic gate has not seen the newest task; call end_task(loader) first. "
                "Until then, only predict(..., task=) can answer"
            )

    def _check_can_route(self) -> None:
        self._check_has_tasks()
        self._check_task_ended()

    def _empty_copy(self) -> "GIM":
        return GIM(**self.arguments())

    def _grow_to(self, state: Mapping[str, Any]) -> None:
        while (key := f"classes_{self.task_count}") in state:
            self._add_task(checked_labels("classes", state[key].tolist()))
        keys = [f"classes_{task}" for task in range(self.task_count)]
        if all(key in state for key in keys):
            self._labels = [label for key in keys for label in state[key].tolist()]
        self.gate._grow_to(part_of(state, "gate"))


def without_idle_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With the default for each that would do nothing. Stored models and recipes may set those."""
    idle = {} if arguments["gate"] == "analytic" else {"gate_features": _GATE_FEATURES}
    return {**arguments, **idle, **({} if arguments["cell"] == "lmn" else {"orthogonality": 0.0})}
