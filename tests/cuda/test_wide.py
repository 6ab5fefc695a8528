"""The wide kernel, on the emulator or with --cuda on the GPU. Keep these cases small."""

import math
from functools import partial

import pytest
import torch
from emulation import emulated
from helpers import assert_near, ragged, strided, tf32
from launch_variants import WIDE_COUNTS, check_lmn, check_lstm, check_wide
from op_cases import (
    assert_lmn_equals_reference,
    assert_lstm_equals_reference,
    assert_pieces_equal_whole,
    exact_errors,
    flat_lstm,
    make_lmn_inputs,
    make_lstm_inputs,
    make_weights,
    results_and_gradients,
)

import fastcl
from fastcl.nn import LMN, LSTM, LSTMAutoencoder
from fastcl.ops import _extension, lmn
from fastcl.ops._scoring import score

CELLS = {
    "lstm": (flat_lstm, partial(make_lstm_inputs, D=2, H=121), assert_lstm_equals_reference),
    "lmn": (lmn, partial(make_lmn_inputs, D=2, H=139, M=150), assert_lmn_equals_reference),
}
cells = pytest.mark.parametrize(("op", "make", "assert_equal"), CELLS.values(), ids=CELLS)


@pytest.fixture
def device(request, _native_without_trial_launches):
    if request.config.getoption("cuda"):
        if torch.cuda.get_device_capability() < (8, 0):
            pytest.skip("needs tensor cores with bfloat16")
        with tf32(True):
            yield "cuda"
    else:
        with emulated() as cuda:
            yield "cpu"
            assert any(launch.is_cooperative for launch in cuda.take_launches())


@pytest.mark.parametrize("dtype", WIDE_COUNTS, ids=str)
@pytest.mark.parametrize(
    ("check", "sizes"),
    [(check_lstm, (3, 128)), (check_lstm, (2, 129)), (check_lmn, (3, 139, 150))],
    ids=["a whole tile", "one unit more", "lmn"],
)
def test_equals_float64(device, check, sizes, dtype):
    check_wide(check, *sizes, dtype, device, steps=6)  # Each slot's stamp flips, and flips back.


@pytest.mark.parametrize(
    ("check", "sizes"), [(check_lstm, (35, 127)), (check_lmn, (11, 256, 256))], ids=["lstm", "lmn"]
)
def test_more_rows_than_the_groups_take_at_once(device, check, sizes):
    check_wide(check, *sizes, torch.float32, device)


@cells
@pytest.mark.parametrize("used", [(0,), (1,), (2,)])
def test_any_one_result_with_no_optional_input_and_odd_strides(
    device, op, make, assert_equal, used
):
    inputs = make(2, 2, dtype=torch.float32, device=device)
    inputs = {name: value for name, value in inputs.items() if name[0] in "xw"}
    assert_equal(inputs, None, strided, used, tolerance=1e-4)


@cells
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_reaches_no_other_sequence(device, op, make, assert_equal, value):
    """The small emulated GPU takes these rows in two lots, so a spoilt slot is also used again."""
    inputs = make(33 if op is flat_lstm else 9, 2, dtype=torch.float32, device=device)
    with fastcl.backend("torch"):
        incoming = [torch.randn_like(result) for result in op(**inputs)]
        exact = {name: value.cpu().double() for name, value in inputs.items()}  # cuDNN takes TF32.
        expected = results_and_gradients(exact, None, incoming, op=op)
    inputs["x"][0, 0, 0], incoming[0][1] = math.nan, value
    actual = results_and_gradients(inputs, None, incoming, op=op)
    assert actual[0][0].isnan().all()
    assert not actual[3][1].isfinite().any()
    for ours, clean in zip(actual[:5], expected[:5], strict=True):  # The others are the weights'.
        assert_near(ours[2:], clean[2:], 1e-4)


@cells
def test_a_row_gets_the_same_result_in_any_batch(device, op, make, assert_equal):
    inputs = make(9, 3, dtype=torch.float32, device=device)
    alone = {name: v[7:8] if name in ("x", "m0", "h0", "c0") else v for name, v in inputs.items()}
    assert_near(op(**alone)[0], op(**inputs)[0][7:8], 2e-5)


@cells
def test_an_empty_batch(device, op, make, assert_equal):
    for B in (0, 1):
        assert_equal(make(B, 1, dtype=torch.float32, device=device), None, tolerance=1e-4)


