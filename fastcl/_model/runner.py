"""Runs the user's model as its user does, on the ranks that train it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._checks import checked_callable
from fastcl._model.batches import Batch, Collate, Forward, copied
from fastcl._model.defaults import default_forward
from fastcl._model.losses import CrossEntropy, Loss, LossFunction, UserLoss
from fastcl._model.parameters import device_of
from fastcl._model.passes import Mode, extra_pass, start_run
from fastcl._model.precision import Precision
from fastcl._model.sharding import Sharding, Sums, sharding_of
from fastcl._model.wrappers import distributed_wrapper, unwrapped
from fastcl._ranks import ALONE, Ranks, process_count

WORKS_ALONE = "alone"  # as `process_group`


class Runner:
    """A model with its `forward`, its `loss`, its precision and its ranks.

    `model` is as the user gave it. Every extra pass runs `module`, which is inside any wrapper.
    """

    def __init__(
        self,
        model: nn.Module,
        forward: Forward | None,
        loss: LossFunction | None,
        process_group: Any,
    ) -> None:
        self.bind(model)
        if isinstance(process_group, str) and process_group != WORKS_ALONE:
            raise ValueError(f'process_group must be a group or "alone", got {process_group!r}')
        self.process_group = process_group
        self.sharding: Sharding | None = None  # while it is open
        self._is_collective = False
        self.forward: Forward = default_forward
        self.loss: Loss = CrossEntropy()
        self.collate: Collate | None = None  # for a memory that is given none
        # A trainer's own way from a batch to its loss, where that is not the default loss.
        self.trainer_loss: Callable[[nn.Module, Batch], Tensor] | None = None
        self.replays_loss = False  # Whether the method takes the loss of batches that it has read.
        self.penalty_reads_batch = True
        self.fill_in(checked_callable("forward", forward), checked_callable("loss", loss))
        self.precision = Precision()
        self.steps_begun = 0
        # What only those who see the optimizer can know.
        self.optimizer_searches = False  # It evaluates the loss itself, as L-BFGS does.
        self.is_repeating = False  # It evaluates the same step again.
        self.step_follows_gradient = False  # It moves the weights straight down their gradient.
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trainer_loss": None}  # The next trainer lends its own.

    def bind(self, model: nn.Module) -> None:
        self.model, self.module = model, unwrapped(model)

    def fill_in(
        self, forward: Forward | None, loss: LossFunction | None, collate: Collate | None = None
    ) -> None:
        """Replaces the defaults, and keeps what the user has given."""
        if forward is not None and self.forward is default_forward:
            self.forward = forward
        if loss is not None and self.loss.is_default:
            self.loss = UserLoss(loss)
        self.collate = self.collate or collate

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    # Running the model.

    @property
    def device(self) -> torch.device:
        return device_of(self.module)

    def note_precision(self, is_training: bool) -> None:
        self.precision.note(self.module, is_training)

    def extra_pass(self, mode: Mode = "eval") -> contextlib.AbstractContextManager[None]:
        return extra_pass(self.module, mode)

    def for_penalty(self, batch: Batch) -> Batch:
        """The batch as it is now, before the user's own pass can change it in place."""
        return copied(batch) if self.penalty_reads_batch else batch

    def run(self, batch: Batch, forward: Forward | None = None) -> Any:
        """The output on `batch`, which neither sees nor leaves a trace of any other run."""
        start_run()
        return self.call(forward or self.forward, copied(batch))

    def call(self, forward: Forward, batch: Batch) -> Any:
        """Under the precision of training, and with no other care."""
        with self.precision.in_force(self.module):
            output = forward(self.module, batch)
        if not torch.is_grad_enabled():
            torch.clear_autocast_cache()  # Weights that it has cast now would have no gradient.
        return output

    # The ranks.

    @property
    def ranks(self) -> Ranks:
        if self.sharding:
            return self.sharding.ranks
        group = self._group()
        return ALONE if group in (None, WORKS_ALONE) else Ranks(group, self.device)

    @property
    def shards(self) -> Ranks:
        """The ranks that each hold a part of the weights."""
        return self.sharding.ranks if self.sharding else ALONE

    @property
    def replicas(self) -> Ranks:
        """The ranks that hold the same weights."""
        return ALONE if self.sharding else self.ranks

    def require_known_ranks(self, user: str) -> None:
        """A bare module may be one rank's copy or a model of its own, and nothing shows which."""
        if self.sharding or self._group() is not None:
            return
        if (count := process_count()) > 1:
            raise ValueError(
                f"{count} processes are running, and {user} has a bare module; pass the "
                "DistributedDataParallel model, or process_group= for the ranks that share it, or "
                'process_group="alone" if this process works by itself'
            )

    @contextlib.contextmanager
    def collective(self) -> Iterator[Sharding | None]:
        """Opens the model's sharding, and gives it; or None if it has none, or that is open."""
        if self._is_collective:
            yield None
            return
        try:
            self._is_collective, self.sharding = True, sharding_of(self.module)
            with self.sharding.opened() if self.sharding else contextlib.nullcontext():
                yield self.sharding
        finally:
            self._is_collective, self.sharding = False, None

    def collecting(
        self, sums: Sums, squares: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """Within it, a sharded model's gradients are summed over the ranks into `sums`."""
        return (
            self.sharding.collecting(sums, squares) if self.sharding else contextlib.nullcontext()
        )

    def _group(self) -> Any:
        wrapper = distributed_wrapper(self.model)
        is_unnamed = self.process_group in (None, WORKS_ALONE)
        return wrapper.process_group if wrapper and is_unnamed else self.process_group
