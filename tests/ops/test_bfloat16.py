"""Products in bfloat16 on a CPU. Every instruction set but avx512bf16 emulates the instruction."""

import math

import pytest
import torch
from helpers import assert_near, bfloat16_products, instruction_set, instruction_sets, ragged
from op_cases import (
    assert_lmn_equals_reference,
    assert_lstm_equals_reference,
    flat_lstm,
    make_lmn_inputs,
    make_lstm_inputs,
)

import fastcl
from fastcl.nn import LMN, LSTM, LSTMAutoencoder
from fastcl.ops import _crossover, _extension, lmn
from fastcl.ops._recurrence import Plan, plan_recurrence
from fastcl.ops._weight_gradients import linear_gradients

BFLOAT16 = torch.bfloat16


@pytest.fixture(params=instruction_sets())
def _in_bfloat16(request):
    with fastcl.backend("native"), instruction_set(request.param), bfloat16_products():
        yield


in_bfloat16 = pytest.mark.usefixtures("_in_bfloat16")


def rounded(tensor):
    return tensor.bfloat16().double()


@in_bfloat16
@pytest.mark.parametrize("shape", [(1, 20, 3, 200), (5, 6, 33, 193), (70, 3, 0, 65)], ids=str)
def test_lstm_is_near_float64(shape):
    inputs = make_lstm_inputs(*shape, torch.float32)
    inputs["x"], lengths = ragged(inputs["x"])
    assert_lstm_equals_reference(inputs, lengths, tolerance=1e-2)


@in_bfloat16
@pytest.mark.parametrize("shape", [(1, 20, 3, 200, 193), (70, 3, 33, 65, 31)], ids=str)
def test_lmn_is_near_float64(shape):
    inputs = make_lmn_inputs(*shape, torch.float32)
    inputs["x"], lengths = ragged(inputs["x"])
    assert_lmn_equals_reference(inputs, lengths, tolerance=2e-2)


@in_bfloat16
def test_a_step_rounds_its_factors_and_nothing_else():
    v = make_lstm_inputs(7, 1, 5, 37, torch.float32)
    factors = torch.cat([v["x"][:, 0], v["h0"]], 1)
    i, f, g, o = (rounded(factors) @ rounded(v["weight"][:-1]) + v["weight"][-1]).chunk(4, 1)
    c = f.sigmoid() * v["c0"] + i.sigmoid() * g.tanh()
    _, last_h, last_c = flat_lstm(**v)
    assert_near(last_c, c)
    assert_near(last_h, o.sigmoid() * c.tanh())


@in_bfloat16
@pytest.mark.parametrize("T", [1, 2, 131])
def test_weight_gradients_round_their_factors_and_nothing_else(T):
    delta, x, states = torch.randn(3, T, 21), torch.randn(3, T, 50), torch.randn(3, T, 7)
    start = torch.randn(3, 7)
    with torch.no_grad():
        w, u, b = linear_gradients(delta, x, states, start, None, True)
    before = torch.cat([start[:, None], states[:, :-1]], 1)
    assert_near(w, torch.einsum("btw,bti->wi", rounded(delta), rounded(x)))
    assert_near(u, torch.einsum("btw,bti->wi", rounded(delta), rounded(before)))
    assert_near(b, rounded(delta).sum((0, 1)))


