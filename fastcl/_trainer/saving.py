"""Saves a strategy wherever `Trainer` saves its model, and takes it up again."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from torch import nn
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from fastcl._model.sharding import sharding_of
from fastcl._trainer import files
from fastcl.strategies import Naive, Strategy

Source = str | os.PathLike[str] | Literal[False] | None


class SavingTrainer(Trainer):
    """A checkpoint holds the strategy in the middle of its task, and the last one also after it."""

    def __init__(
        self, *arguments: Any, strategy: Strategy, start_from: Source, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self.strategy, self._start_from = strategy, start_from
        self._shards_to_load: Path | None = None  # They must wait until the model is sharded.
        self._checkpoints: dict[int, Path] = {}  # those of this task, by their steps
        self._is_training = False

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the model. Between tasks it also saves the strategy, in the subfolder `_fastcl`.

        Args:
            output_dir: The folder to write. By default it is that of the training arguments.
        """
        folder = Path(output_dir or self.args.output_dir or "")
        super().save_model(output_dir, _internal_call)
        if not self._is_training:
            self._save_finished_task(folder, is_uploaded=False)
        elif self.args.should_save:
            files.remove_finished(folder)

    @contextlib.contextmanager
    def _training(self, resume_from_checkpoint: Any) -> Iterator[Any]:
        """Loads the strategy's state. Gives the checkpoint that `Trainer` is to resume from."""
        run = Path(self.args.output_dir or "")
        highest = get_last_checkpoint(run) if run.is_dir() else None
        if resume_from_checkpoint is True and highest:  # With none, `Trainer` raises.
            resume_from_checkpoint = str(files.latest(run) or highest)
        self._shards_to_load, self._checkpoints = None, {}
        if resume_from_checkpoint not in (None, False, True):
            self._resume(resumed := Path(resume_from_checkpoint))
            if (step := resumed.name.rpartition("-")[2]).isdigit():
                self._checkpoints[int(step)] = resumed
        else:
            self._take_up_finished_task()
            if highest and self.args.should_save:
                files.mark_latest(run, "")
        self._start_from = False  # It serves the first task alone.
        try:
            self._is_training = True
            yield resume_from_checkpoint
        finally:
            self._is_training = False

    def _load_shards(self) -> None:
        if self._shards_to_load:
            self.strategy.load_checkpoint(self._shards_to_load)

    def _add_finished_task_to_checkpoint(self) -> None:
        """To the one that holds the weights on which the task has ended, if there is one."""
        best = self.args.load_best_model_at_end and self.state.best_model_checkpoint
        if folder := Path(best) if best else self._checkpoints.get(self.state.global_step):
            self._save_finished_task(folder, self._uploads_checkpoints)

    def _save_checkpoint(
        self, model: nn.Module, trial: Any, *arguments: Any, **options: Any
    ) -> None:
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        folder, args = Path(self._get_output_dir(trial), name), self.args
        # Ours comes first, since `Trainer` ends by deleting older checkpoints.
        if not args.save_only_model:
            is_uploaded = self._uploads_checkpoints
            if self._is_sharded:
                files.save_shards(folder, self.strategy, is_uploaded, args.should_save)
            else:
                state = self.strategy.state_dict()
                files.save_state(folder, args.process_index, state, is_uploaded)
        super()._save_checkpoint(model, trial, *arguments, **options)
        self._checkpoints[self.state.global_step] = folder
        if args.should_save:
            files.mark_latest(folder.parent, name)

    @property
    def _uploads_checkpoints(self) -> bool:
        return self.args.push_to_hub and "checkpoint" in str(self.args.hub_strategy).lower()

    @property
    def _is_sharded(self) -> bool:
        return sharding_of(self.strategy.bound_model.module) is not None

    def _save_finished_task(self, folder: Path, is_uploaded: bool) -> None:
        if self.strategy.tasks_done and not isinstance(self.strategy, Naive):
            rank = self.args.process_index
            files.save_finished(folder, self.strategy, rank, self._is_sharded, is_uploaded)
        elif self.args.should_save:
            files.remove_finished(folder)

    def _take_up_finished_task(self) -> None:
        """A new strategy goes on from the one that was saved with the model."""
        strategy, given = self.strategy, self._start_from
        source = getattr(self.model, "name_or_path", "") if given is None else given
        is_new = not (strategy.tasks_done or strategy.bound_model.steps_begun)
        if given and not is_new:
            raise ValueError(f"cannot start from {given}, since the strategy has learned already")
        if not source or not is_new or isinstance(strategy, Naive):
            return
        try:
            saved = files.load_finished(Path(source), self.args.process_index)
            if isinstance(saved, dict):
                strategy.load_state_dict(saved)
        except ValueError as error:
            raise ValueError(
                f"{source} holds a finished task that this strategy cannot take up ({error}); "
                "pass start_from=False to leave that task unprotected"
            ) from error
        if given and saved is None:
            raise ValueError(f"cannot start from {given}, which holds no finished task")
        self._shards_to_load = saved if isinstance(saved, Path) else None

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
