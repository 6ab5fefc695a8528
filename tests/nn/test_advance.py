"""Layers that carry their state. tests/ops/test_any_shape.py tries cuts from Hypothesis."""

import pytest
import torch
from helpers import assert_near, ragged
from op_cases import assert_pieces_equal_whole
from torch.utils._pytree import tree_leaves, tree_map

from fastcl.nn import LMN, LSTM

CELLS = pytest.mark.parametrize("cell", [LSTM, LMN])


@CELLS
@pytest.mark.parametrize("sizes", [[1] * 6, [2, 4]], ids=str)
def test_pieces_give_the_outputs_and_gradients_of_the_whole(implementation, dtype, cell, sizes):
    layer = cell(3, 9).to(implementation, dtype)
    assert_pieces_equal_whole(layer, torch.randn(2, 6, 3).to(implementation, dtype), sizes)


@CELLS
def test_each_sequence_goes_on_from_its_own_end(backend, cell):
    layer, (first, lengths) = cell(3, 9).to(backend), ragged(torch.randn(3, 5, 3, device=backend))
    second = torch.randn(3, 2, 3, device=backend)
    outputs, _ = layer.advance(second, layer.advance(first, lengths=lengths)[1])
    for b, length in enumerate(lengths):
        whole = torch.cat([first[b, :length], second[b]])
        assert_near(outputs[b], layer(whole[None])[0][0, length:])


@CELLS
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_carries_its_state_in_float32(backend, cell, half):
    layer, x = cell(3, 9).to(backend, half), torch.randn(2, 40, 3).to(backend, half)
    state = None
    for frame in x.split(1, 1):
        outputs, state = layer.advance(frame, state)
    assert outputs.dtype == half
    for ours, whole in zip(tree_leaves(state), tree_leaves(layer.advance(x)[1]), strict=True):
        assert ours.dtype == torch.float32
        assert_near(ours, whole)


@CELLS
def test_the_state_shares_no_memory(backend, cell):
    layer, x = cell(3, 9).to(backend), torch.randn(1, 1, 3, device=backend)
    with torch.no_grad():
        outputs, state = layer.advance(x)
        kept = tree_map(torch.clone, state)
        outputs.zero_()
        layer.advance(x, state)
    torch.testing.assert_close(state, kept, rtol=0, atol=0)


@CELLS
def test_compiles(backend, cell):
    torch.compiler.reset()
    layer, x = cell(3, 9).to(backend), torch.randn(2, 4, 3, device=backend)
    with torch.no_grad():
        state = layer.advance(x)[1]
        compiled = torch.compile(layer.advance, backend="aot_eager")
        torch.testing.assert_close(compiled(x, state), layer.advance(x, state))


@CELLS
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda part: part[:1], ValueError, r"state.* must have shape \[2, 9\].* got \[1, 9\]"),
        (lambda part: part[None], ValueError, r"state.* got \[1, 2, 9\]"),
        (lambda part: part.double(), TypeError, "state.* must be torch.float32"),
        (lambda part: part.to("meta"), ValueError, "state.* must be on cpu"),
        (lambda part: part.numpy(), TypeError, "state.* must be a tensor"),
    ],
)
@torch.no_grad()
def test_a_bad_state_is_named(cell, spoil, error, message):
    layer, x = cell(3, 9), torch.randn(2, 4, 3)
    with pytest.raises(error, match=message):
        layer.advance(x, tree_map(spoil, layer.advance(x)[1]))


def test_the_other_layers_state_is_refused():
    x, part = torch.randn(2, 4, 3), torch.zeros(2, 9)
    with pytest.raises(TypeError, match=r"state must be the pair \(h, c\) .* got Tensor"):
        LSTM(3, 9).advance(x, part)
    with pytest.raises(TypeError, match="state must be a tensor, got tuple"):
        LMN(3, 9).advance(x, (part, part))
