import pytest
import torch
from helpers import assert_near, ragged
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fastcl.nn import LSTM


def test_equals_torch_on_packed_sequences(dtype):
    ours, theirs = LSTM(3, 5).to(dtype), nn.LSTM(3, 5, batch_first=True).to(dtype)
    w_input, w_hidden, b_input, b_hidden = theirs.all_weights[0]
    ours.weight.data = torch.cat([w_input.T, w_hidden.T, (b_input + b_hidden)[None]]).detach()
    x, lengths = ragged(torch.randn(4, 6, 3, dtype=dtype))

    outputs, last = ours(x, lengths)
    packed, (h, _) = theirs(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
    expected = pad_packed_sequence(packed, batch_first=True)[0]
    assert_near(outputs, expected)
    assert_near(last, h[0])

    (outputs.square().sum() + last.sum()).backward()
    (expected.square().sum() + h.sum()).backward()
    assert_near(ours.weight.grad, torch.cat([w_input.grad.T, w_hidden.grad.T, b_input.grad[None]]))


@pytest.mark.parametrize("bias", [True, False])
def test_from_torch_goes_on_from_torchs_state(backend, dtype, bias):
    theirs = nn.LSTM(3, 5, bias=bias).to(backend, dtype)
    random_state = torch.get_rng_state()
    ours = LSTM.from_torch(theirs)
    assert torch.equal(torch.get_rng_state(), random_state)

    x, (h, c) = torch.randn(6, 2, 3).to(ours.weight), torch.randn(2, 1, 2, 5).to(ours.weight)
    expected, last = theirs(x, (h, c))
    for parameter in theirs.parameters():
        parameter.data.zero_()  # The copy shares nothing.
    outputs, state = ours.advance(x.transpose(0, 1), (h[0], c[0]))
    assert_near(outputs, expected.transpose(0, 1))
    assert_near(torch.stack(state), torch.cat(last))


def test_from_torch_keeps_a_frozen_layer_frozen():
    assert LSTM.from_torch(nn.LSTM(3, 5)).weight.requires_grad
    frozen = LSTM.from_torch(nn.LSTM(3, 5).requires_grad_(False).eval())
    assert (frozen.weight.requires_grad, frozen.training) == (False, False)


@pytest.mark.parametrize(
    ("module", "error"),
    [
        (nn.LSTM(3, 5, 2), ValueError),
        (nn.LSTM(3, 5, bidirectional=True), ValueError),
        (nn.LSTM(3, 5, proj_size=2), ValueError),
        (nn.GRU(3, 5), TypeError),
    ],
)
def test_from_torch_names_what_it_cannot_copy(module, error):
    with pytest.raises(error, match=r"lstm must (have one layer|be an nn\.LSTM)"):
        LSTM.from_torch(module)
