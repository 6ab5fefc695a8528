import math

import pytest
import torch
from helpers import assert_near, strided

import fastcl
from fastcl.ops import gem_project
from fastcl.ops._projection import gram_of, project_by_gram

FEASIBLE = {torch.float32: 1e-5, torch.float64: 1e-7}


def project(grad, rows, dtype, device, **options):
    grad, rows = (torch.as_tensor(value, dtype=dtype).to(device) for value in (grad, rows))
    return gem_project(grad, rows, **options).cpu()


def unit_rows(rows):
    norms = rows.double().norm(dim=1, keepdim=True)
    return rows.double() / torch.where(norms > 0, norms, 1)


def assert_feasible(z, grad, rows):
    assert (unit_rows(rows) @ z.double()).min() >= -FEASIBLE[z.dtype] * grad.double().norm()


def assert_optimal(z, grad, rows):
    """z is feasible, and z - g is a non-negative mix of the rows and orthogonal to z."""
    assert_feasible(z, grad, rows)
    tolerance, length = FEASIBLE[z.dtype], grad.double().norm()
    z, change = z.double() / length, (z.double() - grad.double()) / length
    assert abs(z @ change) <= 10 * tolerance
    nnls = pytest.importorskip("scipy.optimize").nnls
    _, residual = nnls(unit_rows(rows).T.numpy(), change.numpy(), maxiter=10_000)
    assert residual <= 10 * tolerance


