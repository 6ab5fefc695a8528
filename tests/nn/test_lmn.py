import pytest
import torch
from helpers import assert_near, ragged
from torch.func import functional_call, grad, vmap

from fastcl.nn import LMN


def loss_and_gradients(run, model, *inputs):
    memory, last = run(*inputs)
    loss = memory.square().sum() + last.sum()
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


def test_sequences_can_be_fed_in_pieces(backend):
    model, x = LMN(3, 5, memory_size=7).to(backend), torch.randn(2, 9, 3, device=backend)
    memory, last = model(x)
    assert memory.shape == (2, 9, 7)
    assert_near(model(x[:, 4:], m0=model(x[:, :4])[1])[1], last)


def test_memory_matrix_starts_orthogonal_and_the_penalty_is_squared():
    model = LMN(2, 3, 4)
    assert model.orthogonality_penalty() < 1e-10
    model.w_mm.data *= 2
    assert model.orthogonality_penalty().item() == pytest.approx(4 * 3**2)


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_autocast_computes_in_float32(backend, input_dtype):
    model, x = LMN(3, 8).to(backend), torch.randn(2, 6, 3).to(backend, input_dtype)
    expected = loss_and_gradients(model, model, x.float())
    actual = loss_and_gradients(torch.autocast(backend, torch.bfloat16)(model), model, x)
    assert all(map(torch.equal, actual, expected))


def test_backward_inside_autocast_stays_in_float32(kernel):
    model, x = LMN(3, 8).to(kernel), torch.randn(2, 6, 3, device=kernel)
    expected = loss_and_gradients(model, model, x)
    with torch.autocast(kernel, torch.bfloat16):
        assert all(map(torch.equal, loss_and_gradients(model, model, x), expected))


def test_backward_in_eval_mode(backend):
    model, x = LMN(3, 8).to(backend), torch.randn(2, 6, 3, device=backend)
    expected = loss_and_gradients(model, model, x)
    assert all(map(torch.equal, loss_and_gradients(model.eval(), model, x), expected))


@pytest.mark.parametrize("is_ragged", [False, True])
def test_compiles_whole_at_two_lengths(backend, is_ragged):
    torch.compiler.reset()
    model = LMN(3, 8).to(backend)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for steps in (3, 5):
        x = torch.randn(4, steps, 3, device=backend)
        inputs = ragged(x) if is_ragged else (x,)
        actual, expected = (loss_and_gradients(run, model, *inputs) for run in (compiled, model))
        for ours, eager in zip(actual, expected, strict=True):
            assert_near(ours, eager)
    with pytest.raises(ValueError, match="lengths must be in"):
        compiled(x, torch.tensor([1, 2, 3, 6]))


@pytest.mark.deep
def test_compiles_with_inductor():
    torch.compiler.reset()
    model, inputs = LMN(3, 8), ragged(torch.randn(4, 5, 3))
    actual = loss_and_gradients(torch.compile(model, fullgraph=True), model, *inputs)
    for ours, eager in zip(actual, loss_and_gradients(model, model, *inputs), strict=True):
        assert_near(ours, eager)


def test_per_sample_gradients(backend):
    model = LMN(3, 8).to(backend)
    parameters = dict(model.named_parameters())
    x, lengths = ragged(torch.randn(4, 5, 3, device=backend))

    def loss(parameters, x, length):
        return functional_call(model, parameters, (x[None], length[None]))[1].square().sum()

    mapped = vmap(grad(loss), (None, 0, 0))(parameters, x, lengths)
    for b in range(4):
        alone = torch.autograd.grad(loss(parameters, x[b], lengths[b]), list(parameters.values()))
        for name, expected in zip(parameters, alone, strict=True):
            assert_near(mapped[name][b], expected)


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ((0, 2), ValueError, "input_size must be at least 1, got 0"),
        ((2, 2.5), TypeError, "hidden_size must be an integer, got 2.5"),
        ((2, 2, -1), ValueError, "memory_size must be at least 1"),
    ],
)
def test_bad_size_is_named(sizes, error, message):
    with pytest.raises(error, match=message):
        LMN(*sizes)
