import numpy as np
import torch
from peers import CVXPY, QUADPROG, TORCHJD

from fastcl.ops import gem_project

WORK, READS, COPY = "Projection", "memory-read limit", "copy limit"
LARGE, OTHERS = {"K": 19, "P": 11_000_000}, {CVXPY: None, "reference": None}
CASES = {
    "cpu": [
        ({"K": 9, "P": 1_250_000, "violated": "all"}, {QUADPROG: None, TORCHJD: None, **OTHERS}),
        (LARGE | {"violated": "all"}, {READS: 0.6, QUADPROG: 3, TORCHJD: 2, **OTHERS}),
        (LARGE | {"violated": "none"}, {READS: 0.6}),
        (LARGE | {"violated": "all", "out": "given"}, {READS: 0.6}),
        (LARGE | {"violated": "none", "out": "given"}, {READS: 0.6}),
    ],
    "cuda": [(LARGE | {"violated": "all"}, {COPY: 0.7, "reference": None})],
}


def by_quadprog(gram, dots):
    import quadprog

    return quadprog.solve_qp(gram, -dots, np.eye(len(dots)), np.zeros(len(dots)))[0]


def by_cvxpy(gram, dots):
    import cvxpy

    v, scale = cvxpy.Variable(len(dots), nonneg=True), gram.max()
    objective = cvxpy.quad_form(v, gram / scale, assume_PSD=True) / 2 + dots / scale @ v
    cvxpy.Problem(cvxpy.Minimize(objective)).solve()
    return v.value


def with_solver(solve, grad, rows):
    """torch's float32 products around a solver of the dual."""
    gram, dots = ((rows @ other).double().numpy() for other in (rows.T, grad))
    return torch.addmv(grad, rows.T, torch.from_numpy(solve(gram, dots)).float())


def by_torchjd(stacked):
    from torchjd.aggregation import DualProj

    aggregator = DualProj(torch.eye(len(stacked))[-1])
    return lambda: aggregator(stacked)


def test_projection(race, device, shape, rival):
    K, P, violated, *_ = shape.values()
    stacked = torch.randn(K + 1, P, device=device)
    rows, grad = stacked[:K], stacked[K]
    grad += (-0.1 if violated == "all" else 0.1) * rows.sum(0)

    baselines = {
        QUADPROG: lambda: with_solver(by_quadprog, grad, rows),
        CVXPY: lambda: with_solver(by_cvxpy, grad, rows),
    }
    if rival == TORCHJD:
        baselines[TORCHJD] = by_torchjd(stacked)
    if rival in baselines:
        torch.testing.assert_close(baselines[rival](), gem_project(grad, rows), rtol=0, atol=0.02)
    baselines[READS] = (lambda: (rows.sum(), rows.sum())) if violated == "all" else rows.sum
    if rival == COPY:
        # The projection reads K + 1 vectors twice and writes one. A copy moves each byte twice.
        source, target = torch.ones(2, (2 * K + 3) * P // 2, device=device)
        baselines[COPY] = lambda: target.copy_(source)
    out = torch.zeros_like(grad) if "out" in shape else None
    race(lambda: gem_project(grad, rows, out=out), baselines)
