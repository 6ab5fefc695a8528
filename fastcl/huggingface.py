"""Hugging Face's `Trainer`, with a strategy's hooks in their right places."""

import contextlib
import itertools
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

try:
    import accelerate  # noqa: F401  (Trainer would ask for it only once it is built.)
    from transformers import TrainerCallback
    from transformers.trainer_utils import has_length
except ImportError as error:
    raise ImportError(
        "fastcl.huggingface needs transformers and accelerate; in fastcl's source folder: "
        "pip install '.[huggingface]'"
    ) from error

from fastcl._devices import Count
from fastcl._model.batches import Batch, Samples, map_leaves
from fastcl._model.probes.trials import Trials
from fastcl._model.runner import WORKS_ALONE
from fastcl._model.whole import count_of
from fastcl._model.wrappers import distributed_wrapper, unwrapped
from fastcl._trainer.saving import SavingTrainer, Source
from fastcl._trainer.subclasses import LentLoss, as_trained_on, prepared_once
from fastcl.strategies import Naive, Strategy

__all__ = ["ContinualTrainer"]

_NOTHING_TO_PROTECT = (
    "%s has seen no earlier task, so this one is plain training. To protect what a pretrained "
    "model knows, use GeneratedReplay, or make a little general data the first task: see "
    "docs/guide/language-model.md"
)
_log = logging.getLogger(__name__)
_told: weakref.WeakSet[Strategy] = weakref.WeakSet()


class ContinualTrainer(SavingTrainer):
    """A `Trainer` for which each `train()` is one task of `strategy`.

    It adds the penalty once per optimizer step, calls `before_step` ahead of the clipping, and ends
    the task on the training data. Checkpoints hold the strategy, and logs have its `penalty`.
    `save_model` and the last checkpoint keep the finished task, for the next one to start from.
    For a subclass of `Trainer`, inherit from both: `class Continual(ContinualTrainer, SFTTrainer)`.

    Args:
        strategy: Built on the same model, after any adapter was added.
        end_task: With False, call `strategy.end_task` yourself, as when a task takes several runs.
        start_from: The folder that the model was saved to, whose finished task a new strategy
            takes up. By default it is that of `from_pretrained`, and False takes up none.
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
        self,
        *arguments: Any,
        strategy: Strategy,
        end_task: bool = True,
        start_from: Source = None,
        **options: Any,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise TypeError(f"strategy must be a fastcl strategy, got {type(strategy).__name__}")
        super().__init__(*arguments, strategy=strategy, start_from=start_from, **options)
        self._ends_task = end_task
        model: Any = self.model
        if hasattr(model, "get_base_model") and model.get_base_model() is strategy.model:
            strategy.model = model  # A trainer has added the adapter itself, as TRL's do.
        self._check_supported()
        if self.accelerator.num_processes > 1 and strategy.process_group in (None, WORKS_ALONE):
            strategy.process_group = dist.group.WORLD
        # `Trainer` leaves the mean over micro-batches to any model that takes keywords, and many
        # ignore that. Their loss would then outweigh the penalty, so we weigh it ourselves.
        self.model_accepts_loss_kwargs &= self._is_loss_scaled or self._is_plain
        self._shares: Iterator[Any] = iter(())  # each micro-batch's weight in the loss and penalty
        self._loss_weight: Any = None
        self._penalties: Any = 0  # their sum since the last log
        self._steps = 0
        self._lent_loss = LentLoss(self, strategy.bound_model)
        self.add_callback(_Hooks(self._begin, strategy.after_step))

    @property
    def _is_plain(self) -> bool:
        """With nothing to weigh against the loss, a step is exactly that of `Trainer`."""
        return type(self.strategy) is Naive and "penalty" not in vars(self.strategy)

    @property
    def _is_loss_scaled(self) -> bool:
        """Whether `compute_loss` already gives a micro-batch's share of the step's loss."""
        return bool(self.compute_loss_func or getattr(self, "loss_is_scaled_for_ga", False))

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """Trains one task as `Trainer.train` does, and then ends it.

        Args:
            resume_from_checkpoint: A checkpoint's folder, which restores the strategy too. True
                picks the one that the latest run wrote last.
            arguments, options: The others of `Trainer.train`.
        """
        self._check_supported()
        self._penalties, self._steps = 0, 0
        self._lent_loss = LentLoss(self, self.strategy.bound_model)
        with self._training(resume_from_checkpoint) as checkpoint:
            output = super().train(checkpoint, *arguments, **options)
        if self._ends_task:
            self.strategy.end_task(self._task_batches())
            self._add_finished_task_to_checkpoint()
        return output

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        batches, item_count = super().get_batch_samples(*arguments, **options)
        bound, ranks = self.strategy.bound_model, self.strategy.bound_model.ranks
        is_one_batch = ranks.size == self.args.gradient_accumulation_steps == 1
        if self._is_plain or is_one_batch:  # Nothing is to be weighed.
            self._shares = iter(len(batches) * [(None, 1)])
            return batches, item_count
        with self.accelerator.autocast():
            bound.note_precision(is_training=True)
        with bound.collective():
            counts = [self._label_count(batch) for batch in batches]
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
        if self._is_plain:
            return super().training_step(model, inputs, *arguments, **options)
        # The penalty has a backward pass of its own, so it does not depend on how `Trainer` or a
        # subclass scales its loss. That comes first, since the loss's pass averages over the ranks.
        if getattr(distributed_wrapper(model), "static_graph", False):
            raise ValueError("ContinualTrainer needs ddp_static_graph=False")
        model.train()
        if callable(to_training := getattr(self.optimizer, "train", None)):
            to_training()  # A schedule-free optimizer has swapped other weights in to evaluate.
        weight, share = next(self._shares)
        batch = self._prepare_inputs(inputs)
        with self.accelerator.autocast():
            self._lent_loss.review(batch)
            penalty = share * self.strategy.penalty(batch)
        if penalty.requires_grad:
            self.accelerator.backward(penalty)
        self._penalties = self._penalties + penalty.detach()

        self._loss_weight = None if self._is_loss_scaled else weight
        try:
            with prepared_once(self, inputs, batch):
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

    def _label_count(self, batch: Batch) -> Count:
        """Or that of the samples, for a batch that only a subclass can read."""

        def count() -> Count:
            return self.strategy.bound_model.model_loss(batch).label_count(Samples.of(batch))

        found = Trials().attempt(count) if isinstance(batch, Mapping) else None
        return count_of(batch) if found is None else found

    def _begin(self) -> None:
        """By now the model is sharded, if it will be."""
        strategy = self.strategy
        self._load_shards()
        if not (strategy.is_protecting or isinstance(strategy, Naive) or strategy in _told):
            _told.add(strategy)
            if self.args.should_log:
                _log.warning(_NOTHING_TO_PROTECT, type(strategy).__name__)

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
        count = len(loader) if has_length(loader) else seen  # A stream may not end.
        return _OnCpu(loader, count, partial(as_trained_on, self, self.strategy.bound_model))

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

    def __init__(self, loader: Any, count: int, prepare: Callable[[Any], Batch]) -> None:
        self._loader, self._count, self._prepare = loader, count, prepare

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Batch]:
        # Accelerate takes a loader to be in use until it has run out.
        limit = None if has_length(self._loader) else self._count
        for batch in map(self._prepare, itertools.islice(self._loader, limit)):
            yield map_leaves(lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf, batch)
