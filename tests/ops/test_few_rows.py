"""Inference on a CPU: the short way to the kernels, and threads that share each step."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_near, ragged, run_python, strided
from op_cases import exact_errors, make_weights, misaligned

import fastcl
from fastcl.nn import LMN, LSTM
from fastcl.ops import _direct, _extension
from fastcl.ops._scoring import score

CELLS = pytest.mark.parametrize("cell", [LSTM, LMN])


@pytest.fixture(autouse=True)
def _native_inference():
    with fastcl.backend("native"), torch.no_grad():
        yield


@pytest.fixture
def general_launches(monkeypatch):
    """The kernels that the general way looks up."""
    names, find = [], _extension._function
    monkeypatch.setattr(_extension, "_function", lambda *a: names.append(a[-1]) or find(*a))
    return names


def exact(layer, x, lengths=None):
    weights = {name: value.double() for name, value in layer.state_dict().items()}
    with fastcl.backend("torch"):
        return torch.func.functional_call(layer, weights, (x.double(), lengths))[0]


@CELLS
@pytest.mark.parametrize("is_ragged", [False, True])
def test_the_short_way_gives_the_bits_of_the_general_one(cell, dtype, is_ragged, general_launches):
    layer, x = cell(3, 20).to(dtype), torch.randn(3, 7, 3, dtype=dtype)
    x, lengths = ragged(x) if is_ragged else (x, None)
    state, launches = layer.advance(x, lengths=lengths)[1], _extension.launch_count
    short = layer.advance(x, state, lengths=lengths)
    assert (general_launches, _extension.launch_count) == ([], launches + 1)
    with torch.enable_grad():
        general = layer.advance(x, state, lengths=lengths)
    assert len(general_launches) == 1
    torch.testing.assert_close(short, general, rtol=0, atol=0)


def test_scoring_takes_the_short_way_whatever_requires_a_gradient(general_launches):
    x, weights = torch.randn(1, 5, 2), make_weights(2, [3, 9], torch.float32)
    with torch.enable_grad():
        errors = score(x, [weight.requires_grad_() for weight in weights])
    assert (general_launches, errors.requires_grad) == ([], False)
    assert_near(errors, exact_errors(x, weights, None))


@CELLS
def test_what_it_does_not_serve_takes_the_general_way(cell):
    layer, (x, lengths) = cell(3, 5), ragged(torch.randn(3, 4, 3))
    expected = layer(x, lengths)[0]
    for inputs in ((strided(x), lengths), (x, strided(lengths)), (x, lengths.int())):
        assert torch.equal(layer(*inputs)[0], expected)
    assert layer(x[:0])[0].shape == (0, 4, 5)


@CELLS
@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse)")
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: (x[..., :2].contiguous(),), ValueError, "x must have shape"),
        (lambda x: (x[0],), ValueError, "x must have shape"),
        (lambda x: (x[:, :0],), ValueError, "T >= 1"),
        (lambda x: (x.double(),), TypeError, "x must be torch.float32"),
        (lambda x: (x.to("meta"),), ValueError, "x must be on cpu"),
        (lambda x: (x.numpy(),), TypeError, "x must be a tensor"),
        (lambda x: (x.to_sparse(),), TypeError, "x must be a dense"),
        (lambda x: (x.to_sparse_csr(),), TypeError, "x must be a dense"),
        (lambda x: (torch.nested.as_nested_tensor([x[0], x[1, :2]]),), TypeError, "dense"),
        (lambda x: (x, torch.tensor([4, 5])), ValueError, "got 5 for sample 1"),
        (lambda x: (x, torch.tensor([0, 4])), ValueError, "got 0 for sample 0"),
        (lambda x: (x, torch.tensor([4])), ValueError, "lengths must have shape"),
        (lambda x: (x, [4, 4]), TypeError, "lengths must be a tensor"),
    ],
)
def test_bad_input_is_named_there(cell, spoil, error, message):
    with pytest.raises(error, match=message):
        cell(3, 5)(*spoil(torch.randn(2, 4, 3)))


@CELLS
def test_a_tensor_whose_memory_was_freed_is_not_read(cell):
    layer, x = cell(3, 5), torch.randn(1, 4, 3)
    weights = (layer.weight, None, 3, 5) if cell is LSTM else (layer.weights(), None)
    x.untyped_storage().resize_(0)
    assert _direct.try_directly(cell.__name__.lower(), x, None, *weights) is None


@CELLS
@pytest.mark.parametrize("T", [1, 40])
def test_a_change_that_torch_does_not_count_is_seen(cell, T):
    layer = LMN(4, 200, stable_memory=True) if cell is LMN else LSTM(4, 200)
    x = torch.randn(1, T, 4)
    state = layer.advance(x)[1]
    for parameter in layer.parameters():
        before = layer.advance(x, state)[0]
        parameter.numpy().flat[parameter.numel() // 2] += 0.5
        after = layer.advance(x, state)[0]
        assert not torch.equal(after, before)
        with fastcl.backend("torch"):
            assert_near(after, layer.advance(x, state)[0], 1e-4)


@CELLS
@pytest.mark.parametrize(
    ("B", "T", "D", "H"), [(1, 1, 9, 201), (1, 101, 300, 24), (1, 50, 5, 256), (5, 21, 40, 333)]
)
def test_any_number_of_threads_gives_the_same_bits(cell, B, T, D, H, set_threads):
    layer, (x, lengths) = cell(D, H), ragged(torch.randn(B, T, D))
    results = []
    for threads in (1, 2, 7):
        set_threads(threads)
        results.append(layer(x, lengths)[0])
    assert_near(results[0], exact(layer, x, lengths), 1e-4)
    assert torch.equal(results[1], results[0])
    assert torch.equal(results[2], results[0])


def test_frame_by_frame_an_lstm_gives_the_bits_of_the_whole():
    """A frame reads the weights in place, and a sequence reads a packed copy."""
    layer, x = LSTM(7, 131), torch.randn(2, 30, 7)
    layer.weight.data = misaligned(layer.weight)
    state, frames = None, []
    for frame in x.split(1, 1):
        output, state = layer.advance(frame.contiguous(), state)
        frames.append(output)
    assert torch.equal(torch.cat(frames, 1), layer(x)[0])


@CELLS
def test_a_nan_stays_in_its_sample_when_threads_share_steps(cell, set_threads):
    set_threads(2)
    x = torch.randn(3, 9, 2)
    x[1, 3] = math.nan
    assert cell(2, 250)(x)[1].isnan().any(1).tolist() == [False, True, False]


def test_many_python_threads_at_once(set_threads):
    set_threads(2)
    layer, inputs = LSTM(4, 150).requires_grad_(False), torch.randn(12, 1, 30, 4)
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda x: layer(x)[0], inputs)]
    assert all(torch.equal(result, layer(x)[0]) for result, x in zip(results, inputs, strict=True))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_threads_that_must_share_one_core_still_finish():
    """If each of these steps waited for every thread's turn on the core, it would take an hour."""
    code = """
import os, torch, fastcl
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
layer, x = fastcl.nn.LSTM(2, 192).requires_grad_(False), torch.randn(1, 100_000, 2)
results = []
for threads in (1, 8):
    torch.set_num_threads(threads)
    results.append(layer(x)[1])
print(torch.equal(*results))
"""
    assert run_python(code).stdout == "True\n"
