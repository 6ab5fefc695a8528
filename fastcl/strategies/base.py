"""The hooks that every strategy offers to a training loop."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from fastcl._batches import Batch, Forward, default_forward, default_loss
from fastcl._checks import checked_integer
from fastcl._model import device_of
from fastcl._precision import without_autocast
from fastcl._ranks import Ranks
from fastcl._wrappers import check_supported, distributed_wrapper, parameters_by_name, unwrapped
from fastcl.strategies._parameters import fits_within

STATE_FORMAT = 1

Loss = Callable[[Any, Batch], Tensor]


class Options(TypedDict, total=False):
    """The keyword arguments of `Strategy`, which every method accepts."""

    forward: Forward | None
    loss: Loss | None
    seed: int | None
    process_group: Any


class Strategy:
    """A continual-learning method, as hooks around the user's own optimizer step.

    Call `step` on each batch and `end_task` after each task. A loop with accumulation, clipping
    or a gradient scaler calls the parts of `step` instead.

    Args:
        model: Any module, also compiled or inside `DistributedDataParallel`. It is not changed.
        forward: `forward(model, batch)` gives the logits. By default a batch is
            `(*inputs, target)`, and this is `model(*inputs)`.
        loss: `loss(output, batch)` gives the mean loss; by default cross-entropy with the target.
        seed: Of the strategy's own random generator; by default it follows `torch.manual_seed`.
        process_group: The ranks that train together; by default those of the model's wrapper.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        forward: Forward | None = None,
        loss: Loss | None = None,
        seed: int | None = None,
        process_group: Any = None,
    ) -> None:
        self.model = model
        self.process_group = process_group
        self.tasks_done = 0
        self._forward = checked_callable("forward", forward) or default_forward
        self._loss = checked_callable("loss", loss) or default_loss
        # Offset, so as not to replay the global generator's own stream.
        seed = torch.initial_seed() + 1 if seed is None else checked_integer("seed", seed)
        self._generator = torch.Generator().manual_seed(seed % 2**64)

    @property
    def model(self) -> nn.Module:
        """Assign the new wrapper here after wrapping the model anew."""
        return self._model

    @model.setter
    def model(self, model: nn.Module) -> None:
        check_supported(model)
        self._model, self._module = model, unwrapped(model)  # Extra passes use the module inside.

    @property
    def _ranks(self) -> Ranks:
        wrapper = distributed_wrapper(self._model)
        return Ranks(self.process_group or (wrapper.process_group if wrapper else None))

    def step(self, batch: Batch, optimizer: torch.optim.Optimizer) -> Tensor:
        """One optimizer step on `batch`. Returns the loss with its penalty, detached."""
        return self._descend(self._batch_loss(batch) + self.penalty(batch), optimizer)

    def penalty(self, batch: Batch) -> Tensor:
        """A 0-d tensor to add to the loss of `batch`."""
        return torch.zeros((), device=device_of(self.model))

    def before_step(self) -> None:
        """Call when the gradients are complete and unscaled, before clipping them. Collective."""

    def after_step(self) -> None:
        """Call after the optimizer's step."""

    def end_task(self, loader: Iterable[Batch]) -> None:
        """Records what must be kept of the task in `loader`. If it fails, nothing has changed.

        Collective: each rank passes its own shard, which may be empty.
        """
        generator_state, ranks = self._generator.get_state(), self._ranks
        try:
            # From here on all ranks share one stream of draws, however each was seeded.
            seed = ranks.gather(int(torch.randint(2**31, (), generator=self._generator)))[0]
            self._generator.manual_seed(seed)
            own_generator = torch.Generator().manual_seed(seed + 1 + ranks.rank)
            # A shuffling loader draws from the global generator, which would make the rest of
            # training depend on the strategy.
            with torch.random.fork_rng(devices=[]), without_autocast(device_of(self.model)):
                self._consolidate(loader, own_generator)
        except BaseException:
            self._generator.set_state(generator_state)
            raise
        self.tasks_done += 1

    def state_dict(self) -> dict[str, Any]:
        """This rank's tensors and plain values, without the model or our own arguments."""
        return {
            "format": STATE_FORMAT,
            "strategy": self._kind(),
            "rank": [self._ranks.rank, self._ranks.size],
            "tasks_done": self.tasks_done,
            "generator": self._generator.get_state(),
            "shapes": {name: list(value.shape) for name, value in self._parameters().items()},
            **self._state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from `state_dict`. If it fails, nothing has changed."""
        self._check_state(state)
        generator = torch.Generator()
        try:
            self._check_rank(*state["rank"])
            self._check_shapes(state["shapes"])
            generator.set_state(state["generator"].cpu())
            tasks_done = checked_integer("tasks_done", state["tasks_done"])
            self._load_state(state)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
            raise ValueError(f"state is damaged: {error!r}") from error
        self._generator, self.tasks_done = generator, tasks_done

    # A method overrides these three. Each must change nothing until it can no longer fail.

    def _consolidate(self, loader: Iterable[Batch], generator: torch.Generator) -> None:
        pass

    def _state(self) -> dict[str, Any]:
        return {}

    def _load_state(self, state: Mapping[str, Any]) -> None:
        pass

    def _descend(self, loss: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
        optimizer.zero_grad()
        self.model.zero_grad()  # The optimizer may hold only some of the parameters.
        loss.backward()
        self.before_step()
        optimizer.step()
        self.after_step()
        return loss.detach()

    def _batch_loss(self, batch: Batch) -> Tensor:
        return self._loss_of(self._forward(self.model, batch), batch)

    def _loss_of(self, output: Any, batch: Batch) -> Tensor:
        loss = self._loss(output, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ValueError(f"loss must return the batch's mean as one tensor value, got {found}")
        return loss.reshape(())

    def _parameters(self) -> dict[str, Tensor]:
        return parameters_by_name(self._module)

    def _classes_last(self, logits: Any) -> Tensor:
        """Cross-entropy has its classes in dimension 1; with any other loss they must be last."""
        if not isinstance(logits, Tensor) or logits.ndim < 2:
            found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(f"{self._kind()} needs forward to return logits [B, C], got {found}")
        return logits.movedim(1, -1) if self._loss is default_loss else logits

    def _kind(self) -> str:
        """The name of our own class, which a user's subclass shares."""
        return next(c.__name__ for c in type(self).__mro__ if c.__module__.startswith("fastcl."))

    def _check_state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not {"format", "strategy"} <= state.keys():
            raise ValueError("state must come from a strategy's state_dict()")
        if state["format"] != STATE_FORMAT:
            raise ValueError(
                f"state has format {state['format']}, and this fastcl reads {STATE_FORMAT}; "
                "upgrade fastcl"
            )
        if state["strategy"] != self._kind():
            raise ValueError(f"state is from {state['strategy']}, not from {self._kind()}")

    def _check_rank(self, rank: int, size: int) -> None:
        if (rank, size) != (self._ranks.rank, self._ranks.size):
            raise ValueError(
                f"state is from rank {rank} of {size}, and this is rank {self._ranks.rank} of "
                f"{self._ranks.size}; save and load one state per rank, with the model wrapped"
            )

    def _check_shapes(self, shapes: Mapping[str, list[int]]) -> None:
        parameters = self._parameters()
        for name, shape in shapes.items():
            if name not in parameters or not fits_within(shape, parameters[name].shape):
                here = list(parameters[name].shape) if name in parameters else "missing"
                raise ValueError(
                    f"state is from another model: {name} was {shape} and is {here} here; "
                    "build the model as it was saved, then load"
                )


def checked_callable(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, got {value!r}")
    return value