def make_problem(kind, K, P):
    rows, grad = torch.randn(K, P, dtype=torch.float64), torch.randn(P, dtype=torch.float64)
    if kind == "low rank":
        rows = torch.randn(K, 3, dtype=torch.float64) @ rows[:3]
    elif kind == "repeated":
        rows = rows[torch.randint(0, max(1, K // 3), (K,))] * torch.randint(-1, 2, (K, 1))
    elif kind == "nearly parallel":
        rows = rows[0] + 1e-4 * rows
    elif kind == "nearly opposite":
        rows = rows[0] * (-1) ** torch.arange(K)[:, None] + 1e-2 * rows
    elif kind == "mixed scales":
        rows *= torch.logspace(-30, 30, K, dtype=torch.float64)[torch.randperm(K), None]
    return grad - unit_rows(rows).sum(0), rows


KINDS = ["random", "low rank", "repeated", "nearly parallel", "nearly opposite", "mixed scales"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("K", "P"), [(3, 2), (5, 40), (20, 7), (20, 300), (45, 30)])
def test_meets_the_optimality_conditions(implementation, dtype, kind, K, P):
    for _ in range(3):
        grad, rows = (value.to(dtype) for value in make_problem(kind, K, P))
        assert_optimal(project(grad, rows, dtype, implementation), grad, rows)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1, 1e-22, 1e17])
def test_long_problems_are_as_exact(kernel, kind, scale):
    """These try float32 sums first."""
    grad, rows = make_problem(kind, 6, 20_001)
    grad = scale * (grad - 40 * unit_rows(rows)[:3].sum(0))
    grad, rows = grad.float(), (rows * (1 if kind == "mixed scales" else scale)).float()
    z = project(grad, rows, torch.float32, kernel)
    assert_optimal(z, grad, rows)
    if kind != "low rank":  # Rounded, those lie at the edge of dependence, where answers differ.
        with fastcl.backend("torch"):
            assert (z - gem_project(grad, rows)).double().norm() <= 1e-6 * grad.double().norm()


@pytest.mark.parametrize("last", [1e-3, -1e-3, math.nan, math.inf])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_last_column_of_a_long_problem_can_decide(kernel, last, sign):
    """The others cancel exactly, but a sample of them has either sign."""
    grad, rows = torch.ones(40_001), torch.ones(2, 40_001)
    rows[1, :-1] = sign * torch.where(torch.arange(40_000) < 128, 311.5, -1)
    rows[1, -1] = last
    z = project(grad, rows, torch.float32, kernel, margin=0.5)
    if not math.isfinite(last):
        assert z.isnan().all()
    else:
        assert_near(z, grad if last > 0 else grad + 0.5 * rows.sum(0))


@pytest.mark.parametrize("kind", KINDS)
def test_agrees_with_cvxpy(implementation, kind):
    cp = pytest.importorskip("cvxpy")
    grad, rows = make_problem(kind, 8, 12)
    z = cp.Variable(12)
    objective = cp.Minimize(cp.sum_squares(z - grad.numpy()))
    accuracy = {"tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-11}
    cp.Problem(objective, [unit_rows(rows).numpy() @ z >= 0]).solve("CLARABEL", **accuracy)
    actual = project(grad, rows, torch.float64, implementation)
    assert (actual - torch.from_numpy(z.value)).norm() <= 1e-6 * grad.norm()


@pytest.mark.parametrize(("margin", "ridge"), [(0.5, 1e-3), (0.0, 2.0), (0.1, 0.0)])
@pytest.mark.parametrize("kind", ["random", "repeated"])
def test_published_variant_agrees_with_cvxpy(implementation, kind, margin, ridge):
    cp = pytest.importorskip("cvxpy")
    grad, rows = make_problem(kind, 6, 10)
    grad, G = 5 * grad, rows.numpy()
    v = cp.Variable(6)
    objective = cp.sum_squares(G.T @ v + grad.numpy()) + ridge * cp.sum_squares(v)
    cp.Problem(cp.Minimize(objective), [v >= margin]).solve("CLARABEL")
    actual = project(grad, rows, torch.float64, implementation, margin=margin, ridge=ridge)
    assert_near(actual, grad + torch.from_numpy(G.T @ v.value), 1e-5)


@pytest.mark.parametrize("exponent", range(3, 12))
def test_stays_feasible_at_the_edge_of_dependence(implementation, exponent):
    for K, P, rank in ((2, 3, 1), (6, 8, 1), (12, 9, 3), (16, 24, 5)):
        rows = torch.randn(K, rank, dtype=torch.float64) @ torch.randn(rank, P, dtype=torch.float64)
        rows += 10.0**-exponent * torch.randn(K, P, dtype=torch.float64)
        grad = torch.randn(P, dtype=torch.float64)
        z = project(grad, rows, torch.float64, implementation)
        assert_feasible(z, grad, rows)
        assert z.norm() <= grad.norm() * (1 + 1e-9)


@pytest.mark.parametrize(("angle", "middle"), [(1e-3, 0), (1e-6, 0), (1e-8, -1)])
def test_opposite_rows_count_as_dependent_only_below_the_limit(implementation, angle, middle):
    z = project([0.5, -1, 1], [[1, 0, 0], [-1, angle, 0]], torch.float64, implementation)
    assert z.tolist() == pytest.approx([0, middle, 1], abs=1e-3)


# Chunks have 128 columns, and Gram tiles 3 or 4 of the K + 1 rows.
@pytest.mark.parametrize(
    ("K", "P"), [(1, 2), (1, 255), (2, 256), (3, 257), (4, 513), (9, 70_001), (33, 1031)]
)
@pytest.mark.parametrize("arrange", [torch.clone, strided])
def test_equals_reference(kernel, dtype, K, P, arrange):
    grad, rows = (value.to(kernel, dtype) for value in make_problem("random", K, P))
    grad -= rows[0] * 2
    with fastcl.backend("torch"):
        expected = gem_project(grad.cpu(), rows.cpu(), margin=0.01)
    assert_near(gem_project(arrange(grad), arrange(rows), margin=0.01), expected)


@pytest.mark.parametrize(
    ("grad", "rows", "margin", "expected"),
    [
        ([-1, 1], [[1, 0], [1, 0]], 0, [0, 1]),
        ([-1, 1], [[1, 0], [0, 0]], 0, [0, 1]),
        ([-1, 1], [[1, 0], [-1, 0]], 0, [0, 1]),
        ([-1, -0.5, 1], [[1, 0, 0], [-1, 1, 0]], 0, [0, 0, 1]),
        ([-0.1, 1, 1], [[1, 0, 0], [0, 1, 0]], 0.5, [0.4, 1.5, 1]),
        ([0, 1, 1], [[1, 0, 0], [0, 1, 0]], 0.5, [0, 1, 1]),
        ([0, 0], [[1, 0], [0, 0]], 0.5, [0, 0]),
    ],
    ids=["duplicate", "zero", "opposite", "coupled", "margin", "margin unused", "zero gradient"],
)
def test_by_hand(implementation, dtype, grad, rows, margin, expected):
    rows = torch.tensor(rows, dtype=dtype)
    for layout in (rows, rows.T.contiguous().T):
        z = project(grad, layout, dtype, implementation, margin=margin)
        assert z.tolist() == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("row_scale", [1e-30, 1e-8, 0.01, 6000, 1e8, 1e30])
@pytest.mark.parametrize("scale", [1e-30, 1e-8, 0.01, 6000, 1e8, 1e30])
def test_any_scale(backend, dtype, scale, row_scale):
    z = project([-scale, scale, scale], [[row_scale, 0, 0], [0, row_scale, 0]], dtype, backend)
    assert (z.double() / scale).tolist() == pytest.approx([0, 1, 1], abs=1e-6)


def test_tiny_cross_terms(implementation, dtype):
    rows = torch.eye(66, dtype=dtype) + 1e-20
    grad = torch.randn(66, dtype=dtype)
    assert_near(project(grad, rows, dtype, implementation), grad.clamp(min=0))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["grad", "rows"])
def test_non_finite_input_gives_non_finite_result(implementation, value, where):
    inputs = {"grad": torch.ones(5), "rows": torch.ones(3, 5)}
    inputs[where].view(-1)[2] = value
    assert not project(*inputs.values(), torch.float32, implementation).isfinite().any()


@pytest.mark.parametrize("K", [0, 4])
def test_no_violation_returns_a_detached_copy(implementation, dtype, K):
    grad = torch.rand(300, dtype=dtype, device=implementation, requires_grad=True)
    z = gem_project(grad, torch.rand(K, 300).to(grad), margin=0.5, ridge=1e-3)
    assert torch.equal(z, grad)
    assert not z.requires_grad
    assert z.data_ptr() != grad.data_ptr()


@pytest.mark.parametrize("P", [70, 20_001])
@pytest.mark.parametrize("sign", [1, -1], ids=["none violated", "all violated"])
def test_out_gets_the_same_bits(implementation, dtype, P, sign):
    stacked = torch.randn(4, P, dtype=dtype, device=implementation)
    grad, rows = stacked[3], stacked[:3]
    grad += sign * rows.sum(0)
    expected = gem_project(grad, rows, margin=0.5)
    for out in (torch.empty_like(grad), strided(grad), grad):
        assert gem_project(grad, rows, margin=0.5, out=out) is out
        assert torch.equal(out, expected)


@pytest.mark.parametrize("arrange", [strided, torch.Tensor.bfloat16, torch.nn.Parameter])
def test_any_grad_can_be_its_own_out(backend, arrange):
    grad = arrange(torch.tensor([-1.0, 1, 2], device=backend))
    with torch.no_grad():
        gem_project(grad, torch.eye(3).to(grad), out=grad)
    assert grad.tolist() == [0, 1, 2]


def test_out_may_lie_between_the_rows(backend):
    stacked = torch.tensor([[1.0, 0], [-1, -1], [0, 1]], device=backend)
    gem_project(stacked[1], stacked[::2], out=stacked[1])
    assert stacked.tolist() == [[1, 0], [0, 0], [0, 1]]


def test_a_graph_notices_that_out_was_overwritten(backend):
    weight, grad = torch.ones(2, 2, device=backend)
    loss = (weight.clone().requires_grad_() * grad).sum()
    gem_project(grad, -torch.eye(2, device=backend), out=grad)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_in_inference_mode_and_compiled(backend):
    def in_place(grad):
        return gem_project(grad, torch.eye(2, device=backend), out=grad)

    compiled = torch.compile(in_place, fullgraph=True, backend="aot_eager")
    for run, mode in ((in_place, torch.inference_mode), (compiled, torch.no_grad)):
        with mode():
            grad = torch.tensor([-1.0, 1], device=backend)
            run(grad)
        assert grad.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("out_of", "error", "message"),
    [
        (lambda memory: memory[1:4], ValueError, "out must be grad itself or share no memory"),
        (lambda memory: memory[7:10], ValueError, "out must share no memory with memory_grads"),
        (lambda _: torch.zeros(4), ValueError, "out must have shape .* P = 3"),
        (lambda _: torch.zeros(3).double(), TypeError, "out must be torch.float32"),
        (lambda _: torch.zeros(3, requires_grad=True), ValueError, "out must not require"),
        (lambda _: [0, 0, 0], TypeError, "out must be a tensor"),
    ],
)
def test_a_bad_out_is_named_and_nothing_is_written(out_of, error, message):
    memory = torch.arange(-3.0, 9)
    with pytest.raises(error, match=message):
        gem_project(memory[:3], memory[6:].view(2, 3), out=out_of(memory))
    assert memory.tolist() == [*range(-3, 9)]


