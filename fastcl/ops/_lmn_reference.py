"""The reference of the LMN kernels, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastcl.ops._lengths import at_last_step, clean_padding, last_step, real_only

Triple = tuple[Tensor, Tensor, Tensor]


def lmn_reference(
    x: Tensor,
    w_xh: Tensor,
    w_mh: Tensor,
    w_hm: Tensor,
    w_mm: Tensor,
    b_h: Tensor | None,
    b_m: Tensor | None,
    m0: Tensor | None,
    lengths: Tensor | None,
    *_: object,
) -> Triple:
    """`memory`, `hidden` and `last`. Call it outside autocast."""
    real = None
    if lengths is not None:
        x, real = clean_padding(x, lengths)
    m = x.new_zeros(x.shape[0], w_mm.shape[0]) if m0 is None else m0
    from_memory, from_hidden = w_mh.T, w_hm.T

    memories, hiddens = [], []
    for t, projected in enumerate(linear(x.transpose(0, 1), w_xh, b_h).unbind()):
        h = torch.addmm(projected, m, from_memory).tanh()
        m = torch.addmm(linear(m, w_mm, b_m), h, from_hidden)
        if real is not None:
            # Left running, a finished row could overflow, and 0 * inf would spoil the gradients.
            m = torch.where(real[:, t], m, 0)
        memories.append(m)
        hiddens.append(h)

    memory, hidden = torch.stack(memories, 1), torch.stack(hiddens, 1)
    if real is None:
        return memory, hidden, m
    return memory, torch.where(real, hidden, 0), last_step(memory, lengths)


def lmn_deltas(
    grad_memory: Tensor | None,
    grad_hidden: Tensor | None,
    grad_last: Tensor | None,
    hidden: Tensor,
    lengths: Tensor | None,
    w_mh: Tensor,
    w_hm: Tensor,
    w_mm: Tensor,
    *_: object,
) -> Triple:
    """What the backward kernel gives: the gradients at tanh's input, at each memory and at m0."""
    (B, T, H), M = hidden.shape, len(w_mm)
    delta_h, delta_m = hidden.new_zeros(B, T, H), hidden.new_zeros(B, T, M)
    if grad_hidden is not None:
        delta_h += real_only(grad_hidden, lengths)
    if grad_memory is not None:
        delta_m += real_only(grad_memory, lengths)
    if grad_last is not None:
        delta_m += at_last_step(grad_last, lengths, T)

    carried = hidden.new_zeros(B, M)
    for t in reversed(range(T)):
        delta_m[:, t] += carried
        delta_h[:, t] += delta_m[:, t] @ w_hm
        delta_h[:, t] *= 1 - hidden[:, t].square()
        carried = delta_m[:, t] @ w_mm + delta_h[:, t] @ w_mh
    return delta_h, delta_m, carried
