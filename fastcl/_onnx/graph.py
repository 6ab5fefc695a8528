"""Builds ONNX graphs. A value is known by its name."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcl._errors import needing

with needing("onnx", "export"):
    import onnx
    from onnx import TensorProto, helper

FLOAT, DOUBLE, INT32, INT64 = (
    TensorProto.FLOAT,
    TensorProto.DOUBLE,
    TensorProto.INT32,
    TensorProto.INT64,
)
Port = tuple[str, int, list[Any] | None]  # the name, type and shape of an input or output


class Graph:
    """`graph.Add(a, b)` adds that operator. A tensor, list or number becomes a constant."""

    def __init__(self, numbers: Iterator[int] | None = None, *, is_exact: bool = False) -> None:
        """If it `is_exact`, its input is in float64. Otherwise it has no such value."""
        self._is_exact = is_exact
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._numbers = numbers or itertools.count()

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        def add(*inputs: Any, outputs: int | list[str] = 1, **attributes: Any) -> Any:
            names = outputs if isinstance(outputs, list) else [self.name() for _ in range(outputs)]
            self._nodes.append(
                helper.make_node(operator, [*map(self._value, inputs)], names, **attributes)
            )
            return names[0] if len(names) == 1 else names

        return add

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def inner(self) -> "Graph":
        return Graph(self._numbers)

    def finished(self, inputs: list[Port], outputs: list[Port]) -> Any:
        ports = (
            [helper.make_tensor_value_info(*port) for port in own] for own in (inputs, outputs)
        )
        return helper.make_graph(
            self._nodes, self.name(), next(ports), next(ports), self._constants
        )

    def affine(self, x: str, weight: Tensor, bias: Any) -> str:
        """`weight` is [inputs, outputs]."""
        return self.Add(self.MatMul(x, weight), bias)

    def root_mean_square(self, values: str, shares: Any, axis: int) -> str:
        """`shares` add up to 1 along `axis`. The squares cannot overflow, at any size."""
        peak = self.Add(self.ReduceMax(self.Abs(values), axes=[axis]), 1e-35)
        scaled = self.Div(values, peak)
        squares = self.Mul(self.Mul(scaled, scaled), shares)
        return self.Mul(self.Sqrt(self.ReduceSum(squares, [axis])), peak)

    def minus(self, x: str, centre: Tensor) -> str:
        """In float32, with the digits that the graph's input has."""
        if self._is_exact:
            return self.Cast(self.Sub(self.Cast(x, to=DOUBLE), centre), to=FLOAT)
        rounded = centre.float()
        return self.Sub(self.Sub(x, rounded), (centre - rounded).float())

    def standard_scores(self, x: str, centre: Tensor, spread: Tensor) -> str:
        return self.Div(self.minus(x, centre), spread.float())

    def like(self, value: Any, other: str) -> str:
        """`value` in the precision of `other`."""
        return self.CastLike(value, other)

    def _value(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = torch.as_tensor(value, dtype=torch.float32 if isinstance(value, float) else None)
        self._constants.append(
            onnx.numpy_helper.from_array(np.array(array.numpy(force=True)), self.name())
        )
        return self._constants[-1].name


def model_of(graph: Any) -> Any:
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def serialised(model: Any, metadata: dict[str, str]) -> bytes:
    model.producer_name = "fastcl"
    helper.set_model_props(model, metadata)
    onnx.checker.check_model(model)
    return model.SerializeToString()


class Steps:
    """The masks of a padded batch `x` [B, T, D]."""

    def __init__(self, g: Graph, x: str, lengths: str) -> None:
        self.lengths, self.counts = lengths, g.Unsqueeze(g.Cast(lengths, to=FLOAT), [1])  # [B, 1]
        steps = g.Range(0, g.Gather(g.Shape(x), 1), 1)
        self.indices = g.Unsqueeze(g.Cast(steps, to=FLOAT), [1])  # [T, 1]
        ends = g.Unsqueeze(self.counts, [2])
        self.real = g.Less(self.indices, ends)  # [B, T, 1]
        self._is_last = g.Equal(g.Add(self.indices, 1.0), ends)
        self._g = g

    def cleaned(self, values: str) -> str:
        return self._g.Where(self.real, values, 0.0)

    def differences(self, values: str) -> str:
        """From each step to the next, and 0 from the last one on."""
        g = self._g
        differences = g.Sub(g.Pad(values, [0, -1, 0, 0, 1, 0]), values)
        return self.cleaned(g.Where(self._is_last, 0.0, differences))

    def last(self, values: str) -> str:
        return self._g.ReduceSum(self._g.Where(self._is_last, values, 0.0), [1], keepdims=0)
