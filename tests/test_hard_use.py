"""Threads, forks, great sizes, long lives and non-finite values."""

import math
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import op_cases
import pytest
import torch
from helpers import assert_near, run_python, small_gate
from strategy_cases import METHODS, learn, make_model, make_task, same_bits

import fastcl
from fastcl.nn import GIM, LMN, LSTM, AutoencoderGate, LSTMAutoencoder
from fastcl.ops import gem_project

on_linux = pytest.mark.skipif(not Path("/proc/meminfo").exists(), reason="reads /proc")


@pytest.fixture(autouse=True)
def _on_kernels():
    with fastcl.backend("native"):
        yield


def every_op(B=70, T=9, H=33, P=50_000):
    """A call that runs each kernel, forward and backward, always on the same inputs."""
    cells, gate = (LMN(3, H), LSTM(3, H)), AutoencoderGate([LSTMAutoencoder(3, H)] * 3)
    x, lengths, rows = torch.randn(B, T, 3), torch.randint(1, T + 1, (B,)), torch.randn(5, P)
    grad = torch.randn(P) - rows[0]

    def run():
        results = [gate.errors(x, lengths), gem_project(grad, rows)]
        for cell in cells:
            outputs, _ = cell(x, lengths)
            results += [outputs, *torch.autograd.grad(outputs.sum(), list(cell.parameters()))]
        return results

    return run


@pytest.mark.parametrize("threads", [1, 3])
def test_python_threads_get_the_same_bits(threads, set_threads):
    set_threads(threads)
    run = every_op()
    expected = run()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: same_bits(run(), expected), range(24)))


