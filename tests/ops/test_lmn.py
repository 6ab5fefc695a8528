import math

import pytest
import torch
from helpers import assert_near, instruction_set, instruction_sets, padded, ragged, strided
from op_cases import assert_lmn_equals_reference, make_lmn_inputs, results_and_gradients

import fastcl
from fastcl.ops import _lengths, lmn

# Vectors have 2 to 16 lanes, panels 2 or 4 vectors, lone rows 12; tiles 2 or 6 rows; groups 66.
SHAPES = [
    (1, 1, 1, 1, 1),
    (2, 3, 3, 7, 9),
    (3, 4, 1, 15, 17),
    (4, 9, 4, 16, 8),
    (5, 6, 2, 31, 33),
    (7, 5, 5, 64, 63),
    (13, 4, 3, 65, 48),
    (49, 3, 2, 5, 3),
    (97, 7, 2, 24, 40),
]


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_equals_reference(kernel, dtype, shape, is_ragged):
    inputs, lengths = make_lmn_inputs(*shape, dtype, kernel), None
    if is_ragged:
        inputs["x"], lengths = ragged(inputs["x"])
    assert_lmn_equals_reference(inputs, lengths)


@pytest.mark.parametrize("name", instruction_sets())
@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("shape", [(1, 5, 2, 193, 97), (14, 3, 2, 127, 129)], ids=str)
def test_wide_layers_on_a_cpu(name, dtype, shape, is_ragged):
    with fastcl.backend("native"), instruction_set(name):
        test_equals_reference("cpu", dtype, shape, is_ragged)


def test_strided_inputs_and_gradients(kernel, dtype):
    inputs = make_lmn_inputs(5, 6, 3, 19, 21, dtype, kernel)
    inputs["x"], lengths = ragged(inputs["x"])
    assert_lmn_equals_reference(inputs, lengths, strided)


@pytest.mark.parametrize("used", [(0,), (1,), (2,)])
def test_without_optional_inputs_or_some_gradients(kernel, used):
    inputs = make_lmn_inputs(3, 4, 2, 5, 6, device=kernel)
    for name in ("b_h", "b_m", "m0"):
        del inputs[name]
    assert_lmn_equals_reference(inputs, torch.tensor([2, 4, 1], dtype=torch.int16), used=used)


def test_reference_follows_the_equations():
    v = make_lmn_inputs(1, 4, 2, 3, 5)
    m = v["m0"][0]
    for x in v["x"][0]:
        h = torch.tanh(v["w_xh"] @ x + v["w_mh"] @ m + v["b_h"])
        m = v["w_hm"] @ h + v["w_mm"] @ m + v["b_m"]
    with fastcl.backend("torch"):
        memory, hidden, last = lmn(**v)
    for actual, expected in ((memory[0, -1], m), (hidden[0, -1], h), (last[0], m)):
        assert_near(actual, expected)


@pytest.mark.parametrize("lengths", [None, torch.tensor([3, 1, 4])])
def test_gradcheck(implementation, lengths):
    inputs = make_lmn_inputs(3, 4, 2, 3, 5, device=implementation)

    def run(*values):
        return lmn(**dict(zip(inputs, values, strict=True)), lengths=lengths)

    leaves = [value.requires_grad_() for value in inputs.values()]
    assert torch.autograd.gradcheck(run, leaves, check_batched_grad=True)


def test_opcheck(kernel, dtype):
    v = make_lmn_inputs(3, 4, 2, 5, 6, dtype, kernel)
    lengths = torch.tensor([4, 1, 2], device=kernel)
    recurrent = v["w_mh"], v["w_hm"], v["w_mm"]
    forward = (v["x"], v["w_xh"], *recurrent, v["b_h"], None, v["m0"], lengths)
    memory, hidden, last = torch.ops.fastcl.lmn_forward(*forward)
    torch.library.opcheck(torch.ops.fastcl.lmn_forward, forward)
    backward = (memory, None, last, hidden, lengths, *recurrent)
    torch.library.opcheck(torch.ops.fastcl.lmn_backward, backward)
    torch.library.opcheck(torch.ops.fastcl.check_lengths, (lengths.cpu().int(), 4))


