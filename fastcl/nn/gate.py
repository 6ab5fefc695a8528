"""Gates pick a task for a sequence. The paper's asks which autoencoder reconstructs it best."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._checks import check_per_sample
from fastcl._precision import widened
from fastcl.nn._growing import freeze
from fastcl.nn.autoencoder import LSTMAutoencoder
from fastcl.ops._scoring import score

Batches = Iterable[tuple[Tensor, Tensor | None, Tensor]]

_SHARPNESS = 10.0  # From the log of an autoencoder's error to log-odds.


class Gate(nn.Module):
    """What GIM asks of a gate. No result but `loss` has a gradient."""

    name: str  # as `GIM(gate=...)` takes it
    # Whether the likeliest class is always the routed expert's favourite, so later ones can rest.
    defers_to_one_expert = False

    def add_task(self, input_size: int, units: int, like: Tensor) -> None:
        """Makes room for a new task, on the device and in the dtype of `like`."""

    def loss(self, x: Tensor, lengths: Tensor | None = None) -> Tensor | float:
        """What the gate adds to the training loss of the newest task."""
        return 0.0

    def end_task(self, batches: Batches, labels: list[list[int]], process_group: Any) -> None:
        """Is shown the newest task's batches. `labels` has those of every task."""

    def awaits_end(self, task_count: int) -> bool:
        """Whether it cannot route among this many tasks before `end_task`."""
        return False

    def errors(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """How badly each sequence fits each task, [B, N]."""
        raise NotImplementedError

    def route(
        self, x: Tensor, lengths: Tensor | None = None, groups: Tensor | None = None
    ) -> Tensor:
        """Gives the task with the least error, `[B]`. Ties go to the lowest index.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
            groups: An id for each sample, `[B]`. Samples with equal ids share one choice, which is
                made on their summed errors.
        """
        errors = self.errors(x, lengths)
        if groups is not None:
            check_per_sample("groups", groups, len(errors))
            errors = _group_totals(errors, groups.to(errors.device))
        # argmin prefers NaN, so one diverged autoencoder would attract every sample.
        return errors.nan_to_num(math.inf, math.inf).argmin(1)

    def novelty(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Gives the least error, `[B]`, which is high for a sequence from no known task.

        It is infinite for a sequence that holds a NaN.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
        """
        errors = self.errors(x, lengths)
        return errors.masked_fill(errors.isnan(), math.inf).amin(1)

    def _evidence(
        self, x: Tensor, lengths: Tensor | None, labels: Sequence[int], earlier: Any = None
    ) -> Tensor:
        """What `_weigh` needs. `labels` names every output of every expert.

        `earlier` is the evidence for the same batch before the latest tasks.
        """
        raise NotImplementedError

    def _weigh(self, evidence: Tensor, experts: list[Tensor]) -> Tensor:
        """The log-odds of every output of the `experts`, side by side."""
        raise NotImplementedError

    def _overrules_experts(self, evidence: Tensor) -> bool:
        """Whether, for every sample, no expert could move the answer from the largest evidence."""
        return False

    def _grow_to(self, state: Mapping[str, Any]) -> None:
        """Is shown its part of a state before any is loaded, and may refuse it."""


class AutoencoderGate(Gate):
    """One autoencoder per task, all scored in one call. Their widths may differ.

    From "Continual Learning with Gated Incremental Memories for Sequential Data Processing".

    Args:
        autoencoders: Those of the tasks so far, which share one `input_size`.

    Example:
        >>> gate = AutoencoderGate([LSTMAutoencoder(3, 8), LSTMAutoencoder(3, 6)])
        >>> gate.errors(torch.randn(4, 10, 3)).shape
        torch.Size([4, 2])
    """

    name = "autoencoder"
    defers_to_one_expert = True

    def __init__(self, autoencoders: Iterable[LSTMAutoencoder] = ()) -> None:
        super().__init__()
        self.autoencoders = nn.ModuleList()
        for autoencoder in autoencoders:
            self.append(autoencoder)

    def append(self, autoencoder: LSTMAutoencoder) -> None:
        """Adds an autoencoder, as that of the next task.

        Args:
            autoencoder: An `LSTMAutoencoder` with the `input_size` of the others.
        """
        if not isinstance(autoencoder, LSTMAutoencoder):
            raise TypeError(
                f"autoencoders must be LSTMAutoencoder modules, got {type(autoencoder).__name__}"
            )
        if self.autoencoders and autoencoder.input_size != self.autoencoders[0].input_size:
            raise ValueError(
                f"autoencoders must share one input_size, got {self.autoencoders[0].input_size} "
                f"and {autoencoder.input_size}"
            )
        self.autoencoders.append(autoencoder)

    def add_task(self, input_size: int, units: int, like: Tensor) -> None:
        """Freezes the present autoencoders, and adds one."""
        autoencoder = LSTMAutoencoder(input_size, units).to(like).train(self.training)
        freeze(self)
        self.append(autoencoder)

    def loss(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The newest autoencoder's mean error."""
        newest: Any = self.autoencoders[-1]
        return newest.loss(x, lengths)

    def errors(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Gives each autoencoder's mean squared error on each sequence, as `[B, N]`, detached.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
        """
        autoencoders = self.autoencoders
        if not autoencoders:
            raise RuntimeError("the gate has no autoencoders yet")
        return _errors_of(autoencoders, x, lengths)

    def _evidence(
        self, x: Tensor, lengths: Tensor | None, labels: Sequence[int], earlier: Any = None
    ) -> Tensor:
        if earlier is None:
            return self.errors(x, lengths)
        added = list(self.autoencoders)[earlier.shape[1] :]
        return torch.cat([earlier, _errors_of(added, x, lengths)], 1) if added else earlier

    def _weigh(self, evidence: Tensor, experts: list[Tensor]) -> Tensor:
        """Ratios of errors count, not differences, so the inputs' scale does not matter.

        Each expert's favourite gets its task's odds, so the likeliest class is the routed expert's.
        """
        errors = widened(evidence)
        odds = -_SHARPNESS * errors.clamp(min=torch.finfo(errors.dtype).tiny).log()
        # A diverged autoencoder claims nothing. A diverged expert spoils only its own samples.
        odds = odds.masked_fill(odds.isnan(), -math.inf)
        is_routed = odds == odds.amax(1, keepdim=True)
        weighed = []
        for task, routed, expert in zip(
            odds.split(1, 1), is_routed.split(1, 1), experts, strict=True
        ):
            joint = task + expert - expert.amax(1, keepdim=True)
            weighed.append(joint.masked_fill(joint.isnan() & ~routed, -math.inf))
        return torch.cat(weighed, 1)


def _errors_of(autoencoders: Iterable[Any], x: Tensor, lengths: Tensor | None) -> Tensor:
    weights: list[Tensor] = []
    for autoencoder in autoencoders:
        weights += autoencoder.weights()
    return score(x, weights, lengths)


def _group_totals(errors: Tensor, groups: Tensor) -> Tensor:
    """Replaces each row by the sum over its group."""
    _, members = groups.unique(return_inverse=True)
    # A sample that no autoencoder can score has no vote.
    votes = torch.where(errors.isfinite().any(1, keepdim=True), errors, 0)
    votes = votes.to(torch.promote_types(votes.dtype, torch.float32))
    return torch.zeros_like(votes).index_add_(0, members, votes)[members]
