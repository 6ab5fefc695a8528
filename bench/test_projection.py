import numpy as np
import torch

from fastcl.ops import gem_project

QUADPROG, CVXPY, TORCHJD = "Gram + quadprog", "Gram + cvxpy", "TorchJD"
READS, COPY = "memory-read limit", "copy limit"
CASES = {
    "cpu": [
        ({"K": 9, "P": 1_250_000}, {QUADPROG: None, CVXPY: None, TORCHJD: None, "reference": None}),
        (
            {"K": 19, "P": 11_000_000},
            {QUADPROG: 3, READS: 0.5, CVXPY: None, TORCHJD: None, "reference": None},
        ),
    ],
    "cuda": [({"K": 19, "P": 11_000_000}, {COPY: 0.7, "reference": None})],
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


def test_projection(race, device, shape, targets):
    K, P = shape.values()
    stacked = torch.randn(K + 1, P, device=device)
    rows, grad = stacked[:K], stacked[K]
    grad -= 0.1 * rows.sum(0)  # Every row is violated, and so read.

    baselines = {
        QUADPROG: lambda: with_solver(by_quadprog, grad, rows),
        CVXPY: lambda: with_solver(by_cvxpy, grad, rows),
    }
    if TORCHJD in targets:
        baselines[TORCHJD] = by_torchjd(stacked)
    for name in baselines.keys() & targets.keys():
        torch.testing.assert_close(baselines[name](), gem_project(grad, rows), rtol=0, atol=0.02)
    baselines[READS] = rows.sum
    if COPY in targets:
        # The projection reads K + 1 vectors twice and writes one. A copy moves each byte twice.
        source, target = torch.ones(2, (2 * K + 3) * P // 2, device=device)
        baselines[COPY] = lambda: target.copy_(source)
    race("Projection", lambda: gem_project(grad, rows), baselines, {READS: 2})