def test_no_parameters(implementation):
    assert project(torch.zeros(0), torch.zeros(2, 0), torch.float32, implementation).shape == (0,)


def test_half_precision(backend):
    z = project([-1, -0.5, 1], [[1, 0, 0], [-1, 1, 0]], torch.bfloat16, backend)
    assert z.dtype == torch.bfloat16
    assert z.tolist() == pytest.approx([0, 0, 1], abs=1e-6)


def test_compile_and_vmap(backend):
    grads, rows = torch.randn(4, 9, device=backend), torch.randn(3, 9, device=backend)
    expected = torch.stack([gem_project(grad, rows) for grad in grads])
    assert torch.equal(torch.vmap(gem_project, (0, None))(grads, rows), expected)
    compiled = torch.compile(gem_project, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(grads[0], rows), expected[0])


@pytest.mark.parametrize("native", [True, False])
def test_opcheck(kernel, dtype, native):
    grad, rows = (value.to(kernel, dtype) for value in make_problem("random", 3, 7))
    torch.library.opcheck(torch.ops.fastcl.project, (grad, rows, 0.5, 1e-3, native))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"grad": torch.zeros(1, 3)}, ValueError, r"grad must have shape \[P\], got \[1, 3\]"),
        ({"grad": torch.zeros(3).long()}, TypeError, "grad must have a floating-point dtype"),
        ({"memory_grads": torch.zeros(2, 4)}, ValueError, "memory_grads .* P = 3 as in grad"),
        ({"memory_grads": torch.zeros(2, 3).double()}, TypeError, "memory_grads must be torch.f"),
        ({"memory_grads": torch.zeros(2, 3, device="meta")}, ValueError, "memory_grads .* on cpu"),
        ({"memory_grads": None}, TypeError, "memory_grads must be a tensor"),
        ({"margin": -1}, ValueError, "margin must be finite and at least 0, got -1"),
        ({"ridge": math.nan}, ValueError, "ridge must be finite"),
        ({"ridge": "0"}, TypeError, "ridge must be a number"),
    ],
)
def test_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        gem_project(**{"grad": torch.zeros(3), "memory_grads": torch.zeros(2, 3)} | change)


@pytest.mark.parametrize(("K", "sizes"), [(1, [3, 0]), (7, [300, 299, 1]), (2, [20_000, 70])])
def test_shards_of_the_columns_give_the_whole_projection(implementation, dtype, K, sizes):
    grad, rows = (part.to(implementation, dtype) for part in make_problem("any", K, sum(sizes)))
    shards = list(zip(grad.split(sizes), rows.split(sizes, 1), strict=True))
    gram, both = sum(gram_of(*shard) for shard in shards), torch.cat([rows, grad[None]]).double()
    assert_near(gram, both @ both.T, 1e-12)
    joined = torch.cat([project_by_gram(*shard, gram, 0.5, 1e-3) for shard in shards])
    assert_near(joined, gem_project(grad, rows, margin=0.5, ridge=1e-3), 1e-5)
