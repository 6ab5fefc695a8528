"""Outputs for task-incremental learning, where each sample comes with its task."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._checks import check_dense, check_per_sample, checked_count, checked_labels, tasks_in
from fastcl._devices import sent
from fastcl.nn._growing import GrowingModule


class MultiHeadClassifier(GrowingModule):
    """One linear head per task. Labels count from 0 within each task.

    Only the heads of a batch's own tasks run, so the others get no gradient.

    Args:
        in_features: The width of its input.
        class_counts: The outputs of each head to start with.

    Example:
        >>> MultiHeadClassifier(5, [2, 3])(torch.randn(4, 5), task=1).shape
        torch.Size([4, 3])
    """

    def __init__(self, in_features: int, class_counts: Iterable[int] = ()) -> None:
        super().__init__()
        self.in_features = checked_count("in_features", in_features)
        self.heads = nn.ModuleList()
        for class_count in class_counts:
            self.add_task(class_count)

    def add_task(self, class_count: int) -> None:
        """Adds a head. Give its parameters to the optimizer.

        Args:
            class_count: Its outputs.
        """
        head = nn.Linear(self.in_features, checked_count("class_count", class_count))
        self.heads.append(self._placed(head))

    def forward(self, features: Tensor, task: int | Tensor) -> Tensor:
        """Gives logits `[B, C]`, from each sample's own head.

        C is the size of the widest head in use, and narrower ones are filled with `finfo.min`.

        Args:
            features: The input, `[B, in_features]`.
            task: One index, or one for each sample, `[B]`.
        """
        check_dense("features", features)
        if features.shape[1:] != (self.in_features,):
            shape = list(features.shape)
            raise ValueError(f"features must have shape [B, {self.in_features}], got {shape}")
        if not self.heads:
            raise RuntimeError("the classifier has no heads yet; call add_task first")
        tasks = tasks_in(task, len(features), len(self.heads)) or [0]
        if len(tasks) == 1:
            return self.heads[tasks[0]](features)

        # Each head sees the whole batch, so its input is the embedding of every sample.
        outputs = [self.heads[index](features) for index in tasks]
        width, lowest = max(o.shape[1] for o in outputs), torch.finfo(outputs[0].dtype).min
        padded = [nn.functional.pad(o, (0, width - o.shape[1]), value=lowest) for o in outputs]
        logits = padded[0]
        owners = sent(torch.as_tensor(task), features.device)[:, None]
        for index, output in zip(tasks[1:], padded[1:], strict=True):
            logits = torch.where(owners == index, output, logits)
        return logits

    def _empty_copy(self) -> "MultiHeadClassifier":
        return MultiHeadClassifier(self.in_features)

    def _grow_to(self, state: Mapping[str, Any]) -> None:
        while (key := f"heads.{len(self.heads)}.bias") in state:
            self.add_task(len(state[key]))


class TaskMask(nn.Module):
    """For a single head: sets the logits of other tasks' classes to `finfo.min`.

    Args:
        task_classes: Each task's labels. Tasks may share some.

    Example:
        >>> TaskMask([[0, 1], [2, 3]])(torch.tensor([[9.0, 8, 1, 2]]), task=1).argmax(1).item()
        3
    """

    allowed: Tensor

    def __init__(self, task_classes: Iterable[Iterable[int]]) -> None:
        super().__init__()
        tasks = [checked_labels("each of task_classes", classes) for classes in task_classes]
        if not tasks or min(map(min, tasks)) < 0:
            raise ValueError(f"task_classes must hold some tasks with labels from 0, got {tasks}")
        self._task_classes = tasks
        allowed = torch.empty(len(tasks), max(map(max, tasks)) + 1, dtype=torch.bool)
        self.register_buffer("allowed", allowed, persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Fills in the mask, which no state holds, as after `to_empty`."""
        self.allowed.fill_(False)
        for row, classes in zip(self.allowed, self._task_classes, strict=True):
            row[classes] = True

    def forward(self, logits: Tensor, task: int | Tensor) -> Tensor:
        """Gives the logits, with those of other tasks' classes masked.

        Args:
            logits: Those of the single head, `[B, C]`.
            task: One index, or one for each sample, `[B]`.
        """
        check_dense("logits", logits)
        task_count, class_count = self.allowed.shape
        if logits.ndim != 2 or logits.shape[1] < class_count:
            raise ValueError(
                f"logits must have shape [B, C] with C >= {class_count}, got {list(logits.shape)}"
            )
        if isinstance(task, Tensor) and task.ndim and not task.is_cpu:
            # Reading it would stall the device, so there a bad task makes its sample NaN.
            check_per_sample("task", task, len(logits))
            rows = task.long().clamp(0, task_count - 1)
            logits = logits.masked_fill((rows != task)[:, None], math.nan)
        else:
            tasks_in(task, len(logits), task_count)
            rows = sent(torch.as_tensor(task, device="cpu").long().view(-1), self.allowed.device)
        allowed = self.allowed[rows]
        allowed = nn.functional.pad(allowed, (0, logits.shape[1] - class_count))
        return logits.masked_fill(~allowed, torch.finfo(logits.dtype).min)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_task_classes" not in state:  # Earlier releases pickled only the mask.
            self._task_classes = [row.nonzero()[:, 0].tolist() for row in self.allowed]