def test_tanh_is_accurate_over_its_whole_range(kernel, dtype):
    size = torch.cat([torch.logspace(-30, 30, 500), torch.linspace(0, 25, 3000)]).to(kernel, dtype)
    x = torch.cat([size, -size, size.new_tensor([math.inf, -math.inf, math.nan])])
    one, zero = x.new_ones(1, 1), x.new_zeros(1, 1)
    _, hidden, _ = lmn(x[:, None, None], one, zero, one, zero)
    tolerance = {"rtol": 3 * torch.finfo(dtype).eps, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(hidden.flatten().double(), x.double().tanh(), **tolerance)


def test_padding_changes_nothing(implementation):
    inputs = make_lmn_inputs(3, 5, 2, 4, 3, device=implementation)
    lengths = torch.tensor([5, 1, 3])
    incoming = [torch.randn(3, 5, 3), torch.randn(3, 5, 4), torch.randn(3, 3)]
    together = results_and_gradients(
        inputs | {"x": padded(inputs["x"], lengths)}, lengths, incoming
    )

    weight_gradients = []
    for b, length in enumerate(lengths):
        own = {"x": inputs["x"][b, None, :length], "m0": inputs["m0"][b, None]}
        grads = [incoming[0][b, None, :length], incoming[1][b, None, :length], incoming[2][b, None]]
        alone = results_and_gradients(inputs | own, None, grads)
        for i in (0, 1, 3):  # memory, hidden and the gradient of x
            assert_near(together[i][b, :length], alone[i][0])
            assert not together[i][b, length:].any()
        for i in (2, 4):  # last and the gradient of m0
            assert_near(together[i][b], alone[i][0])
        weight_gradients.append(alone[5:])
    for total, parts in zip(together[5:], zip(*weight_gradients, strict=True), strict=True):
        assert_near(total, sum(parts))


def test_a_finished_row_cannot_overflow_into_the_gradients(implementation):
    x = torch.zeros(2, 200, 1, device=implementation)
    x[0] = 1
    one = x.new_ones(1, 1)
    w_mm = (3 * one).requires_grad_()
    lmn(x, one, 0 * one, one, w_mm, lengths=torch.tensor([2, 200]))[2][0].sum().backward()
    assert w_mm.grad.item() == pytest.approx(math.tanh(1))


def test_one_unit_by_hand_with_retained_graph_and_stride_zero(implementation):
    x = torch.full((1, 1, 1), 0.5, device=implementation, requires_grad=True)
    one, zero = x.new_ones(1, 1), x.new_zeros(1, 1)
    memory, _, last = lmn(x, one, zero, one, zero)
    assert last.item() == pytest.approx(0.4621, abs=1e-4)
    for output in (last, last, memory):
        (grad,) = torch.autograd.grad(output.sum(), x, retain_graph=True)
        assert grad.item() == pytest.approx(0.7864, abs=1e-4)


def test_wide_gradient_of_stride_zero(kernel):
    inputs = make_lmn_inputs(2, 3, 2, 37, 35, device=kernel)
    ones = [torch.ones(2, 3, 35), torch.ones(2, 3, 37), torch.ones(2, 35)]
    expanded = [inputs["x"].new_ones(()).expand(grad.shape) for grad in ones]
    actual = results_and_gradients(inputs, None, expanded)
    for ours, dense in zip(actual, results_and_gradients(inputs, None, ones), strict=True):
        assert torch.equal(ours, dense)


def test_any_thread_count_gives_the_same_states(kernel, set_threads):
    inputs = make_lmn_inputs(23, 20, 1, 33, 31, torch.float32, kernel)
    inputs["x"], lengths = ragged(inputs["x"])
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(lmn(**inputs, lengths=lengths)[0])
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


def test_denormals_survive_outside_the_kernel(kernel):
    lmn(**make_lmn_inputs(8, 50, 2, 64, 64, torch.float32, kernel))
    assert (torch.full((100_000,), 1e-30) * 1e-10 > 0).all()


def test_empty_batch(implementation):
    inputs = make_lmn_inputs(0, 3, 2, 4, 5, device=implementation)
    incoming = [torch.zeros(0, 3, 5), torch.zeros(0, 3, 4), torch.zeros(0, 5)]
    results = results_and_gradients(inputs, torch.zeros(0, dtype=torch.int64), incoming)
    assert [result.shape for result in results[:3]] == [grad.shape for grad in incoming]
    assert not any(grad.any() for grad in results[3:])


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(backend, half):
    inputs = make_lmn_inputs(2, 9, 3, 4, 5, half, backend)
    expected = lmn(**{name: value.float() for name, value in inputs.items()})
    for ours, wide in zip(lmn(**inputs), expected, strict=True):
        assert torch.equal(ours, wide.to(half))


def test_second_derivative_is_refused_not_dropped(kernel):
    inputs = make_lmn_inputs(2, 3, 2, 3, 3, device=kernel)
    x = inputs["x"].requires_grad_()
    last = lmn(**inputs)[2]
    (grad,) = torch.autograd.grad(last.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (last.sum() + grad.square().sum()).backward()


def test_vmap_over_weights(backend):
    sets = [make_lmn_inputs(2, 3, 2, 4, 5, device=backend) for _ in range(3)]
    stacked = {name: torch.stack([inputs[name] for inputs in sets]) for name in sets[0]}
    gradient = torch.func.grad(lambda inputs: lmn(**inputs)[2].square().sum())
    mapped = torch.vmap(gradient)(stacked)
    for i, inputs in enumerate(sets):
        for name, grad in gradient(inputs).items():
            assert_near(mapped[name][i], grad)


def test_jacobian(kernel):
    inputs = make_lmn_inputs(2, 3, 2, 4, 5, device=kernel)
    jacobian = torch.func.jacrev(lambda w_mm: lmn(**inputs | {"w_mm": w_mm})[2])
    actual = jacobian(inputs["w_mm"])
    with fastcl.backend("torch"):
        assert_near(actual, jacobian(inputs["w_mm"]))


def test_lengths_that_the_host_cannot_read_poison_their_samples():
    x = _lengths.poison(torch.ones(4, 3, 1), torch.tensor([0, 3, 4, 1]))
    assert x.isnan().all(1).flatten().tolist() == [True, False, True, False]


@pytest.mark.parametrize("name", ["x", "w_xh", "w_mh", "w_hm", "w_mm", "b_h", "b_m", "m0"])
@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda value: value[..., :-1], ValueError),
        (lambda value: value[None], ValueError),
        (lambda value: value.to("meta"), ValueError),
        (lambda value: value.float(), TypeError),
        (lambda value: value.long(), TypeError),
        (lambda value: value.to_sparse(), TypeError),
        (lambda value: value.tolist(), TypeError),
    ],
    ids=["size", "rank", "device", "dtype", "integer", "sparse", "list"],
)
def test_bad_tensor_is_named(name, spoil, error):
    inputs = make_lmn_inputs(2, 3, 4, 5, 6)
    with pytest.raises(error, match=rf"\b{name}\b"):
        lmn(**inputs | {name: spoil(inputs[name])})


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        (torch.tensor([3, 0]), ValueError, r"in 1\.\.T with T = 3, got 0 for sample 1"),
        (torch.tensor([4, 1]), ValueError, "got 4 for sample 0"),
        (torch.tensor([1, 2, 3]), ValueError, r"B = 2, got \[3\]"),
        (torch.tensor([1, 2], device="meta"), ValueError, "got meta"),
        (torch.tensor([1.0, 2.0]), TypeError, "integer dtype, got torch.float32"),
        (torch.tensor([True, True]), TypeError, "integer dtype, got torch.bool"),
        ([1, 2], TypeError, "tensor, got list"),
    ],
)
def test_bad_lengths_are_named(backend, lengths, error, message):
    with pytest.raises(error, match=f"^lengths .*{message}"):
        lmn(**make_lmn_inputs(2, 3, 4, 5, 6, device=backend), lengths=lengths)


def test_no_steps_is_refused():
    with pytest.raises(ValueError, match="x must have T >= 1"):
        lmn(**make_lmn_inputs(2, 0, 4, 5, 6))
