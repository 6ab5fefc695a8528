"""A launch that a GPU refuses after the kernel has passed its first-use check."""

import contextlib
from functools import partial

import pytest
import torch
from emulation import emulated
from helpers import assert_near, ragged
from op_cases import (
    assert_lmn_equals_reference,
    assert_lstm_equals_reference,
    exact_errors,
    flat_lstm,
    make_lmn_inputs,
    make_lstm_inputs,
    make_weights,
)

import fastcl
from fastcl.nn import LMN, LSTM
from fastcl.ops import _backend, gem_project
from fastcl.ops._projection import gram_of
from fastcl.ops._scoring import score

REFUSAL = "CUDA failed to launch a kernel: too many blocks in cooperative launch"
CELLS = {
    "lstm": (partial(make_lstm_inputs, 4, 5, 2, 9), assert_lstm_equals_reference),
    "lmn": (partial(make_lmn_inputs, 4, 5, 2, 9, 7), assert_lmn_equals_reference),
}


@pytest.fixture
def refusing(monkeypatch, _native_without_trial_launches):
    """A context in which the named kernel is refused, and `auto` warns of that once."""
    monkeypatch.setattr(_backend, "_warned", set())

    def refuse(*_):
        raise RuntimeError(REFUSAL)

    @contextlib.contextmanager
    def context(kernel, backend="auto"):
        for kernels in (cuda.float32, cuda.float64, cuda.bfloat16):
            monkeypatch.setattr(kernels, kernel, refuse, raising=False)
        warns = pytest.warns(RuntimeWarning, match=f"was refused: {REFUSAL}")
        raises = pytest.raises(RuntimeError, match=REFUSAL)
        with fastcl.backend(backend), warns if backend == "auto" else raises as outcome:
            yield
        assert backend != "auto" or len(outcome) == 1

    with emulated() as cuda:
        yield context


@pytest.mark.parametrize("op", CELLS)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_either_pass_falls_back(refusing, op, direction, dtype):
    make, assert_equal = CELLS[op]
    inputs = make(dtype)
    x, lengths = ragged(inputs["x"])
    required = {name: value for name, value in inputs.items() if name[0] in "xw"}
    with refusing(f"{op}_{direction}"):
        assert_equal(inputs | {"x": x}, lengths)
        for used in range(3):
            assert_equal(required, None, used=(used,))


@pytest.mark.parametrize("name", ["lstm_forward", "lstm_backward"])
def test_a_wide_layer_in_half_precision_falls_back(refusing, name):
    with refusing(name):
        assert_lstm_equals_reference(make_lstm_inputs(2, 3, 2, 121, torch.bfloat16), None)


def test_inference_falls_back(refusing):
    inputs = make_lstm_inputs(2, 3, 2, 5)
    expected = flat_lstm(**inputs)
    with refusing("lstm_forward"):
        torch.testing.assert_close(flat_lstm(**inputs), expected)


@pytest.mark.parametrize("cell", [LMN, LSTM])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_compiled_graph_falls_back(refusing, cell, direction):
    torch.compiler.reset()
    model, x = cell(2, 5), torch.randn(2, 3, 2)

    def gradients(run):
        return torch.autograd.grad(run(x)[0].sum(), [*model.parameters()])

    expected = gradients(model)
    with refusing(f"{cell.__name__.lower()}_{direction}"):
        actual = gradients(torch.compile(model, fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close(actual, expected)


def test_scoring_falls_back(refusing):
    (x, lengths), weights = ragged(torch.randn(3, 4, 2)), make_weights(2, [3], torch.float32)
    with refusing("score"):
        assert_near(score(x, weights, lengths), exact_errors(x, weights, lengths))


def test_the_projection_falls_back(refusing):
    grad, rows = torch.tensor([-1.0, 1]), torch.tensor([[1.0, 0]])
    with refusing("project"):
        assert gram_of(grad, rows).tolist() == [[1, -1], [-1, 2]]
        assert gem_project(grad, rows).tolist() == [0, 1]
        gem_project(grad, rows, out=grad)
    assert grad.tolist() == [0, 1]


def test_native_raises(refusing):
    with refusing("lmn_forward", "native"):
        LMN(2, 3)(torch.randn(2, 3, 2))


def test_so_does_the_backward_pass_of_a_native_forward(refusing):
    loss = LSTM(2, 3)(torch.randn(2, 3, 2))[1].sum()
    with refusing("lstm_backward", "native"), fastcl.backend("auto"):
        loss.backward()
