"""The recurrences under `torch.compile`.

It unrolls loops, and hundreds of steps take many minutes to compile. So each compiled call covers
a few steps.
"""

import torch
from torch.nn.functional import linear


def _chunk(steps):
    return max(size for size in range(1, 11) if steps % size == 0)


def _compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def lmn_training(parameters, x, incoming):
    """A call that gives the parameters' gradients."""
    w_xh, w_mh, w_hm, w_mm, b_h, b_m = parameters
    x, incoming = (value.transpose(0, 1).contiguous() for value in (x, incoming))

    @_compiled
    def advance(m, chunk):
        memories = []
        for projected in chunk.unbind():
            h = torch.addmm(projected, m, w_mh.T).tanh()
            m = torch.addmm(linear(m, w_mm, b_m), h, w_hm.T)
            memories.append(m)
        return m, torch.stack(memories)

    def step():
        m, parts, size = x.new_zeros(x.shape[1], len(b_m)).requires_grad_(), [], _chunk(len(x))
        for chunk in linear(x, w_xh, b_h).split(size):
            m, memories = advance(m, chunk)
            parts.append(memories)
        return torch.autograd.grad(parts, parameters, incoming.split(size))

    return step


def _cell(gates, c):
    i, f, g, o = gates.chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def scoring(stacked_weights, x):
    """A call that gives the errors [B, N], with all autoencoders in each batched product."""
    encoder, decoder, readout = stacked_weights
    (B, T, D), N, H = x.shape, len(decoder), decoder.shape[1] - 1
    chunks = x.transpose(0, 1).contiguous().split(_chunk(T))

    @_compiled
    def encode(h, c, chunk):
        projected = (chunk.flatten(0, 1) @ encoder[:, :D] + encoder[:, -1:]).unflatten(1, (-1, B))
        for own in projected.unbind(1):
            h, c = _cell(own + h @ encoder[:, D:-1], c)
        return h, c

    @_compiled
    def decode(h, c, chunk, total):
        outputs = []
        for _ in range(len(chunk)):
            h, c = _cell(h @ decoder[:, :-1] + decoder[:, -1:], c)
            outputs.append(h)
        decoded = (torch.cat(outputs, 1) @ readout[:, :-1] + readout[:, -1:]).unflatten(1, (-1, B))
        return h, c, total + (decoded - chunk).square().sum((1, 3))

    def errors():
        h, c, total = x.new_zeros(N, B, H), x.new_zeros(N, B, H), x.new_zeros(N, B)
        for chunk in chunks:
            h, c = encode(h, c, chunk)
        for chunk in chunks:
            h, c, total = decode(h, c, chunk, total)
        return total.T / (T * D)

    return errors