def test_a_bad_length_makes_only_its_own_sample_nan(device):
    v = make_lmn_inputs(3, 2, 2, 139, 150, torch.float32, device)
    lengths, ops = torch.tensor([0, 2, 3], device=device), torch.ops.fastcl
    weights = [v[name] for name in ("w_xh", "w_mh", "w_hm", "w_mm")]
    last = ops.lmn_forward(v["x"], *weights, None, None, None, lengths)[2]
    errors = ops.score(v["x"], make_weights(2, [121], torch.float32, device), lengths, False)
    for result in (last, errors):
        assert result.isnan().all(1).tolist() == [True, False, True]


def test_a_memory_in_half_precision_keeps_small_writes(device):
    """Rounded to bfloat16 at each step, it would stay at 256."""
    v = make_lmn_inputs(1, 16, 2, 139, 150, torch.bfloat16, device)
    v["w_hm"].zero_(), v["b_m"].fill_(0.25), v["m0"].fill_(256)
    torch.nn.init.eye_(v["w_mm"])
    assert lmn(**v)[2].unique().tolist() == [260]


def test_auto_leaves_a_batch_of_many_lots_to_cudnn(device):
    layer = LSTM(2, 121).to(device)
    lot = _extension.cuda_choice("lstm", layer.weight.device, torch.float32, 121).rows_at_once
    x = torch.randn(8 * lot + 1, 1, 2, device=device)

    def launches(backend, rows):
        before = _extension.launch_count
        with fastcl.backend(backend), torch.no_grad():
            layer(rows)
        return _extension.launch_count - before

    assert launches("auto", x[1:]) > 0
    assert (launches("auto", x), launches("native", x)) == (0, 1)


def test_scoring(device):
    x, lengths = ragged(torch.randn(3, 4, 5, device=device))
    weights = make_weights(5, [3, 130], torch.float32, device)
    expected = exact_errors(x, weights, lengths)
    assert_near(score(x, weights, lengths), expected, 1e-4)
    torch.compiler.reset()
    compiled = torch.compile(score, fullgraph=True, backend="aot_eager")
    assert_near(compiled(x, weights, lengths), expected, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("cell", "width"), [(LMN, 140), (LSTM, 121), (LSTMAutoencoder, 121)])
def test_modules_compile_whole(device, cell, width, dtype):
    torch.compiler.reset()
    model, x = cell(2, width).to(device, dtype), torch.randn(2, 2, 2).to(device, dtype)
    outcomes = []
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        output = run(x)[0]
        outcomes.append([output, *torch.autograd.grad(output.sum(), [*model.parameters()])])
    for eager, compiled in zip(*outcomes, strict=True):
        assert eager.dtype == dtype
        assert_near(compiled, eager)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("cell", "width"), [(LMN, 140), (LSTM, 121)])
def test_autocast_gives_what_weights_of_its_dtype_give(device, cell, width, half):
    model, x = cell(2, width).to(device), torch.randn(2, 3, 2, device=device)
    with torch.autocast(device, half):
        outputs = model(x)[0]
    actual = [outputs, *torch.autograd.grad(outputs.sum(), [*model.parameters()])]
    outputs = model.to(half)(x.to(half))[0]
    expected = [outputs, *torch.autograd.grad(outputs.sum(), [*model.parameters()])]
    torch.testing.assert_close(actual, [value.float() for value in expected], rtol=0, atol=0)


def test_a_stable_memory_stays_so_when_autocast_rounds_it(device):
    """Rounded, this rotation would get a diagonal of 1, and so a gain above 1."""
    model = LMN(2, 140, stable_memory=True).to(device)
    turn = torch.tensor([[0.0, 0.05], [-0.05, 0]]).matrix_exp()
    model.w_mm.data.copy_(torch.block_diag(*[turn] * 70))
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        model(torch.randn(1, 1, 2, device=device))
        w_mm = model.weights()[3]
    assert 0.99 < torch.linalg.matrix_norm(w_mm.bfloat16().double(), 2) <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("cell", "width"), [(LMN, 140), (LSTM, 121)])
def test_pieces_equal_the_whole(device, cell, width, dtype):
    layer, x = cell(2, width).to(device, dtype), torch.randn(2, 4, 2).to(device, dtype)
    assert_pieces_equal_whole(layer, x, [1, 3], 1e-4 if dtype == torch.float32 else 3e-2)


def test_so_does_a_memory_in_half_precision_that_comes_frame_by_frame(device):
    layer, x = LMN(2, 140).to(device, torch.bfloat16), torch.zeros(1, 1, 2).bfloat16().to(device)
    state = torch.full((1, 140), 256.0, device=device)
    with torch.no_grad():
        layer.w_hm.zero_(), layer.b_m.fill_(0.25), torch.nn.init.eye_(layer.w_mm)
        for _ in range(3):
            state = layer.advance(x, state)[1]
    assert state.unique().tolist() == [256.75]
