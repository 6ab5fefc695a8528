"""The same models in ONNX Runtime, which packs their weights once, when a session starts.

The layers' graphs are the leanest that give the result: time comes first, and nothing is masked.
"""

import onnxruntime
import torch
from torch.nn.functional import pad

from fastcl._onnx.graph import FLOAT, INT64, Graph, Steps, model_of, serialised
from fastcl.estimators.export import onnx_gim


def lstm(layer, x, state=None):
    """A call that gives the outputs [T, B, H] and the state, from any `state` that is given."""
    g, feeds = Graph(), {"x": x.transpose(0, 1)}
    if state is not None:
        feeds |= {"h": state[0][None], "c": state[1][None]}
    outputs = _lstm(g, layer.weight, *feeds)
    return _session(g, feeds, outputs)


def lmn(layer, x, state=None):
    """The same for an LMN. Its input's product is made once, before a `Scan` over the steps."""
    w_xh, w_mh, w_hm, w_mm, b_h, b_m = layer.weights()
    g, feeds = Graph(), {"x": x.transpose(0, 1)}
    if state is None:
        start = x.new_zeros(len(x), len(w_mm))
    else:
        start, feeds["m"] = "m", state

    body, m, projected = g.inner(), g.name(), g.name()
    h = body.Tanh(body.Gemm(m, w_mh.T, projected))
    new = body.Gemm(h, w_hm.T, body.Gemm(m, w_mm.T, b_m))
    ports = [(name, FLOAT, None) for name in (m, projected, new, body.Identity(new))]
    step = body.finished(ports[:2], ports[2:])
    last, memory = g.Scan(
        start, g.affine("x", w_xh.T, b_h), outputs=2, body=step, num_scan_inputs=1
    )
    return _session(g, feeds, {memory: 3, last: 2})


def scoring(autoencoders, x):
    """A call that gives the errors [B, N]."""
    g, errors = Graph(), []
    zeros = x.new_zeros(x.shape[1], len(x), 1)
    for autoencoder in autoencoders:
        encoder, decoder, readout = autoencoder.weights()
        _, *state = _lstm(g, encoder, "x")
        decoded, *_ = _lstm(g, pad(decoder, (0, 0, 1, 0)), zeros, *state)
        difference = g.Sub(g.affine(g.Squeeze(decoded, [1]), readout[:-1], readout[-1]), "x")
        errors.append(g.ReduceMean(g.Mul(difference, difference), axes=[0, 2]))
    joined = g.Squeeze(g.Concat(*errors, axis=2), [0])
    return _session(g, {"x": x.transpose(0, 1)}, {joined: 2})


def gim(model, x):
    """A call that gives the probabilities [B, C], by the graph that a classifier exports."""
    g, feeds = Graph(), {"x": x, "lengths": torch.full((len(x),), x.shape[1])}
    probabilities, _ = onnx_gim.answers(g, Steps(g, "x", "lengths"), "x", model, ())
    return _session(g, feeds, {probabilities: 2})


def _lstm(g, weight, x, *state):
    """The names of the operator's three results, with their ranks."""
    H = weight.shape[1] // 4
    i, f, c, o = weight.split(H, 1)
    w_input, w_hidden, bias = torch.cat([i, o, f, c], 1).split([len(weight) - H - 1, H, 1])
    weights = w_input.T[None], w_hidden.T[None], pad(bias, (0, 4 * H))
    names = g.LSTM(x, *weights, "", *state, outputs=3, hidden_size=H)
    return dict(zip(names, (4, 3, 3), strict=True))


def _session(g, feeds, ranks):
    inputs = [
        (name, FLOAT if value.is_floating_point() else INT64, list(value.shape))
        for name, value in feeds.items()
    ]
    outputs = [(name, FLOAT, [None] * rank) for name, rank in ranks.items()]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(
        serialised(model_of(g.finished(inputs, outputs)), {}), options
    )
    arrays = {name: value.contiguous().numpy() for name, value in feeds.items()}
    names = list(ranks)
    return lambda: session.run(names, arrays)
