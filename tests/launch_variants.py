"""Shapes that reach every CUDA kernel, and each path within it.

As a program, this compares them with their references on the GPU. It needs only torch.
"""

import sys
import traceback
from collections import Counter
from functools import partial

import torch
from helpers import assert_near, ragged, tf32
from op_cases import (
    assert_lmn_equals_reference,
    assert_lstm_equals_reference,
    exact_errors,
    make_lmn_inputs,
    make_lstm_inputs,
    make_weights,
)

import fastcl
from fastcl.ops import gem_project
from fastcl.ops._scoring import score

HALVES = torch.float16, torch.bfloat16
# One or many rows for five recurrent kernels; the projection's three; and the LMN's two passes for
# each width in registers.
NARROW_COUNTS = {torch.float32: 5 * 2 + 3 + 2 * 3, torch.float64: 5 * 2 + 3 + 2}
# Two passes for each of the LSTM's tiles and the LMN's, and the one that prepares the workspace.
WIDE_COUNTS = dict.fromkeys((torch.float32, *HALVES), 2 * (5 + 2) + 1)
KERNELS = sum(NARROW_COUNTS.values()) + sum(WIDE_COUNTS.values())
STEPS = 3


def check_lmn(B, H, M, dtype=torch.float32, device="cpu", steps=STEPS, **options):
    inputs = make_lmn_inputs(B, steps, 2, H, M, dtype, device)
    inputs["x"], lengths = ragged(inputs["x"])
    assert_lmn_equals_reference(inputs, lengths, **options)


def check_lstm(B, H, dtype=torch.float32, device="cpu", steps=STEPS, **options):
    inputs = make_lstm_inputs(B, steps, 2, H, dtype, device)
    inputs["x"], lengths = ragged(inputs["x"])
    assert_lstm_equals_reference(inputs, lengths.to(device), **options)


def check_scoring(B, D, widths, dtype=torch.float32, device="cpu"):
    x, lengths = ragged(torch.randn(B, STEPS, D).to(device, dtype))
    weights = make_weights(D, widths, dtype, device)
    assert_near(score(x, weights, lengths), exact_errors(x, weights, lengths))


def check_wide(check, *arguments, **options):
    """The last two `arguments` are the dtype and the device."""
    with tf32(True):
        check(*arguments, tolerance=1e-4 if arguments[-2] == torch.float32 else None, **options)


def check_projection(K, P, dtype=torch.float32, device="cpu"):
    assert_projects(torch.randn(K, P).to(device, dtype))


def assert_projects(rows):
    grad = torch.randn(rows.shape[1]).to(rows) - rows[::2].sum(0)
    actual = gem_project(grad, rows)
    with fastcl.backend("torch"):
        assert_near(actual, gem_project(grad.cpu(), rows.cpu().contiguous()))


def checks(processors, dtype):
    """Functions of a device, by name, for a GPU with this many multiprocessors."""
    many = processors + 3  # Blocks then take four rows each.
    cases = [
        ("in registers", check_lmn, 2, 19, 32),
        ("in registers in float32", check_lmn, 2, 64, 33),
        *[("in shared memory", check_lmn, B, 129, 3) for B in (1, many)],
        *[("in shared memory", check_lstm, B, 17) for B in (1, many)],
        *[("in shared memory", check_scoring, B, 5, [17, 3]) for B in (1, many)],
        ("more outputs than a block takes at once", check_lmn, 1, 1027, 1),
        ("ten warps on one tile", check_projection, 4, 1024 * many + 1),
        ("three warps on each tile", check_projection, 9, 1500),
        ("one warp on each tile", check_projection, 19, 256 * many + 1),
        ("padded rows, several blocks of tiles", check_projection, 41, 100),
        ("the solver in global memory", check_projection, 121, 130),
    ]
    if dtype == torch.float32:
        cases += [("in registers", check_lmn, 2, *sizes) for sizes in ((128, 128), (65, 127))]
    return {
        f"{check.__name__}{tuple(sizes)}, {kind}, {dtype}": partial(check, *sizes, dtype)
        for kind, check, *sizes in cases
    }


def wide_checks(dtype, B=2, steps=STEPS):
    """The same for the wide kernel: the narrowest layer of each tile, and the widest of all."""
    cases = [(check_lstm, H) for H in (121, 129, 257, 513, 769, 1024)]
    cases += [(check_lmn, H, M) for H, M in ((139, 150), (257, 256), (512, 512))]
    return {
        f"{check.__name__}{(B, *sizes)}, wide, {dtype}": partial(
            check_wide, check, B, *sizes, dtype, steps=steps
        )
        for check, *sizes in cases
    }


def narrow_checks(processors):
    return checks(processors, torch.float32) | checks(processors, torch.float64)


def count_failures(named_checks, device, may_refuse=False):
    outcomes = Counter()
    for name, check in named_checks.items():
        torch.manual_seed(0)
        try:
            with fastcl.backend("native"):
                check(device)
            outcome = "passed"
        except (AssertionError, RuntimeError) as error:
            outcome = "refused" if may_refuse and "too large for" in str(error) else "FAILED"
            print(f"{outcome}: {name}\n{traceback.format_exc(-2)}", flush=True)
        outcomes[outcome] += 1
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return outcomes["FAILED"]


if __name__ == "__main__":
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    # An H100 has room for every layer, and a smaller GPU for some.
    failures = count_failures(narrow_checks(processors), "cuda", processors < 128)
    for dtype in WIDE_COUNTS:
        failures += count_failures(wide_checks(dtype, 19, 6), "cuda", processors < 128)
    sys.exit(failures > 0)
