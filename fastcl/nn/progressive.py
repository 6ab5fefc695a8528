"""A recurrent network that adds one module per task: the paper's A-LMN and A-LSTM."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._checks import (
    check_choice,
    check_sequences,
    checked_count,
    checked_index,
    count_or_none,
)
from fastcl._devices import sent
from fastcl._precision import widened
from fastcl.nn._by_length import by_length
from fastcl.nn._growing import GrowingModule, freeze
from fastcl.nn.lmn import LMN
from fastcl.nn.lstm import LSTM
from fastcl.ops._lengths import checked_lengths, real_steps

_LARGEST_PER_STEP = 1e4


class ProgressiveRNN(GrowingModule):
    """A stack of recurrent modules, each with its own head, of which only the newest learns.

    At every step, module j reads the input and the state of module j - 1: its memory and hidden
    units for `cell="lmn"`, its output for `cell="lstm"`.

    From "Continual Learning with Gated Incremental Memories for Sequential Data Processing".

    Args:
        input_size: Features per step.
        hidden_size: Units of each module.
        cell: `"lmn"` or `"lstm"`.
        memory_size: Memory units of each LMN; `hidden_size` by default.
        stable_memory: Keeps each LMN's memory from exploding. False gives the paper's form.

    Example:
        >>> stack = ProgressiveRNN(3, 8)
        >>> stack.add_task(2)
        >>> stack.add_task(5)
        >>> stack(torch.randn(4, 10, 3), task=0).shape
        torch.Size([4, 2])
    """

    stable_memory = True  # for the new modules of a stack that was pickled without it

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        cell: str = "lmn",
        memory_size: int | None = None,
        *,
        stable_memory: bool = True,
    ) -> None:
        super().__init__()
        check_choice("cell", cell, ("lmn", "lstm"))
        if cell == "lstm" and memory_size is not None:
            raise ValueError(f'memory_size must be None with cell="lstm", got {memory_size!r}')
        if cell == "lstm" and not stable_memory:
            raise ValueError('stable_memory=False applies to cell="lmn" alone')
        self.input_size = checked_count("input_size", input_size)
        self.hidden_size = checked_count("hidden_size", hidden_size)
        self.memory_size = count_or_none("memory_size", memory_size)
        self.cell, self.stable_memory = cell, stable_memory
        self.cells = nn.ModuleList()
        self.heads = nn.ModuleList()

    @property
    def task_count(self) -> int:
        """The number of modules."""
        return len(self.cells)

    def add_task(self, output_size: int) -> None:
        """Freezes the present modules, and adds one.

        Args:
            output_size: The outputs of its head.
        """
        output_size = checked_count("output_size", output_size)
        D, H = self.input_size, self.hidden_size
        cell: nn.Module
        if self.cell == "lmn":
            width = self.memory_size or H
            cell = LMN(
                D + width + H if self.cells else D, H, width, stable_memory=self.stable_memory
            )
            self._start_input_weights(cell)
        else:
            width = H
            cell = LSTM(D + H if self.cells else D, H)
        cell, head = self._placed(cell), self._placed(nn.Linear(width, output_size))
        freeze(self)
        self.cells.append(cell)
        self.heads.append(head)

    def reset_parameters(self) -> None:
        """Redoes its part of each LMN's start. Reset the modules first, as `Module.apply` does."""
        for cell in self.cells:
            if isinstance(cell, LMN):
                self._start_input_weights(cell)

    def forward(
        self,
        x: Tensor,
        lengths: Tensor | None = None,
        task: int | None = None,
        *,
        per_step: bool = False,
    ) -> Tensor:
        """Gives the outputs of one module at each sequence's end, `[B, C]`.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
            task: The index of that module. By default it is the newest.
            per_step: Whether to give those of every step, `[B, T, C]`, with zeros past each end.
        """
        self._check_input(x)
        task = self.task_count - 1 if task is None else checked_index("task", task, self.task_count)
        if not per_step:
            return self.heads[task](by_length(lambda *own: self._run_to(task, *own)[1], x, lengths))
        outputs = self.heads[task](self._run_to(task, x, lengths)[0][0])
        lengths = checked_lengths(lengths, x)
        return (
            outputs if lengths is None else torch.where(real_steps(lengths, x.shape[1]), outputs, 0)
        )

    def every_output(self, x: Tensor, lengths: Tensor | None = None) -> list[Tensor]:
        """Gives what `forward` gives for each task in turn, from one pass through the stack.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
        """
        self._check_input(x)
        lateral: list[Tensor] = []
        outputs = []
        for index, head in enumerate(self.heads):
            lateral, last = self._run_cell(index, x, lateral, lengths)
            outputs.append(head(last))
        return outputs

    def routed(
        self, x: Tensor, lengths: Tensor | None, tasks: Tensor
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Runs each sample up to its own module, `tasks` [B], and no further.

        Yields each task in use, the indices of its samples, and their outputs.
        """
        self._check_input(x)
        lengths = checked_lengths(lengths, x)
        samples = torch.arange(x.shape[0], device=x.device)
        in_use = {*tasks.tolist()}
        lateral: list[Tensor] = []
        for task, head in enumerate(self.heads):
            if not in_use:
                return
            lateral, last = self._run_cell(task, x, lateral, lengths)
            if in_use == {task}:
                yield task, samples, head(last)
            elif task in in_use:
                done = tasks[samples] == task
                yield task, samples[done], head(last[done])
                samples, x, *lateral = (tensor[~done] for tensor in (samples, x, *lateral))
                lengths = None if lengths is None else lengths[~done]
            in_use.discard(task)

    def orthogonality_penalty(self) -> Tensor:
        """Gives `LMN.orthogonality_penalty` of the newest module, or zero for LSTM cells."""
        newest: Any = self.cells[-1] if self.cells else None
        return self._placement.new_zeros(()) if newest is None else newest.orthogonality_penalty()

    def _start_input_weights(self, cell: LMN) -> None:
        """The input keeps its own scale, however many lateral features stand beside it."""
        D = self.input_size
        nn.init.uniform_(cell.w_xh[:, :D], -(D**-0.5), D**-0.5)

    def _check_input(self, x: Tensor) -> None:
        if not self.cells:
            raise RuntimeError("the model has no tasks yet; call add_task first")
        check_sequences(x, self.input_size, self._placement)

    def _run_to(self, task: int, x: Tensor, lengths: Tensor | None) -> tuple[list[Tensor], Tensor]:
        lateral: list[Tensor] = []
        for index in range(task + 1):
            lateral, last = self._run_cell(index, x, lateral, lengths)
        return lateral, last

    def _sound(self, logits: Tensor, x: Tensor, lengths: Tensor | None) -> Tensor:
        """With NaN throughout the rows of samples on which a module has diverged."""
        return logits.where(self._is_sound(logits, x, lengths).unsqueeze(1), math.nan)

    def _is_sound(self, logits: Tensor, x: Tensor, lengths: Tensor | None) -> Tensor:
        """A stable memory grows no faster than the steps, since each adds a bounded amount."""
        steps = x.shape[1] if lengths is None else sent(lengths, x.device).float()
        limit = _LARGEST_PER_STEP * steps if self.cell == "lmn" else torch.finfo(logits.dtype).max
        return widened(logits).abs().amax(1) <= limit

    def _run_cell(
        self, index: int, x: Tensor, lateral: list[Tensor], lengths: Tensor | None
    ) -> tuple[list[Tensor], Tensor]:
        """What the next module reads, led by what the head reads, and the final state."""
        cell: Any = self.cells[index]
        *states, last = cell.states(torch.cat([x, *lateral], 2) if lateral else x, lengths)
        return states, last

    def _empty_copy(self) -> "ProgressiveRNN":
        return ProgressiveRNN(self.input_size, self.hidden_size, self.cell, self.memory_size)

    def _grow_to(self, state: Mapping[str, Any]) -> None:
        while (key := f"heads.{self.task_count}.bias") in state:
            self.add_task(len(state[key]))
