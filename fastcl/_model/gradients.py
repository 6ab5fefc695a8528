"""The gradients of many parameters as one vector."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from fastcl._foreach import for_pairs
from fastcl._precision import HALVES, as_real
from fastcl._ranks import ALONE, Ranks


def require_gradients(parameters: Iterable[Tensor]) -> None:
    if all(parameter.grad is None for parameter in parameters):
        raise RuntimeError("no parameter has a gradient; call backward() before before_step()")


class FlatLayout:
    """Lays parameters end to end, in at least float32, on the device of the first.

    A complex weight is two real ones.
    """

    def __init__(self, parameters: Iterable[Tensor], shards: Ranks = ALONE) -> None:
        self.parameters, self.shards = list(parameters), shards
        require_gradients(self.parameters)
        self._real = [as_real(parameter) for parameter in self.parameters]
        self.sizes = [values.numel() for values in self._real]
        self.size = sum(self.sizes)
        self.device = self.parameters[0].device
        is_wide = any(values.dtype == torch.float64 for values in self._real)
        self.dtype = torch.float64 if is_wide else torch.float32

    def empty(self, *leading: int) -> Tensor:
        return torch.empty(*leading, self.size, dtype=self.dtype, device=self.device)

    def current(self) -> Tensor:
        """A copy of every `.grad`, with zeros for those that are None."""
        vector = self.empty()
        self._fill(vector, [parameter.grad for parameter in self.parameters])
        return vector

    def weights(self) -> Tensor:
        """A copy of the parameters' values."""
        vector = self.empty()
        self._fill(vector, self.parameters)
        return vector

    @torch.no_grad()
    def move_by(self, vector: Tensor, generator: torch.Generator) -> None:
        """Adds `vector` to the parameters' values. In half precision that would be rounded away."""
        views = zip(self.parameters, self._views(vector), strict=True)
        pairs = [(as_real(parameter), change.to(parameter.device)) for parameter, change in views]
        for_pairs(torch._foreach_add_, (pair for pair in pairs if pair[0].dtype not in HALVES))
        if halves := [pair for pair in pairs if pair[0].dtype in HALVES]:
            seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
            devices = {weights.device for weights, _ in halves}
            generators = {device: torch.Generator(device).manual_seed(seed) for device in devices}
            for weights, change in halves:
                _round_at_random(weights, change + weights, generators[weights.device])

    def fill_with_gradient(self, vector: Tensor, losses: Iterable[Tensor]) -> None:
        """Writes the gradient of the sum of `losses`, holding one graph at a time."""
        is_first = True
        for loss in losses:
            if loss.requires_grad:  # Otherwise all that this loss used is frozen.
                grads = torch.autograd.grad(loss, self.parameters, allow_unused=True)
                self._fill(vector, grads, add=not is_first)
                is_first = False
        if is_first:
            vector.zero_()

    def add(self, vector: Tensor, grads: Mapping[Tensor, Tensor]) -> None:
        self._fill(vector, [grads.get(parameter) for parameter in self.parameters], add=True)

    @torch.no_grad()
    def _fill(self, vector: Tensor, grads: Sequence[Tensor | None], add: bool = False) -> None:
        pairs = list(zip(self._views(vector), grads, strict=True))
        present = [(target, as_real(grad.to_dense())) for target, grad in pairs if grad is not None]
        if add:
            for_pairs(torch._foreach_add_, ((view, grad.to(self.device)) for view, grad in present))
            return
        if len(present) < len(pairs):
            torch._foreach_zero_([target for target, grad in pairs if grad is None])
        for_pairs(torch._foreach_copy_, present)

    @torch.no_grad()
    def assign(self, vector: Tensor, condition: Tensor | None = None) -> bool:
        """Makes `vector` the gradient, unless `condition` is false. It reads the device once."""
        views = self._views(vector)
        # Even a zero gradient would let momentum and weight decay move an idle parameter.
        idle = [view for p, view in zip(self.parameters, views, strict=True) if p.grad is None]
        flags = [torch.stack(torch._foreach_norm(idle, 1)) != 0] if idle else []
        flags += [] if condition is None else [~condition[None]]
        answers = self.shards.any(torch.cat(flags)).tolist() if flags else []
        if condition is not None and answers.pop():
            return False
        within_range = {
            dtype: self._views(vector.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max))
            for dtype in {parameter.dtype for parameter in self.parameters} & {*HALVES}
        }
        is_reached, pairs = iter(answers), []
        for index, parameter in enumerate(self.parameters):
            values = within_range.get(parameter.dtype, views)[index]
            if parameter.grad is None:
                if not next(is_reached):
                    continue
                parameter.grad = torch.empty_like(parameter)
            if parameter.grad.is_sparse:
                parameter.grad = values.to(parameter).to_sparse(parameter.grad.sparse_dim())
            else:
                pairs.append((as_real(parameter.grad), values))
        for_pairs(torch._foreach_copy_, pairs)
        return True

    def _views(self, vector: Tensor) -> list[Tensor]:
        pieces = zip(vector.split_with_sizes(self.sizes), self._real, strict=True)
        return [piece.view_as(values) for piece, values in pieces]


def _round_at_random(weights: Tensor, exact: Tensor, generator: torch.Generator) -> None:
    """Gives `weights` one of the two values around `exact`, so that they equal it on average."""
    nearest = exact.to(weights.dtype)
    error = exact - nearest
    beyond = nearest.nextafter(torch.where(error > 0, math.inf, -math.inf).to(nearest))
    chance = error / (beyond.to(error) - nearest)
    draws = torch.rand(exact.shape, generator=generator, device=exact.device)
    weights.copy_(torch.where(draws < chance, beyond, nearest))
