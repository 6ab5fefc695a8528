"""Synaptic Intelligence (Zenke, Poole and Ganguli, 2017)."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from fastcl._checks import checked_non_negative, checked_positive
from fastcl._foreach import copies
from fastcl._model.batches import Batch
from fastcl._model.gradients import require_gradients
from fastcl._model.parameters import ByName, cloned, copy_of, following
from fastcl._model.passes import outside_inference_mode
from fastcl._precision import as_real
from fastcl.ops._pull import Term, pull
from fastcl.strategies._quadratic import QuadraticPenalty
from fastcl.strategies.base import Options, Strategy


class SI(Strategy):
    """Penalises `strength * sum Omega (theta - anchor)^2`.

    Each step adds `-g * (change in theta)` to a path sum w, g being the gradient of the task's loss
    alone. At the task's end, `Omega = max(0, Omega + w / (total change^2 + damping))`.

    To keep g pure, `penalty` is detached, and `before_step` adds the penalty's gradient itself.
    `end_task` does not read its loader.

    From "Continual Learning Through Synaptic Intelligence" (Zenke, Poole and Ganguli, 2017).

    Args:
        model: The network to protect.
        strength: Weight of the penalty.
        damping: Bounds the importance of a weight that has hardly moved.
        options: The keywords of `Strategy`, such as `forward`, `loss` and `seed`.

    Example:
        >>> import torch
        >>> model, batch = torch.nn.Linear(4, 3), (torch.randn(8, 4), torch.arange(8) % 3)
        >>> strategy = SI(model, strength=0.5)
        >>> loss = strategy.step(batch, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> strategy.end_task([batch])
        >>> list(strategy.importance)
        ['weight', 'bias']
    """

    def __init__(
        self,
        model: nn.Module,
        strength: float = 1.0,
        damping: float = 0.1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, **options)
        self.strength = checked_non_negative("strength", strength)
        self.damping = checked_positive("damping", damping)
        self._quadratic = QuadraticPenalty({}, {})
        self._path: ByName = {}
        self._start: ByName = {}  # Where each parameter began this task.
        self._open_step: list[tuple[str, Tensor, Tensor, Tensor]] = []

    @property
    def importance(self) -> ByName:
        """Omega by parameter name. Parameters where it is zero are left out."""
        self.named_parameters()  # Follows any renaming.
        return cloned(self._quadratic.importance)

    @torch.no_grad()
    def penalty(self, batch: Batch) -> Tensor:
        parameters = self._protected_parameters()
        value = self._quadratic.value(parameters, self.strength, super().penalty(batch))
        return self.bound_model.shards.total(value)

    @torch.no_grad()
    def before_step(self) -> None:
        super().before_step()
        parameters = self._unadapted_parameters()
        weights = {name: as_real(parameter) for name, parameter in parameters.items()}
        require_gradients(parameters.values())
        penalised = list(self._quadratic.terms(weights)) if self.strength else []
        if not self.bound_model.is_repeating:
            self.after_step()  # in case the loop left it out
            self._open(parameters)
        terms = []
        for name, values, importance, anchor in penalised:
            if not (parameter := parameters[name]).requires_grad:
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            grad = as_real(parameter.grad)
            if grad.is_sparse:
                force = (values - anchor).mul_(importance).to(parameter.dtype)
                grad.add_(force.to_sparse(grad.sparse_dim()), alpha=2 * self.strength)
            else:
                terms.append(Term(values, anchor, importance, grad, grad))
        if terms:
            pull(terms, terms[0].anchor.new_zeros(()), 2 * self.strength)

    def _open(self, parameters: ByName) -> None:
        moving, grads = {}, []
        for name, parameter in parameters.items():
            if parameter.requires_grad and parameter.grad is not None:
                start, values = self._start.get(name), as_real(parameter)
                start = copy_of(values) if start is None else start
                self._start[name] = following(name, start, values, from_current=True)
                moving[name] = values
                grads.append(as_real(parameter.grad.to_dense()))
        before = copies([*moving.values()])
        self._open_step = [*zip(moving, moving.values(), copies(grads), before, strict=True)]

    @outside_inference_mode()
    @torch.no_grad()
    def after_step(self) -> None:
        steps, self._open_step = self._open_step, []
        terms = []
        for name, parameter, grad, before in steps:
            path = following(name, self._path[name], parameter) if name in self._path else None
            terms.append(Term(before, parameter, grad, path, before))
        # What is not finite is an overflow, whose step a scaler has skipped.
        if (
            terms
            and self.bound_model.shards.add_up(pull(terms, terms[0].x.new_zeros(()))).isfinite()
        ):
            self._path.update({name: path for name, _, _, path in steps})

    @torch.no_grad()
    def _consolidate(self, loader: Iterable[Batch], generator: torch.Generator) -> None:
        self.after_step()
        parameters = self._protected_parameters()
        if not self._path:
            message = (
                "SI saw no step of this task, and cannot protect it; train with step(), or call "
                "before_step() and after_step() around the optimizer's own"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        importance = {name: old for name, _, old, _ in self._quadratic.terms(parameters)}
        ends = {}
        for name, parameter in parameters.items():
            if name in importance or name in self._start:
                ends[name] = copy_of(parameter)
            if name in self._path:
                change = ends[name] - following(
                    name, self._start[name], parameter, from_current=True
                )
                gain = following(name, self._path[name], parameter) / (change**2 + self.damping)
                importance[name] = (importance.get(name, 0) + gain).clamp(min=0)
        self._quadratic = QuadraticPenalty.of(importance, ends, self.bound_model.shards)
        self._start, self._path = ends, {}

    def _kept_by_name(self) -> list[dict[str, Any]]:
        return [self._quadratic.importance, self._quadratic.anchor, self._path, self._start]

    def _state(self) -> dict[str, Any]:
        self.after_step()
        return {**self._quadratic.state(), "path": cloned(self._path), "start": cloned(self._start)}

    def _load_state(self, state: Mapping[str, Any]) -> None:
        loaded = QuadraticPenalty.from_state(state), cloned(state["path"]), cloned(state["start"])
        self._quadratic, self._path, self._start = loaded
        self._open_step = []
