import pytest
import torch
from helpers import assert_near, ragged, strided
from op_cases import assert_lstm_equals_reference, flat_lstm, make_lstm_inputs

import fastcl

SHAPES = [(1, 1, 1, 1), (2, 3, 0, 5), (3, 5, 4, 8), (7, 4, 9, 17), (5, 3, 3, 33), (50, 3, 2, 7)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_ragged", [False, True])
def test_equals_reference(kernel, dtype, shape, is_ragged):
    inputs, lengths = make_lstm_inputs(*shape, dtype, kernel), None
    if is_ragged:
        inputs["x"], lengths = ragged(inputs["x"])
        lengths = lengths.to(kernel)
    assert_lstm_equals_reference(inputs, lengths)


@pytest.mark.parametrize("used", [(0,), (1,), (2,)])
def test_any_one_result_from_a_zero_state_with_odd_strides(kernel, used):
    inputs = make_lstm_inputs(4, 5, 3, 9, device=kernel)
    x, lengths = ragged(inputs["x"])
    assert_lstm_equals_reference(
        {"x": x, "weight": inputs["weight"]}, lengths.to(kernel), strided, used
    )


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_many_blocks_of_steps(backend, set_threads, threads):
    set_threads(threads)
    inputs = make_lstm_inputs(9, 131, 5, 20, device=backend)
    inputs["x"], lengths = ragged(inputs["x"])
    assert_lstm_equals_reference(inputs, lengths.to(backend))


def test_gradcheck(backend):
    v = {k: t.requires_grad_() for k, t in make_lstm_inputs(2, 3, 2, 3, device=backend).items()}
    lengths = torch.tensor([3, 2], device=backend)
    inputs = v["x"], v["weight"], v["h0"], v["c0"]
    assert torch.autograd.gradcheck(lambda *values: flat_lstm(*values, lengths), inputs)


def test_same_bits_without_a_graph(kernel):
    inputs = make_lstm_inputs(3, 4, 2, 5, torch.float32, kernel)
    plain = flat_lstm(**inputs)
    inputs["weight"].requires_grad_()
    assert all(map(torch.equal, plain, flat_lstm(**inputs)))


def test_empty_batch(kernel):
    inputs = make_lstm_inputs(0, 4, 2, 5, device=kernel)
    flat_lstm(inputs["x"], inputs["weight"].requires_grad_())[0].sum().backward()
    assert inputs["weight"].grad.tolist() == torch.zeros(8, 20).tolist()


def loss_of(weight, x, lengths):
    return flat_lstm(x, weight, lengths=lengths)[1].square().sum()


@fastcl.backend("native")
def test_per_sample_gradients():
    v, lengths = make_lstm_inputs(3, 4, 2, 5), torch.tensor([4, 1, 3])
    per_sample = torch.func.vmap(torch.func.grad(loss_of), (None, 0, 0))
    grads = per_sample(v["weight"], v["x"][:, None], lengths[:, None])
    weight = v["weight"].requires_grad_()
    for grad, x, length in zip(grads, v["x"], lengths, strict=True):
        assert_near(grad, torch.autograd.grad(loss_of(weight, x[None], length[None]), weight)[0])


@fastcl.backend("native")
def test_compiles_as_one_graph():
    compiled = torch.compile(loss_of, fullgraph=True, backend="aot_eager")
    for steps in (4, 6):
        v, lengths = make_lstm_inputs(3, steps, 2, 5), torch.tensor([4, 1, 3])
        weight = v["weight"].requires_grad_()
        grads = [
            torch.autograd.grad(f(weight, v["x"], lengths), weight) for f in (compiled, loss_of)
        ]
        assert_near(grads[0][0], grads[1][0])


@fastcl.backend("native")
def test_second_derivative_is_refused():
    v = make_lstm_inputs(2, 3, 2, 3)
    weight = v["weight"].requires_grad_()
    (grad,) = torch.autograd.grad(loss_of(weight, v["x"], None), weight, create_graph=True)
    with pytest.raises(RuntimeError, match="the native LSTM has no second derivative"):
        grad.sum().backward()


@pytest.mark.parametrize(
    "change", [lambda w: w[1:], lambda w: w[:, 1:], lambda w: w[0], lambda w: w.float()]
)
def test_weight_that_does_not_fit(change):
    v = make_lstm_inputs(2, 3, 2, 3)
    with pytest.raises((TypeError, ValueError), match="an LSTM's weight must be"):
        flat_lstm(v["x"], change(v["weight"]))
