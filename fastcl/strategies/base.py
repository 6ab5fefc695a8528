"""The hooks that every strategy offers to a training loop."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypedDict, TypeVar, cast

import torch
from torch import Tensor, nn

from fastcl._checks import checked_index, checked_integer
from fastcl._devices import kept_random_state
from fastcl._model.adapters import Adapters
from fastcl._model.batch_format import BatchFormat
from fastcl._model.batches import Batch, Forward, copied
from fastcl._model.bound import BoundModel
from fastcl._model.losses import LossFunction
from fastcl._model.outputs import field_of
from fastcl._model.passes import outside_inference_mode
from fastcl._model.sharding import may_be_sharded, sharding_of
from fastcl._model.whole import NO_CUT
from fastcl._model.wrappers import check_supported, unwrapped
from fastcl._precision import as_real, without_autocast
from fastcl.strategies._state import Resumable, is_built_in, overrides
from fastcl.strategies._stepping import (
    OptimizerCheck,
    accelerated_backward,
    follows_gradient,
    searches,
    step_with,
)

_Hook = TypeVar("_Hook", bound=Callable[..., Any])
_HOOKS = "penalty", "before_step", "after_step", "end_task"


class Options(TypedDict, total=False):
    """The type of the keywords that every strategy accepts. `Strategy` describes each."""

    forward: Forward | None
    loss: LossFunction | None
    seed: int | None
    process_group: Any
    batch_dim: int | Literal["none"] | None
    batch_format: BatchFormat | None


def _collective(hook: _Hook, name: str = "") -> _Hook:
    """On a sharded model, the hook sees this rank's shards, and may run any passes."""

    @functools.wraps(hook)
    def run(self: "Strategy", *arguments: Any, **keywords: Any) -> Any:
        if name != "after_step":
            self.bound_model.note_precision(name == "penalty" and torch.is_grad_enabled())
        if not may_be_sharded():
            return hook(self, *arguments, **keywords)
        with self._collective() as sharding:
            if sharding:
                _check_shardable(type(self))
            if self._needs_ranks and name != "penalty":
                self.bound_model.require_known_ranks(type(self).__name__)
            result = hook(self, *arguments, **keywords)
            return (
                sharding.with_gradient_taken(result) if sharding and name == "penalty" else result
            )

    name = name or hook.__name__
    vars(run)["is_collective"] = True
    return cast(_Hook, run)


def _check_shardable(cls: type["Strategy"]) -> None:
    hooks = (getattr(cls, name) for name in (*_HOOKS, "remember_task"))
    if not cls.is_shardable and any(not hook.__module__.startswith("fastcl.") for hook in hooks):
        raise TypeError(
            f"the hooks of {cls.__name__} would see only this rank's shard of each parameter; if "
            "they allow that, set is_shardable = True, as docs/guide/own-method.md explains"
        )


