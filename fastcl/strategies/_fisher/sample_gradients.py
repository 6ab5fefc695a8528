"""Each sample's gradient for one layer, from its inputs and output gradients over a whole batch.

A `Gradients` stands for a tensor [B, *parameter.shape], which is often too large to build.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._precision import widened
from fastcl.ops._squared_products import add_squared_products, add_squares, fitting_a_tile

_ROW_WISE = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.PReLU, nn.modules.batchnorm._NormBase),
)


@dataclasses.dataclass
class Products:
    """`left[b].T @ right[b]`, from [B, N, rows] and [B, N, columns]."""

    left: Tensor
    right: Tensor

    def of(self, samples: slice) -> Tensor:
        return self.left[samples].mT @ self.right[samples]


@dataclasses.dataclass
class Lookups:
    """`values` [B, N, E], added up in the rows `indices` [B, N] of a table."""

    indices: Tensor
    values: Tensor
    rows: int

    def of(self, samples: slice) -> Tensor:
        values = self.values[samples]
        tables = values.new_zeros(len(values), self.rows, values.shape[2])
        return tables.scatter_add_(1, self.indices[samples, :, None].expand_as(values), values)

    def add_squares(self, total: Tensor, tied: Products | None) -> None:
        """On the rows that were read. Beside a tied a, that is (a + e)^2 - a^2 = e (e + 2a)."""
        for sample, (indices, values) in enumerate(zip(self.indices, self.values, strict=True)):
            rows, places = indices.unique(return_inverse=True)
            sums = values.new_zeros(len(rows), values.shape[1]).index_add_(0, places, values)
            other = 0 if tied is None else tied.left[sample][:, rows].T @ tied.right[sample]
            total.index_add_(0, rows, sums * (sums + 2 * other))
        total.clamp_(min=0)  # The difference may round below zero.


@dataclasses.dataclass
class Sums:
    """Of `values` [B, N, E] over N."""

    values: Tensor

    def of(self, samples: slice) -> Tensor:
        return self.values[samples].sum(1)


@dataclasses.dataclass
class Mapped:
    """By running the layer again under `vmap`."""

    layer: nn.Module
    name: str
    inputs: Tensor
    incoming: Tensor

    def of(self, samples: slice) -> Tensor:
        values = {name: value.detach() for name, value in self.layer.named_parameters()}

        def score(value: Tensor, x: Tensor, incoming: Tensor) -> Tensor:
            output = torch.func.functional_call(self.layer, values | {self.name: value}, (x[None],))
            return (output[0] * incoming).sum()

        each = torch.func.vmap(torch.func.grad(score), (None, 0, 0))
        value = values[self.name]  # Under autocast, the layer's input may have another dtype.
        return widened(each(value, self.inputs[samples].to(value), self.incoming[samples]))


Gradients = Products | Lookups | Sums | Mapped


def known_parameters(layer: nn.Module) -> dict[str, Tensor]:
    """The layer's own trainable ones that `gradients_of` can take."""
    trainable: dict[str, Tensor] = {
        k: v for k, v in layer.named_parameters(recurse=False) if v.requires_grad
    }
    # TorchScript takes no hook, and the formulas here are for real weights.
    if isinstance(layer, torch.jit.ScriptModule) or any(v.is_complex() for v in trainable.values()):
        return {}
    is_lookup = type(layer).forward is nn.Embedding.forward
    if is_lookup and (layer.max_norm is not None or layer.scale_grad_by_freq):
        return {}
    if is_lookup or _is_linear(layer) or _is_transposed_linear(layer):
        # Under pruning or weight normalisation, the weight is computed from other names.
        return {name: value for name, value in trainable.items() if name in ("weight", "bias")}
    is_plain = not (layer._modules or layer._forward_hooks or layer._forward_pre_hooks)
    # Each library has its own class of LayerNorm and RMSNorm.
    is_row_wise = isinstance(layer, _ROW_WISE) or type(layer).__name__.endswith("Norm")
    return trainable if is_plain and is_row_wise else {}


def gradients_of(layer: Any, name: str, inputs: Tensor, incoming: Tensor) -> Gradients:
    """For the parameter `name`. Both tensors have their samples first."""
    if isinstance(layer, nn.Embedding):
        indices, values = inputs.reshape(len(inputs), -1), _by_position(incoming)
        if layer.padding_idx is not None:
            values = values.masked_fill((indices == layer.padding_idx)[..., None], 0)
        return Lookups(indices.long(), values, len(layer.weight))
    if not (_is_linear(layer) or _is_transposed_linear(layer)):
        return Mapped(layer, name, inputs, incoming)
    if name == "bias":
        return Sums(_by_position(incoming))
    factors = _by_position(incoming), _by_position(inputs)
    return Products(*(factors if _is_linear(layer) else factors[::-1]))


def add_squared_sums(total: Tensor, uses: Sequence[Gradients], count: int) -> None:
    """Adds the square of the sum over a parameter's uses, for each of `count` samples."""
    products = [use for use in uses if isinstance(use, Products)]
    lookups = [use for use in uses if isinstance(use, Lookups)]
    if len(products) + len(lookups) < len(uses):
        step = fitting_a_tile(total.numel(), total)
        for start in range(0, count, step):
            first, *others = (use.of(slice(start, start + step)) for use in uses)
            add_squares(total, sum(others, first))
        return
    # Several uses of one kind are one use with more positions.
    tied = None
    if products:
        tied = Products(_joined([p.left for p in products]), _joined([p.right for p in products]))
        add_squared_products(total, tied.left, tied.right)
    if lookups:
        indices = _joined([p.indices for p in lookups])
        values = _joined([p.values for p in lookups])
        Lookups(indices, values, len(total)).add_squares(total, tied)


def _is_linear(layer: nn.Module) -> bool:
    return type(layer).forward is nn.Linear.forward


def _is_transposed_linear(layer: nn.Module) -> bool:
    """GPT-2's, whose weight is [inputs, outputs]."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _by_position(values: Tensor) -> Tensor:
    return widened(values).reshape(len(values), -1, values.shape[-1])


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
