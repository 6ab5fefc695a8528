"""Hugging Face's `Trainer`, with a strategy's hooks in their right places."""

import contextlib
import itertools
import logging
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

try:
    import accelerate  # noqa: F401  (Trainer would ask for it only once it is built.)
    from transformers import Trainer, TrainerCallback
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, has_length
except ImportError as error:
    raise ImportError(
        "fastcl.huggingface needs transformers and accelerate: pip install 'fastcl[huggingface]'"
    ) from error

from fastcl import _trainer_files as files
from fastcl._devices import Count
from fastcl._model.batches import Batch, Samples, map_leaves
from fastcl._model.sharding import sharding_of
from fastcl._model.wrappers import distributed_wrapper, unwrapped
from fastcl.strategies import Naive, Strategy

_NOTHING_TO_PROTECT = (
    "%s has seen no earlier task, so this one is plain training. To protect what a pretrained "
    "model knows, use GeneratedReplay, or make a little general data the first task: see "
    '"Protecting a pretrained model" in docs/huggingface.md'
)
_told: weakref.WeakSet[Strategy] = weakref.WeakSet()


class ContinualTrainer(Trainer):
    """A `Trainer` for which each `train()` is one task of `strategy`.

    It adds the penalty once per optimizer step, calls `before_step` ahead of the clipping, and ends
    the task on the training data. Checkpoints hold the strategy, and logs have its `penalty`.
    For a subclass of `Trainer`, inherit from both: `class Continual(ContinualTrainer, SFTTrainer)`.

    Args:
        strategy: Built on the same model, after any adapter was added.
        end_task: With False, call `strategy.end_task` yourself, as when a task takes several runs.
        arguments, options: Those of `Trainer`.

    Example:
        >>> import tempfile
        >>> from transformers import AutoModelForSequenceClassification, BertConfig
        >>> from transformers import TrainingArguments
        >>> from fastcl.strategies import EWC
        >>> config = BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1)
        >>> ewc = EWC(AutoModelForSequenceClassification.from_config(config), strength="auto")
        >>> texts = [{"input_ids": [1, 2, word], "labels": word % 2} for word in range(9)]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     args = TrainingArguments(folder, use_cpu=True, disable_tqdm=True)
        ...     trainer = ContinualTrainer(ewc.model, args, train_dataset=texts, strategy=ewc)
        ...     summary = trainer.train()  # doctest: +ELLIPSIS
        {'train_runtime': ...}
        >>> ewc.tasks_done
        1
    """

    def __init__(
        self, *arguments: Any, strategy: Strategy, end_task: bool = True, **options: Any
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise TypeError(f"strategy must be a fastcl strategy, got {type(strategy).__name__}")
        super().__init__(*arguments, **options)
        self.strategy, self._ends_task = strategy, end_task
        model: Any = self.model
        if hasattr(model, "get_base_model") and model.get_base_model() is strategy.model:
            strategy.model = model  # A trainer has added the adapter itself, as TRL's do.
        self._check_supported()
        if self.accelerator.num_processes > 1:
            strategy.process_group = strategy.process_group or dist.group.WORLD
        # `Trainer` leaves the mean over micro-batches to any model that takes keywords, and many
        # ignore that. Their loss would then outweigh the penalty, so we weigh it ourselves.
        self.model_accepts_loss_kwargs &= self._is_loss_scaled
        self._shares: Iterator[Any] = iter(())  # each micro-batch's weight in the loss and penalty
        self._loss_weight: Any = None
        self._penalties: Any = 0  # their sum since the last log
        self._steps = 0
        self._shards_to_load: Path | None = None
        self.add_callback(_Hooks(self._begin, strategy.after_step))

    @property
    def _is_loss_scaled(self) -> bool:
        """Whether `compute_loss` already gives a micro-batch's share of the step's loss."""
        return bool(self.compute_loss_func or getattr(self, "loss_is_scaled_for_ga", False))

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        self._check_supported()
        run = Path(self.args.output_dir or "")
        highest = get_last_checkpoint(run) if run.is_dir() else None
        if resume_from_checkpoint is True and highest:  # With none, `Trainer` raises.
            resume_from_checkpoint = str(files.latest(run) or highest)
        self._shards_to_load = None
        if resume_from_checkpoint not in (None, False, True):
            self._resume(Path(resume_from_checkpoint))
        elif highest and self.args.should_save:
            files.mark_latest(run, "")
        self._penalties, self._steps = 0, 0
        if self.model_wrapped is self.model:  # Else each task would add a layer of autocast.
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        output = super().train(resume_from_checkpoint, *arguments, **options)
        if self._ends_task:
            self.strategy.end_task(self._task_batches())
        return output

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        batches, item_count = super().get_batch_samples(*arguments, **options)
        bound, ranks = self.strategy.bound_model, self.strategy.bound_model.ranks
        with bound.collective():
            counts = [bound.model_loss(batch).label_count(Samples.of(batch)) for batch in batches]
        among_all = _shares(counts, ranks.count(sum(counts)) / ranks.size)
        # A penalty that is no mean over the batch is whole on each rank.
        here = among_all if self.strategy.is_penalty_over_batch else _shares(counts, sum(counts))
        self._shares = zip([share * len(batches) for share in among_all], here, strict=True)
        return batches, item_count

    def compute_loss(self, *arguments: Any, **options: Any) -> Any:
        result, weight = super().compute_loss(*arguments, **options), self._loss_weight
        if weight is None:
            return result
        loss, *outputs = result if isinstance(result, tuple) else [result]
        loss = (loss * weight).where(loss.new_zeros(()) < weight, 0)  # With no label it is NaN.
        return (loss, *outputs) if outputs else loss

    def training_step(
        self, model: nn.Module, inputs: Any, *arguments: Any, **options: Any
    ) -> Tensor:
        # The penalty has a backward pass of its own, so it does not depend on how `Trainer` or a
        # subclass scales its loss. That comes first, since the loss's pass averages over the ranks.
        if getattr(distributed_wrapper(model), "static_graph", False):
            raise ValueError("ContinualTrainer needs ddp_static_graph=False")
        model.train()
        if callable(to_training := getattr(self.optimizer, "train", None)):
            to_training()  # A schedule-free optimizer has swapped other weights in to evaluate.
        weight, share = next(self._shares)
        with self.accelerator.autocast():
            penalty = share * self.strategy.penalty(self._prepare_inputs(inputs))
        if penalty.requires_grad:
            self.accelerator.backward(penalty)
        self._penalties = self._penalties + penalty.detach()

        self._loss_weight = None if self._is_loss_scaled else weight
        try:
            loss = super().training_step(model, inputs, *arguments, **options)
        finally:
            self._loss_weight = None
        if self.accelerator.sync_gradients:
            with self._unscaled():
                self.strategy.before_step()
            self._steps += 1
        return loss

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        """`loss` is the task's alone, and `penalty` is the strategy's mean over the same steps."""
        if "loss" in logs and self._steps:
            mean = self.accelerator.reduce(self._penalties.float(), "mean") / self._steps
            logs["penalty"], self._penalties, self._steps = float(mean), 0, 0
        super().log(logs, *arguments, **options)

    def _save_checkpoint(
        self, model: nn.Module, trial: Any, *arguments: Any, **options: Any
    ) -> None:
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        folder, args = Path(self._get_output_dir(trial), name), self.args
        # Ours comes first, since `Trainer` ends by deleting older checkpoints.
        if not args.save_only_model:
            is_uploaded = args.push_to_hub and "checkpoint" in str(args.hub_strategy).lower()
            if sharding_of(self.strategy.bound_model.module):
                files.save_shards(folder, self.strategy, is_uploaded, args.should_save)
            else:
                files.save_state(
                    folder, args.process_index, self.strategy.state_dict(), is_uploaded
                )
        super()._save_checkpoint(model, trial, *arguments, **options)
        if args.should_save:
            files.mark_latest(folder.parent, name)

    def _begin(self) -> None:
        """By now the model is sharded, if it will be."""
        strategy = self.strategy
        if self._shards_to_load:
            strategy.load_checkpoint(self._shards_to_load)
        if not (strategy.is_protecting or isinstance(strategy, Naive) or strategy in _told):
            _told.add(strategy)
            if self.args.should_log:
                logging.getLogger(__name__).warning(_NOTHING_TO_PROTECT, type(strategy).__name__)

    def _resume(self, folder: Path) -> None:
        shards = files.find_shards(folder)
        state = {} if shards else files.load_state(folder, self.args.process_index)
        if (task := shards[1] if shards else state["tasks_done"]) < self.strategy.tasks_done:
            raise ValueError(
                f"{folder} is from task {task}, and the strategy is at task "
                f"{self.strategy.tasks_done}; give each task its own output_dir"
            )
        if shards:
            self._shards_to_load = shards[0]
        else:
            self.strategy.load_state_dict(state)

    @contextlib.contextmanager
    def _unscaled(self) -> Iterator[None]:
        """Under float16. The scaler unscales only once a step, and the clipping will ask it to."""
        scaler = self.accelerator.scaler
        if scaler is None or not scaler.is_enabled():
            yield
            return
        scale = scaler.scale(torch.ones((), device=self.args.device))
        self._multiply_gradients(1 / scale)
        yield
        self._multiply_gradients(scale)

    def _multiply_gradients(self, factor: Tensor) -> None:
        for parameter in self.strategy.named_parameters().values():
            if parameter.grad is not None:
                parameter.grad.mul_(factor.to(parameter.device))

    def _task_batches(self) -> Any:
        """One more epoch. Ranks need not keep step here, so no sample is repeated to even them."""
        even_batches, self.accelerator.even_batches = self.accelerator.even_batches, False
        try:
            loader = self.get_train_dataloader()
        finally:
            self.accelerator.even_batches = even_batches
        seen = self.state.global_step * self.args.gradient_accumulation_steps
        return _OnCpu(loader, len(loader) if has_length(loader) else seen)  # A stream may not end.

    def _check_supported(self) -> None:
        refusals = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP1; set fsdp_version to 2": self.is_fsdp_enabled and not self.accelerator.is_fsdp2,
            "model_init, which would start each task afresh": self.model_init is not None,
            "an optimizer that steps during backward": any(
                kind in str(self.args.optim).lower() for kind in ("lomo", "layerwise")
            ),
            "two_step": self.strategy.steps_per_batch > 1,
        }
        for feature, is_used in refusals.items():
            if is_used:
                raise ValueError(f"ContinualTrainer does not support {feature}")
        if self.model is None or unwrapped(self.strategy.model) is not unwrapped(self.model):
            raise ValueError(
                "the strategy is of another model than the trainer; build it on the same one, "
                "after get_peft_model, or assign strategy.model"
            )
        changes_loss = self.compute_loss_func is not None or self.label_smoother is not None
        if changes_loss and self.strategy.bound_model.loss.is_default:
            message = (
                "the strategy uses the model's own loss, which knows nothing of compute_loss_func "
                "or label smoothing; pass loss= to the strategy"
            )
            self.strategy.bound_model.warn_once("trainer's loss", message)


def _shares(counts: list[Count], total: Any) -> list[Any]:
    """With no label at all, the micro-batches share alike."""
    is_empty = total == 0
    return [(count + is_empty) / (total + len(counts) * is_empty) for count in counts]


class _Hooks(TrainerCallback):
    def __init__(self, begin: Callable[[], None], after_step: Callable[[], None]) -> None:
        self._begin, self._after_step = begin, after_step

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._begin()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._after_step()


class _OnCpu:
    """The first `count` batches of a loader, so that a memory stays off the GPU."""

    def __init__(self, loader: Any, count: int) -> None:
        self._loader, self._count = loader, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Batch]:
        # Accelerate takes a loader to be in use until it has run out.
        for batch in itertools.islice(
            self._loader, None if has_length(self._loader) else self._count
        ):
            yield map_leaves(lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf, batch)