@in_bfloat16
def test_rounding_is_torchs():
    ties = torch.tensor([0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF], dtype=torch.int32)
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32)
    values = torch.cat([ties.view(torch.float32), nans.view(torch.float32), torch.randn(99)])
    values = torch.cat([values, torch.tensor([math.inf, -math.inf])])
    one = torch.ones(1, 1, 1)
    with torch.no_grad():
        w, _, _ = linear_gradients(values[None, None], one, one, None, None, True)
    torch.testing.assert_close(w[:, 0], values.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


@in_bfloat16
def test_the_memory_is_never_rounded():
    """In bfloat16, this gain would be 1, and these writes would be lost beside the memory."""
    v = make_lmn_inputs(2, 500, 2, 8, 8, torch.float32)
    v["w_hm"].zero_(), v["b_m"].fill_(0.25), v["m0"].fill_(1000)
    v["w_mm"] = 0.999 * torch.eye(8)
    assert_near(lmn(**v)[2], torch.full((2, 8), 250 + 750 * 0.999**500), 1e-4)


@in_bfloat16
def test_a_nan_stays_in_its_sample():
    v = make_lstm_inputs(3, 4, 3, 9, torch.float32)
    v["x"][1, 0, 2] = math.nan
    assert flat_lstm(**v)[1].isnan().all(1).tolist() == [False, True, False]


@in_bfloat16
@pytest.mark.parametrize("cell", [LMN, LSTM, LSTMAutoencoder])
def test_modules_take_them_also_when_compiled(cell):
    torch.compiler.reset()
    model, x = cell(3, 20), torch.randn(2, 5, 3)
    outcomes = []
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        output = run(x)[0]
        outcomes.append([output, *torch.autograd.grad(output.sum(), [*model.parameters()])])
    with torch.autocast("cpu", enabled=False):
        exact = model(x)[0]
    assert torch.equal(outcomes[0][0], outcomes[1][0])
    assert not torch.equal(outcomes[0][0], exact)
    for eager, compiled in zip(*outcomes, strict=True):
        assert eager.dtype == torch.float32
        assert_near(compiled, eager, 1e-2)


@pytest.mark.parametrize("cell", [LMN, LSTM])
def test_the_choice_does_not_break_a_graph(cell):
    torch.compiler.reset()
    model, x = cell(3, 192), torch.randn(4, 5, 3)
    with fastcl.backend("native"), torch.autocast("cpu", BFLOAT16):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(x)[0], model(x)[0])


KERNEL, ROUNDING = Plan(True, torch.float32), Plan(True, torch.float32, True)
ON_AMX = Plan(False, BFLOAT16)


@pytest.mark.parametrize(
    ("processor", "choice", "op", "B", "T", "H", "expected"),
    [
        ("bf16", "auto", "lstm", 32, 9, 256, ROUNDING),
        ("bf16", "auto", "lmn", 1, 30, 256, ROUNDING),
        ("bf16", "auto", "lstm", 1, 1, 256, KERNEL),
        ("bf16", "auto", "lstm", 32, 9, 64, KERNEL),
        ("bf16", "torch", "lstm", 32, 9, 256, Plan(False, torch.float32)),
        ("plain", "auto", "lstm", 32, 9, 256, KERNEL),
        ("amx", "auto", "lstm", 32, 9, 256, ON_AMX),
        ("amx", "native", "lstm", 32, 9, 256, KERNEL),
        ("amx", "auto", "lstm", 2, 99, 256, KERNEL),
        ("amx", "auto", "lstm", 32, 9, 64, KERNEL),
        ("amx", "auto", "lmn", 32, 9, 256, KERNEL),
    ],
)
def test_who_takes_them(monkeypatch, processor, choice, op, B, T, H, expected):
    name = "avx512" if processor == "plain" else "avx512bf16"
    monkeypatch.setattr(_extension, "instruction_set", lambda: name)
    monkeypatch.setattr(_crossover, "_HAS_AMX", processor == "amx")
    monkeypatch.setattr(_crossover, "is_held_back", False)
    x, weight = torch.empty(B, T, 1), torch.empty(1)
    with fastcl.backend(choice):
        assert plan_recurrence(op, x, weight.bfloat16(), H) == expected
        with torch.autocast("cpu", BFLOAT16):
            assert plan_recurrence(op, x, weight, H) == expected
            assert plan_recurrence(op, x, weight.double(), H)[1:] == (torch.float64, False)
        with torch.autocast("cpu", torch.float16):
            assert plan_recurrence(op, x, weight, H)[1:] == (torch.float32, False)


@fastcl.backend("auto")
def test_the_reference_in_bfloat16_for_amx(monkeypatch):
    monkeypatch.setattr(_crossover, "_HAS_AMX", True)
    inputs, launches = make_lstm_inputs(16, 3, 2, 192, BFLOAT16), _extension.launch_count
    inputs["x"], lengths = ragged(inputs["x"])
    assert_lstm_equals_reference(inputs, lengths)
    assert _extension.launch_count == launches
