"""Every task's gradient from one pass, for a model that is a chain of dense layers.

A layer's weight gradient is d'x, for inputs x and output gradients d. In such a chain, row i of
both belongs to sample i, so each task's rows give that task's gradient.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn.functional import cross_entropy

from fastcl._model.gradients import FlatLayout

_ELEMENTWISE = {
    f"{name}Backward{variant}"
    for name in ("Relu", "LeakyRelu", "Elu", "Gelu", "Silu", "Tanh", "Sigmoid", "Softplus")
    for variant in (0, 1)
}


class Layer(NamedTuple):
    output: GradientEdge
    input: Tensor
    weight: Tensor
    bias: Tensor | None


def layers_behind(logits: Any, x: Tensor, layout: FlatLayout) -> list[Layer] | None:
    """The layers, if the graph from `x` is such a chain and uses each parameter once."""
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.dtype != layout.dtype:
        return None
    layers: list[Layer] = []
    node: Any = logits.grad_fn
    while node is not None:
        name, sources = type(node).__name__, [source for source, _ in node.next_functions]
        if name in _ELEMENTWISE:
            node = sources[0]
            continue
        if name == "AddmmBackward0" and node._saved_alpha == node._saved_beta == 1:
            bias, (before, transposed), saved = _leaf(sources[0]), sources[1:], "_saved_mat1"
        elif name == "MmBackward0":
            bias, (before, transposed), saved = None, sources, "_saved_self"
        else:
            return None
        is_linear = type(transposed).__name__ == "TBackward0"
        weight = _leaf(transposed.next_functions[0][0]) if is_linear else None
        if weight is None or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        layers.append(Layer(GradientEdge(node, 0), getattr(node, saved), weight, bias))
        node = before

    used = [id(p) for layer in layers for p in (layer.weight, layer.bias) if p is not None]
    if sorted(used) != sorted(map(id, layout.parameters)):
        return None
    first = layers[-1].input
    is_x = first.data_ptr() == x.data_ptr() and first.shape == (len(x), x[0].numel())
    return layers if is_x and not any(p._backward_hooks for p in layout.parameters) else None


def fill_rows(
    rows: Tensor,
    layout: FlatLayout,
    layers: list[Layer],
    logits: Tensor,
    y: Tensor,
    weights: Tensor,
) -> None:
    """Row k becomes `weights[k]` times the gradient of the summed loss on the k-th equal part."""
    losses = cross_entropy(logits, y, reduction="none").view(len(rows), -1).sum(1)
    deltas = torch.autograd.grad(losses @ weights, [layer.output for layer in layers])
    columns = dict(zip(layout.parameters, rows.split_with_sizes(layout.sizes, 1), strict=True))
    with torch.no_grad():
        for layer, delta in zip(layers, deltas, strict=True):
            d, x = (values.unflatten(0, (len(rows), -1)) for values in (delta, layer.input))
            torch.bmm(d.mT, x, out=columns[layer.weight].unflatten(1, layer.weight.shape))
            if layer.bias is not None:
                torch.sum(d, 1, out=columns[layer.bias])


def _leaf(node: Any) -> Tensor | None:
    return getattr(node, "variable", None)
