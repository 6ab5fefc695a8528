"""The recurrences of `fastcl.ops` as ONNX graphs."""

import torch
from torch import Tensor

from fastcl._onnx.graph import FLOAT, INT32, Graph, Port, Steps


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