class Strategy(Resumable):
    """A continual-learning method, as hooks around your own optimizer step.

    Call `step` on each batch and `end_task` after each task. A loop with accumulation, clipping or
    a gradient scaler calls the parts of `step` instead: `penalty`, `before_step` and `after_step`.
    Among several processes, or *ranks*, all of those are *collective*, which means that every rank
    must call them together.

    A method of your own overrides any of `penalty`, `before_step`, `after_step`, `remember_task`,
    `get_extra_state` and `set_extra_state`.

    Args:
        model: Any module: also compiled, in `DistributedDataParallel`, or under `fully_shard`.
        forward: `forward(model, batch)` gives the logits. By default a batch is
            `(*inputs, target)`, and this is `model(*inputs)`; or a mapping, and `model(**batch)`.
        loss: `loss(output, batch)` gives the mean loss; by default cross-entropy with the target,
            or for a mapping the model's own loss.
        seed: Of the strategy's own random generator; by default it follows `torch.manual_seed`.
        process_group: The ranks that train together; by default those of the model's wrapper.
            Among several processes, `"alone"` says that a bare module is this one's own.
        batch_dim: The dimension in which a batch's tensors have their samples, or 0 for those with
            too few. By default it is found by trying the model on a few samples. With `"none"`,
            a memory keeps whole batches.
        batch_format: A `BatchFormat` with what you know about the batches, so that no probe runs.

    Attributes:
        tasks_done: The number of finished tasks.
        is_penalty_over_batch: Set this on a subclass whose penalty is a mean over the current
            batch. `ContinualTrainer` then weighs it by the batch's labels, like the loss.
        is_shardable: Set this on a subclass whose hooks are right when each parameter is this
            rank's shard. Until then, it is refused on a sharded model.

    Example:
        >>> class Decay(Strategy):
        ...     def penalty(self, batch):
        ...         return sum(p.square().sum() for p in self.named_parameters().values())
        >>> model, batch = torch.nn.Linear(4, 3), (torch.randn(8, 4), torch.arange(8) % 3)
        >>> Decay(model).step(batch, torch.optim.SGD(model.parameters(), lr=0.1)).shape
        torch.Size([])
    """

    is_penalty_over_batch = False
    is_shardable = False
    _needs_ranks = True
    _penalty_reads_batch = False  # That of a user's own subclass may.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in _HOOKS:
            if not hasattr(hook := getattr(cls, name), "is_collective"):
                setattr(cls, name, _collective(hook, name))

    def __init__(
        self,
        model: nn.Module,
        *,
        forward: Forward | None = None,
        loss: LossFunction | None = None,
        seed: int | None = None,
        process_group: Any = None,
        batch_dim: int | Literal["none"] | None = None,
        batch_format: BatchFormat | None = None,
    ) -> None:
        check_supported(model)
        # Offset, so as not to replay the global generator's stream.
        seed = torch.initial_seed() + 1 if seed is None else checked_integer("seed", seed)
        super().__init__(BoundModel(model, forward, loss, process_group, batch_format), seed)
        if batch_dim is not None:
            dim = batch_dim if batch_dim == NO_CUT else checked_index("batch_dim", batch_dim, 8)
            self.batch_format = BatchFormat(sample_dims=dim)
        reads_batch = self._penalty_reads_batch or not is_built_in(type(self))
        self.bound_model.penalty_reads_batch = reads_batch
        self._optimizer_check = OptimizerCheck(self.bound_model.module)
        self._has_seen_targets = self._is_accumulating = False

    @property
    def model(self) -> nn.Module:
        """The model that it protects. After you wrap the model anew, assign the wrapper here."""
        return self.bound_model.model

    @model.setter
    def model(self, model: nn.Module) -> None:
        check_supported(model)
        if self._holds_shards and not sharding_of(unwrapped(model)):
            raise ValueError(
                "the state is sharded; move it with save_checkpoint and load_checkpoint"
            )
        self.bound_model.bind(model)

    @property
    def process_group(self) -> Any:
        """The ranks that train together, as they were given. Assign a group to change them."""
        return self.bound_model.process_group

    @process_group.setter
    def process_group(self, group: Any) -> None:
        self.bound_model.process_group = group

    @property
    def batch_format(self) -> BatchFormat:
        """What is declared or found, for the latest kind of batch. Assign one to declare more."""
        return self.bound_model.latest_format

    @batch_format.setter
    def batch_format(self, batch_format: BatchFormat) -> None:
        self.bound_model.declare(batch_format)

    @property
    def steps_per_batch(self) -> int:
        """How many optimizer steps one call of `step` takes."""
        return 1

    @property
    def is_protecting(self) -> bool:
        """Whether it knows anything to hold on to. Most methods do only once a task has ended."""
        return self.tasks_done > 0

    @property
    def _has_penalty(self) -> bool:
        return getattr(self.penalty, "__func__", None) is not Strategy.penalty

    def step(self, batch: Batch, optimizer: torch.optim.Optimizer) -> Tensor:
        """Takes one optimizer step, and returns the loss with its penalty, detached.

        It clears the gradients, runs the model and the backward pass, and calls the hooks.

        Args:
            batch: One batch, as your loader yields it.
            optimizer: Any optimizer over the model's parameters.
        """
        if not self._has_penalty:  # Adding zero takes time.
            return self._optimize(lambda: self._batch_loss(batch), optimizer)
        given = self.bound_model.for_penalty(batch)
        return self._optimize(lambda: self._batch_loss(batch) + self.penalty(given), optimizer)

    @_collective
    def penalty(self, batch: Batch) -> Tensor:
        """Gives a 0-d tensor to add to the loss, before the backward pass.

        Args:
            batch: The batch or the micro-batch whose loss it is added to.
        """
        return torch.zeros((), device=self.bound_model.device)

    @_collective
    def before_step(self) -> None:
        """Call this when the gradients are complete and unscaled, and before you clip them."""
        self.bound_model.steps_begun += 1

    @_collective
    def after_step(self) -> None:
        """Call this after the optimizer's step."""

    @_collective
    def end_task(self, loader: Iterable[Batch]) -> None:
        """Ends a task, and records what must be kept of it. If it fails, nothing has changed.

        Args:
            loader: The task's training batches. Each rank passes its own shard, which may be empty.
        """
        generator_state, ranks = self._generator.get_state(), self.bound_model.ranks
        try:
            # From here on all ranks share one stream of draws, however each was seeded.
            drawn = torch.randint(2**31, (), generator=self._generator, device="cpu")
            seed = ranks.gather(int(drawn))[0]
            self._generator.manual_seed(seed)
            rank_generator = torch.Generator().manual_seed(seed + 1 + ranks.rank)
            # A shuffling loader draws from the global generator, which would make the rest of
            # training depend on the strategy.
            device = self.bound_model.device
            with kept_random_state(device), without_autocast(device), outside_inference_mode():
                self._remember(loader, rank_generator)
        except BaseException:
            self._generator.set_state(generator_state)
            raise
        self.tasks_done += 1
        self._adapters = Adapters(self.bound_model.module)

    def remember_task(self, loader: Iterable[Batch]) -> None:
        """Override this to keep what your method needs of a finished task.

        `end_task` calls it before `tasks_done` grows, and puts back the saved state if it raises.
        Autocast is off, except within `run_model`.

        Args:
            loader: What `end_task` was given.
        """

    # What a method may call. These see the module inside any wrapper, as every extra pass should.

    def run_model(self, batch: Batch) -> Any:
        """Gives the model's output, through the strategy's `forward`.

        It runs the module inside any wrapper, in the precision of training.

        Args:
            batch: One batch, as your loader yields it.
        """
        return self.bound_model.call(self.bound_model.forward, copied(batch))

    def scored_outputs(self, batch: Batch) -> Tensor:
        """Gives the output of `run_model` as floats `[B, ...]`, with the samples first.

        Masked logits are NaN, and so are the positions that the loss ignores.

        Args:
            batch: One batch, as your loader yields it.
        """
        return self.bound_model.scored_outputs(batch, type(self).__name__)

    def compute_loss(self, output: Any, batch: Batch) -> Tensor:
        """Gives the mean loss as a 0-d tensor, through the strategy's `loss`.

        Args:
            output: What `run_model` gave.
            batch: The batch that it ran on.
        """
        return self.bound_model.loss_of(output, batch)

    def extra_pass(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the model runs in eval mode, and keeps its buffers and attributes."""
        return self.bound_model.extra_pass()

    def _consolidate(self, loader: Iterable[Batch], generator: torch.Generator) -> None:
        """A built-in method's `remember_task`. It changes nothing until it can no longer fail."""

    def _protected_parameters(self) -> dict[str, Tensor]:
        """For a method that keeps an importance for each weight. A complex one is two."""
        return {name: as_real(value) for name, value in self._unadapted_parameters().items()}

    def _unadapted_parameters(self) -> dict[str, Tensor]:
        """`named_parameters`, unless an adapter has changed what they compute."""
        if self._adapters is not None:
            self._adapters.require_unchanged(self.bound_model.module, type(self).__name__)
        return self.named_parameters()

    def _remember(self, loader: Iterable[Batch], generator: torch.Generator) -> None:
        if not overrides(type(self), "remember_task"):
            self._consolidate(loader, generator)
            return
        if isinstance(loader, Iterator) and overrides(type(self), "_consolidate"):
            loader = list(loader)  # Both hooks read it.
        before = self._whole_state()
        try:
            self._consolidate(loader, generator)
            self.bound_model.ranks.together(lambda: self.remember_task(loader))
        except BaseException:
            self._load_whole_state(before)
            raise

    def _optimize(self, loss_of: Callable[[], Tensor], optimizer: torch.optim.Optimizer) -> Tensor:
        bound, parameters = self.bound_model, list(self.bound_model.module.parameters())
        losses: list[Tensor] = []

        def clear() -> None:
            optimizer.zero_grad()
            for parameter in parameters:  # The optimizer may hold only some of them.
                if parameter.grad is not None:
                    parameter.grad = None

        def evaluate() -> Tensor:
            loss = loss_of()
            if not self._is_accumulating:
                clear()
            if hasattr(optimizer, "gradient_state"):
                self._is_accumulating = not accelerated_backward(loss, optimizer)
            else:
                loss.backward()
            if not self._is_accumulating:
                self.before_step()
                self._optimizer_check.check(bound.module, parameters, optimizer)
                bound.is_repeating = True
            losses.append(loss.detach())
            return losses[-1]

        try:
            bound.step_follows_gradient = follows_gradient(optimizer, parameters)
            bound.optimizer_searches = searches(optimizer)
            if not bound.optimizer_searches or hasattr(optimizer, "gradient_state"):
                evaluate()
            if self._is_accumulating:
                return losses[0]
            step_with(optimizer, evaluate)
        finally:
            bound.is_repeating = bound.step_follows_gradient = bound.optimizer_searches = False
        self.after_step()
        return losses[0]

    def _batch_loss(self, batch: Batch) -> Tensor:
        bound = self.bound_model
        sharding_of(bound.module)  # It refuses what is unsupported, ahead of an obscure error.
        bound.note_precision(is_training=True)
        output = bound.forward(bound.model, batch)
        if may_be_sharded() and bound.takes_model_loss(batch) and field_of(output, "loss") is None:
            with self._collective():
                bound.loss_for(batch)  # Its probe may be due on some ranks alone.
        loss = bound.loss_of(output, batch)
        if not self._has_seen_targets and not bound.takes_model_loss(batch):
            self._has_seen_targets = True
            if warning := bound.loss.warning_for(batch):
                bound.warn_once("loss", warning)
        return loss
