"""Random inputs for the recurrent ops, and their references' answers in float64."""

import math

import torch
from helpers import TOLERANCE, assert_near, padded
from torch.utils._pytree import tree_leaves

import fastcl
from fastcl._precision import at_least_float32
from fastcl.ops import lmn
from fastcl.ops._convolution import GROUP, TAPS, THRESHOLDS
from fastcl.ops._kaf import kaf, kaf_reference
from fastcl.ops._lstm import lstm
from fastcl.ops._scoring import score


def make_lmn_inputs(B, T, D, H, M, dtype=torch.float64, device="cpu"):
    shapes = {"x": (B, T, D), "m0": (B, M), "b_h": (H,), "b_m": (M,)}
    inputs = {name: torch.randn(shape) for name, shape in shapes.items()}
    for name, shape in {"w_xh": (H, D), "w_mh": (H, M), "w_hm": (M, H), "w_mm": (M, M)}.items():
        inputs[name] = torch.randn(shape) * 0.5 / math.sqrt(shape[1])
    return {name: value.to(device, dtype) for name, value in inputs.items()}


def make_lstm_inputs(B, T, D, H, dtype=torch.float64, device="cpu"):
    inputs = {"x": torch.randn(B, T, D), "h0": torch.randn(B, H), "c0": torch.randn(B, H)}
    inputs["weight"] = torch.randn(D + H + 1, 4 * H) / math.sqrt(D + H)
    return {name: value.to(device, dtype) for name, value in inputs.items()}


def flat_lstm(x, weight, h0=None, c0=None, lengths=None):
    outputs, state = lstm(x, weight, lengths, None if h0 is None else (h0, c0))
    return outputs, *state


def results_and_gradients(inputs, lengths, incoming, used=(0, 1, 2), op=lmn):
    leaves = {name: value.detach().requires_grad_() for name, value in inputs.items()}
    results = op(**leaves, lengths=lengths)
    gradients = torch.autograd.grad(
        [results[i] for i in used],
        list(leaves.values()),
        [incoming[i].to(results[i]) for i in used],
        materialize_grads=True,
    )
    return [*results, *gradients]


def assert_lmn_equals_reference(inputs, lengths, *options, **named):
    (B, T, _), (H, M) = inputs["x"].shape, inputs["w_mh"].shape
    _assert_equals_reference(
        lmn, [(B, T, M), (B, T, H), (B, M)], inputs, lengths, *options, **named
    )


def assert_lstm_equals_reference(inputs, lengths, *options, **named):
    (B, T, _), H = inputs["x"].shape, inputs["weight"].shape[1] // 4
    _assert_equals_reference(
        flat_lstm, [(B, T, H), (B, H), (B, H)], inputs, lengths, *options, **named
    )


def _assert_equals_reference(
    op, shapes, inputs, lengths, arrange=lambda tensor: tensor, used=(0, 1, 2), tolerance=None
):
    incoming = [torch.randn(shape).to(inputs["x"]) for shape in shapes]
    if lengths is not None:
        incoming = [padded(grad, lengths) if grad.ndim == 3 else grad for grad in incoming]
    actual = results_and_gradients(
        {name: arrange(value) for name, value in inputs.items()},
        None if lengths is None else arrange(lengths),
        [arrange(grad) for grad in incoming],
        used,
        op,
    )
    with fastcl.backend("torch"):
        exact = {name: value.cpu().double() for name, value in inputs.items()}
        expected = results_and_gradients(exact, _on_cpu(lengths), incoming, used, op)
    dtype = inputs["x"].dtype
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        is_state = op is flat_lstm and index in (1, 2)
        assert ours.dtype == (at_least_float32(dtype) if is_state else dtype)
        assert_near(ours, theirs, tolerance or TOLERANCE[dtype])


def assert_pieces_equal_whole(layer, x, sizes, tolerance=None):
    """Compares the outputs, the last state and every gradient, from a state that is not zero."""
    with torch.no_grad():
        start = layer.advance(torch.randn_like(x[:, :1]))[1]
    leaves = [value.requires_grad_() for value in (x, *tree_leaves(start))]

    state, pieces = start, []
    for piece in x.split(sizes, 1):
        outputs, state = layer.advance(piece, state)
        pieces.append(outputs)
    cut, whole = tree_leaves((torch.cat(pieces, 1), state)), tree_leaves(layer.advance(x, start))

    incoming = [torch.randn_like(result) for result in whole]
    for results in (cut, whole):
        results += torch.autograd.grad(results, [*leaves, *layer.parameters()], incoming)
    for ours, theirs in zip(cut, whole, strict=True):
        assert_near(ours, theirs, tolerance)


def make_weights(D, widths, dtype=torch.float64, device="cpu"):
    shapes = [s for H in widths for s in ((D + H + 1, 4 * H), (H + 1, 4 * H), (H + 1, D))]
    return [(torch.randn(shape) * 2 / math.sqrt(shape[0])).to(device, dtype) for shape in shapes]


def exact_errors(x, weights, lengths):
    with fastcl.backend("torch"):
        exact = [weight.cpu().double() for weight in weights]
        return score(x.cpu().double(), exact, _on_cpu(lengths))


def _on_cpu(lengths):
    return None if lengths is None else lengths.cpu()


def misaligned(tensor):
    """A contiguous copy that starts one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def make_filters(D, groups, dtype=torch.float64):
    """Weights for `pool_convolutions`, with ramps gentle enough to keep rounding small."""
    weight = torch.randn(D + TAPS + 1 + 2 * THRESHOLDS, GROUP * groups, dtype=dtype)
    weight[:D] /= math.sqrt(D * TAPS)
    weight[D + TAPS] = torch.tensor([0, 0.5, math.inf])[torch.randint(3, weight.shape[1:])]
    return weight


def assert_kaf_equals_formula(x, alpha, basis, dim, layout=lambda tensor: tensor):
    incoming, outcomes = torch.randn_like(x), []
    for run, prepare in (
        (lambda x, alpha: kaf(x, alpha, basis, dim), layout),
        (
            lambda x, a: kaf_reference(x.movedim(dim, -1), a, basis).movedim(-1, dim),
            torch.Tensor.double,
        ),
    ):
        leaves = [prepare(own).detach().requires_grad_() for own in (x, alpha)]
        output = run(*leaves)
        outcomes.append([output, *torch.autograd.grad(output, leaves, prepare(incoming))])
    for actual, expected in zip(*outcomes, strict=True):
        assert_near(actual, expected)
