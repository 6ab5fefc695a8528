"""Builds ONNX graphs, and fastcl's recurrences within them. A value is known by its name."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

try:
    import onnx
    from onnx import TensorProto, helper
except ImportError as error:
    raise ImportError(
        "export needs an extra; in fastcl's source folder: pip install '.[onnx]'"
    ) from error

FLOAT, DOUBLE, INT32, INT64 = (
    TensorProto.FLOAT,
    TensorProto.DOUBLE,
    TensorProto.INT32,
    TensorProto.INT64,
)
Port = tuple[str, int, list[Any] | None]  # the name, type and shape of an input or output


class Graph:
    """`graph.Add(a, b)` adds that operator. A tensor, list or number becomes a constant."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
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

    def _value(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = torch.as_tensor(value, dtype=torch.float32 if isinstance(value, float) else None)
        self._constants.append(
            onnx.numpy_helper.from_array(np.array(array.numpy(force=True)), self.name())
        )
        return self._constants[-1].name


def serialised(graph: Any, metadata: dict[str, str]) -> bytes:
    opsets = [helper.make_opsetid("", 17)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8, producer_name="fastcl")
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

    def last(self, values: str) -> str:
        return self._g.ReduceSum(self._g.Where(self._is_last, values, 0.0), [1], keepdims=0)


def lmn(g: Graph, steps: Steps, x: str, *weights: Tensor) -> tuple[str, str, str]:
    """As `fastcl.ops.lmn`, with all six weights."""
    w_xh, w_mh, w_hm, w_mm, b_h, b_m = weights
    body, m, projected = g.inner(), g.name(), g.name()
    h = body.Tanh(body.affine(m, w_mh.T, projected))
    new = body.affine(m, w_mm.T, body.affine(h, w_hm.T, b_m))
    ports: list[Port] = [(name, FLOAT, None) for name in (m, projected, new, body.Identity(new), h)]
    start = g.Expand(w_mm.new_zeros(1, len(w_mm)), g.Shape(steps.counts))
    _, memory, hidden = g.Scan(
        start,
        g.affine(x, w_xh.T, b_h),
        outputs=3,
        body=body.finished(ports[:2], ports[2:]),
        num_scan_inputs=1,
        scan_input_axes=[1],
        scan_output_axes=[1, 1],
    )
    return steps.cleaned(memory), steps.cleaned(hidden), steps.last(memory)


def lstm(g: Graph, steps: Steps, x: str, weight: Tensor, *state: str) -> tuple[str, str, str]:
    """The outputs [B, T, H], and the final h and c [1, B, H], for the weight of our `LSTM`."""
    H = weight.shape[1] // 4
    i, f, c, o = weight.split(H, 1)
    w_input, w_hidden, bias = torch.cat([i, o, f, c], 1).split([len(weight) - H - 1, H, 1])
    outputs, h, cell = g.LSTM(
        g.Transpose(x, perm=[1, 0, 2]),
        w_input.T[None],
        w_hidden.T[None],
        torch.cat([bias, torch.zeros_like(bias)], 1),
        g.Cast(steps.lengths, to=INT32),
        *state,
        outputs=3,
        hidden_size=H,
    )
    return steps.cleaned(g.Transpose(g.Squeeze(outputs, [1]), perm=[1, 0, 2])), h, cell
