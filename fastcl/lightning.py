"""A PyTorch Lightning callback that runs a strategy's hooks."""

import itertools
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

try:
    from lightning.fabric.utilities.cloud_io import get_filesystem
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.utilities import move_data_to_device
except ImportError as error:
    raise ImportError("fastcl.lightning needs Lightning: pip install lightning") from error

from fastcl._model.sharding import sharding_of
from fastcl._model.wrappers import check_supported, distributed_wrapper
from fastcl.strategies import Strategy
from fastcl.strategies._stepping import searches

__all__ = ["StrategyCallback"]

_FOLDER = "fastcl"  # within a sharded checkpoint


class StrategyCallback(Callback):
    """Makes each `Trainer.fit` one task of `strategy`.

    `training_step` returns the task's loss alone. The callback adds the penalty, runs the hooks
    around each optimizer step, ends the task on the training batches, and joins checkpoints. Those
    that hold the task's last weights are written again once it has ended.

    Args:
        strategy: Built on the model that is fitted.
        end_task: With False, call `strategy.end_task` yourself, as when a task takes several fits.
        start_from: A checkpoint whose strategy to take up, as after `load_from_checkpoint`. With
            `fit(ckpt_path=...)`, it is not needed.

    Example:
        >>> from lightning import LightningModule, Trainer
        >>> from fastcl.strategies import EWC
        >>> class Classifier(torch.nn.Linear, LightningModule):
        ...     def training_step(self, batch, index):
        ...         return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
        ...
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.1)
        >>> ewc = EWC(Classifier(4, 3), strength="auto")
        >>> trainer = Trainer(max_epochs=1, barebones=True, callbacks=[StrategyCallback(ewc)])
        >>> samples = [(torch.randn(4), label) for label in range(3)]
        >>> trainer.fit(ewc.model, torch.utils.data.DataLoader(samples))
        >>> ewc.tasks_done
        1
    """

    def __init__(
        self,
        strategy: Strategy,
        *,
        end_task: bool = True,
        start_from: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise TypeError(f"strategy must be a fastcl strategy, got {type(strategy).__name__}")
        self.strategy = strategy
        self._ends_task = end_task
        self._batch: Any = None
        self._is_stepping = False
        self._start_from = start_from
        self._loaded = None if start_from is None else self._state_in(Path(start_from))
        self._saved_at: dict[Any, int] = {}  # the step of each checkpoint of this fit, by its path

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = trainer.model or pl_module
        check_supported(model)
        if not pl_module.automatic_optimization or self.strategy.steps_per_batch > 1:
            raise ValueError(
                "StrategyCallback takes one automatic optimizer step per batch; for manual "
                "optimization or two_step, call the strategy's hooks in training_step"
            )
        is_fused = any(getattr(o, "_step_supports_amp_scaling", False) for o in trainer.optimizers)
        if is_fused and _scaler(trainer) is not None:
            raise ValueError(
                "Lightning leaves a fused optimizer's gradients scaled; use fused=False"
            )
        if wrapper := distributed_wrapper(model):
            if getattr(trainer.strategy, "_start_method", "popen") != "popen":
                raise ValueError('a spawned process would lose what it learns; use strategy="ddp"')
            self.strategy.process_group = wrapper.process_group
        self._join_checkpoints(trainer)
        # Lightning restores callbacks before it wraps the model, when the ranks are not yet known.
        loaded, self._loaded = self._loaded or {}, None
        if states := loaded.get("ranks"):
            self.strategy.load_state_dict(states[min(trainer.global_rank, len(states) - 1)])
        elif loaded:
            self.strategy.load_checkpoint(
                Path(trainer.ckpt_path or self._start_from or "", _FOLDER)
            )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._batch = self.strategy.bound_model.for_penalty(batch)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        # Lightning has already divided and scaled this loss, and ignores what a hook returns.
        with trainer.precision_plugin.train_step_context():
            penalty = self.strategy.penalty(self._batch) / trainer.accumulate_grad_batches
        scaler = _scaler(trainer)
        loss.add_(penalty if scaler is None else scaler.scale(penalty))

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        # training_step may have skipped its batch.
        if any(parameter.grad is not None for parameter in pl_module.parameters()):
            bound = self.strategy.bound_model
            bound.optimizer_searches = searches(optimizer)
            self.strategy.before_step()
            self._is_stepping = bound.is_repeating = True  # for any further call of its closure

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        bound = self.strategy.bound_model
        bound.optimizer_searches = bound.is_repeating = False
        if self._is_stepping:
            self.strategy.after_step()
        self._batch, self._is_stepping = None, False

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._ends_task:
            return
        self.strategy.end_task(_TrainingBatches(trainer))
        last = [path for path, step in self._saved_at.items() if step == trainer.global_step]
        kept = [path for path in last if get_filesystem(path).exists(path)]
        for path in trainer.strategy.broadcast(kept):
            trainer.save_checkpoint(path)

    def state_dict(self) -> dict[str, Any]:
        """Every rank's state, since only the first writes the checkpoint."""
        if self._loaded:
            return self._loaded
        if self._is_sharded:
            return {"folder": _FOLDER}
        # A pickled GPU tensor would open on its own GPU, from the process that receives it.
        state = move_data_to_device(self.strategy.state_dict(), torch.device("cpu"))
        return {"ranks": self.strategy.bound_model.ranks.gather_on_first(state)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    @property
    def _is_sharded(self) -> bool:
        return sharding_of(self.strategy.bound_model.module) is not None

    def _state_in(self, checkpoint: Path) -> dict[str, Any]:
        if (checkpoint / _FOLDER).is_dir():
            return {"folder": _FOLDER}
        states = torch.load(checkpoint, "cpu", weights_only=True).get("callbacks", {})
        if self.state_key not in states:
            raise ValueError(f"{checkpoint} holds no strategy; it may have the weights alone")
        return states[self.state_key]

    def _join_checkpoints(self, trainer: Trainer) -> None:
        """No hook learns a checkpoint's path. Each rank must write its own shards there."""
        saver: Any = trainer.strategy
        if self._is_sharded and not getattr(saver, "_save_distributed_checkpoint", False):
            raise ValueError(
                "a sharded model needs ModelParallelStrategy, with save_distributed_checkpoint=True"
            )
        self._saved_at = {}
        saver.save_checkpoint = partial(self._save, saver)

    def _save(self, saver: Any, checkpoint: dict[str, Any], filepath: Any, **options: Any) -> None:
        type(saver).save_checkpoint(saver, checkpoint, filepath, **options)
        if "callbacks" in checkpoint:  # It lacks them if it has only the weights.
            self._saved_at[filepath] = checkpoint["global_step"]
            if self._is_sharded:
                self.strategy.save_checkpoint(Path(saver.broadcast(filepath), _FOLDER))


class _TrainingBatches:
    """One more epoch as `training_step` got it: combined, limited, and through the hooks."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def __iter__(self) -> Iterator[Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        # `max_steps` may have ended an epoch that has no end of its own.
        limit = min(trainer.num_training_batches, trainer.fit_loop.total_batch_idx + 1)
        loaders: Any = trainer.fit_loop._combined_loader
        for batch, _, _ in itertools.islice(loaders, int(limit)):
            batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
            # A memory stays off the GPU, as it does with the loader's own batches.
            yield move_data_to_device(trainer.strategy.batch_to_device(batch), torch.device("cpu"))


def _scaler(trainer: Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)