FORKING = """
import multiprocessing, signal, torch
from fastcl.ops import gem_project

signal.alarm(100)
torch.set_num_threads(2)
rows = torch.randn(3, 300_000)
grad = -rows.sum(0) + 1
expected = gem_project(grad, rows).numpy()

def error(_):
    signal.alarm(50)
    return float(abs(gem_project(grad, rows).numpy() - expected).max())

loader = torch.utils.data.DataLoader(
    range(4), num_workers=1, collate_fn=error, multiprocessing_context="fork"
)
with multiprocessing.get_context("fork").Pool(1) as pool:  # Its worker keeps both threads.
    print(max(*loader, *pool.map(error, range(2))))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_workers_forked_after_a_kernel_ran():
    result = run_python(FORKING)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) < 1e-5


def test_a_hundred_thousand_steps():
    x, cell = torch.randn(2, 100_000, 2, dtype=torch.float64), LMN(2, 3).double()
    cell.w_mm.data *= 0.5
    parameters = list(cell.parameters())
    memory, last = cell(x)
    actual = [last, *torch.autograd.grad(memory[:, -5:].sum(), parameters)]
    with fastcl.backend("torch"):  # This memory has forgotten all but its last steps.
        memory, last = cell(x[:, -500:])
        expected = [last, *torch.autograd.grad(memory[:, -5:].sum(), parameters)]
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs)

    x, lengths = x.float(), torch.tensor([100_000, 77_777])
    gate, lstm = AutoencoderGate([LSTMAutoencoder(2, 3)]), LSTM(2, 3)
    results = []
    for name in ("native", "torch"):
        with fastcl.backend(name):
            outputs, _ = lstm(x, lengths)
            results.append(
                [gate.errors(x, lengths), *torch.autograd.grad(outputs.mean(), lstm.weight)]
            )
    for ours, theirs in zip(*results, strict=True):
        assert_near(ours, theirs, 1e-3)


@pytest.mark.parametrize("gate", ["autoencoder", "analytic"])
def test_gim_with_a_hundred_tasks(gate):
    def make():
        return GIM(2, 2, **small_gate(gate, 200, 8))

    gim, fresh, x = make(), make(), torch.randn(100, 6, 2)
    for task in range(100):
        gim.add_task([task])
        if gate == "autoencoder":
            gim.gate.autoencoders[task].readout.data[:] = 0
            gim.gate.autoencoders[task].readout.data[-1] = task
            x[task] = task
        gim.end_task(
            [
                (
                    x[:20] if task == 0 and gate == "analytic" else x[[task] * 20],
                    torch.full((20,), task),
                )
            ]
        )
    fresh.load_state_dict(gim.state_dict())
    assert fresh.predict(x[20:]).tolist() == list(range(20, 100))


@pytest.mark.parametrize("name", ["gem", "agem", "ewc exact", "si", "embedding distance"])
def test_strategy_with_a_hundred_tasks(name):
    strategy = METHODS[name](make_model())
    model = learn(strategy, [make_task(index % 2, 8) for index in range(100)], 0.01)
    assert strategy.tasks_done == 100
    assert all(parameter.abs().max() < 100 for parameter in model.parameters())


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_non_finite_input_spoils_only_its_own_sample(value, kernel):
    x = torch.randn(7, 4, 3, device=kernel)
    spoiled = x.clone()
    spoiled[2, 1, 0] = value
    gate = AutoencoderGate([LSTMAutoencoder(3, 5)]).to(kernel)
    cells = LMN(3, 5).to(kernel), LSTM(3, 5).to(kernel)
    for op in (gate.errors, *(lambda x, cell=cell: cell(x)[0] for cell in cells)):
        actual, others = op(spoiled), torch.arange(7) != 2
        assert torch.equal(actual[others], op(x)[others])
        with fastcl.backend("torch"):
            torch.testing.assert_close(actual, op(spoiled), equal_nan=True)
    assert not gem_project(spoiled.flatten(), x.view(1, -1)).isfinite().any()


@pytest.mark.parametrize("make", [LMN, LSTM, LSTMAutoencoder])
def test_a_second_derivative_is_refused_natively_and_right_on_the_reference(make):
    module, x = make(2, 3).double(), torch.randn(2, 3, 2, dtype=torch.float64, requires_grad=True)

    def loss(x):
        return module(x)[0].square().sum()

    (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"no second derivative.*backend"):
        first.square().sum().backward()
    with fastcl.backend("torch"):
        assert torch.autograd.gradgradcheck(loss, x)


def kilobytes(file, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(file).read_text())[1])


@pytest.mark.deep
@on_linux
def test_a_hundred_thousand_calls_leak_nothing():
    run, sizes = every_op(B=2, T=2, H=3, P=10), []
    for calls in (1000, 100_000 // 6):  # A run makes six calls, forward and backward.
        for _ in range(calls):
            run()
        sizes.append(kilobytes("/proc/self/status", "VmRSS"))
    assert sizes[1] - sizes[0] < 500  # 32 bytes lost in any one kernel would show.


def untouched(*shape):
    """Zeros that take no memory until they are written."""
    return torch.from_numpy(np.zeros(shape, np.float32))


@pytest.fixture
def _much_memory():
    if kilobytes("/proc/meminfo", "MemAvailable") < 12 * 2**20:
        pytest.skip("needs 12 GiB of free memory")


@pytest.mark.deep
@on_linux
@pytest.mark.usefixtures("_much_memory")
@pytest.mark.xdist_group("much memory")  # Two of these at once would not fit.
class TestPastTwoToTheThirtyOne:
    @pytest.fixture(autouse=True)
    def _split_between_threads(self, set_threads):
        set_threads(2)

    def test_input_of_a_recurrence(self):
        x, lengths = untouched(33, 2**14, 2**12), torch.full((33,), 2)
        x[:, :2] = torch.randn(33, 2, 2**12)
        near = x[:, :2].clone()
        for cell in (LMN(2**12, 2), LSTM(2**12, 2)):
            grads = (
                torch.autograd.grad(cell(v, lengths)[1].sum(), [*cell.parameters()])
                for v in (x, near)
            )
            assert same_bits(*grads)
        weights = op_cases.make_weights(2**12, [2], torch.float32)
        assert same_bits(*(op_cases.score(v, weights, lengths) for v in (x, near)))

    @torch.no_grad()
    def test_output_of_a_recurrence(self):
        cell, x, lengths = LMN(1, 1, 2**10), torch.randn(33, 2**16, 1), torch.full((33,), 2)
        memory, _ = cell(x, lengths)
        assert torch.equal(memory[:, :2], cell(x[:, :2])[0])
        assert not memory[-1, 2:].any()

    def test_projection(self):
        grad, rows = untouched(2**31 + 5), untouched(1, 2**31 + 5)
        grad[-1], rows[0, 0], rows[0, -1] = -1, 1, 1
        assert gem_project(grad, rows)[[0, 1, -2, -1]].tolist() == [0.5, 0, 0, -0.5]
