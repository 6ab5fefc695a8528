"""What the op tests leave out: each launch variant, real devices' limits and the stream."""

import math

import pytest
import torch
from emulation import HOPPER, SMALL, STREAM, TINY, TURING, emulated
from helpers import assert_near, ragged
from op_cases import (
    assert_lmn_equals_reference,
    assert_lstm_equals_reference,
    exact_errors,
    make_lmn_inputs,
    make_lstm_inputs,
    make_weights,
)

import fastcl
from fastcl.ops import _guard, gem_project, lmn
from fastcl.ops._scoring import score


@pytest.fixture(autouse=True)
def _native_without_trial_launches(monkeypatch):
    monkeypatch.setattr(_guard, "fault", lambda *_: "")
    with fastcl.backend("native"):
        yield


def check_lmn(B, H, M, dtype):
    inputs = make_lmn_inputs(B, 3, 2, H, M, dtype)
    inputs["x"], lengths = ragged(inputs["x"])
    assert_lmn_equals_reference(inputs, lengths)


def check_lstm(B, H, dtype):
    inputs = make_lstm_inputs(B, 3, 2, H, dtype)
    inputs["x"], lengths = ragged(inputs["x"])
    assert_lstm_equals_reference(inputs, lengths)


def check_scoring(B, D, widths, dtype):
    (x, lengths), weights = ragged(torch.randn(B, 3, D).to(dtype)), make_weights(D, widths, dtype)
    assert_near(score(x, weights, lengths), exact_errors(x, weights, lengths))


def check_projection(rows):
    grad = torch.randn(rows.shape[1]).to(rows) - rows[::2].sum(0)
    with fastcl.backend("torch"):
        expected = gem_project(grad, rows.contiguous())
    assert_near(gem_project(grad, rows), expected)


def test_every_variant_equals_its_reference(dtype):
    with emulated(SMALL) as cuda:
        for B in (1, 6):
            check_lmn(B, 19, 21, dtype)
            check_lmn(B, 163, 37, dtype)
            check_lstm(B, 17, dtype)
            check_lstm(B, 45, dtype)
            check_scoring(B, 5, [17, 3], dtype)
            check_scoring(B, 2, [3, 43], dtype)
        check_projection(torch.randn(6, 1500).to(dtype))
        launches = cuda.take_launches()
    # One or many rows, resident or streamed, for five recurrent kernels; then the projection's.
    assert len({launch.kernel for launch in launches}) == 5 * 4 + 3
    assert len(launches) == 5 * 4 + 3
    assert {(launch.device, launch.stream) for launch in launches} == {(SMALL, STREAM)}


@pytest.mark.parametrize(("device", "is_resident"), [(HOPPER, True), (TURING, False)])
def test_target_shapes_on_real_limits(device, is_resident):
    with emulated(device) as cuda:
        check_lmn(2, 128, 128, torch.float32)
        for launch in cuda.take_launches():
            assert (launch.shared_bytes > 3 * 128 * 128 * 4) == is_resident
        check_scoring(3, 4, [40, 40], torch.float32)
        check_projection(torch.randn(19, 600))


def test_solver_too_large_for_shared_memory(dtype):
    with emulated(TINY) as cuda:
        check_projection(torch.randn(19, 100).to(dtype))
        assert cuda.take_launches()[1].shared_bytes == 0


def test_more_autoencoders_than_one_launch_holds():
    with emulated(TINY) as cuda:
        check_scoring(2, 1, [1, 2] * 62, torch.float32)
        assert len(cuda.take_launches()) == 2


def test_offsets_beyond_32_bits():
    # Only the pages that are written ever exist.
    rows = torch.empty(2**31 + 100).as_strided((3, 70), (2**30 + 1, 1))
    with emulated():
        check_projection(rows.normal_())


def test_bad_length_makes_only_its_own_sample_nan():
    v, lengths = make_lmn_inputs(4, 3, 2, 5, 6), torch.tensor([0, 2, 4, -(2**40)])
    weights = make_weights(2, [3])
    # The public ops check lengths that are on the CPU, as the emulator's are.
    with emulated():
        recurrent = v["w_mh"], v["w_hm"], v["w_mm"]
        last = torch.ops.fastcl.lmn_forward(
            v["x"], v["w_xh"], *recurrent, None, None, None, lengths
        )[2]
        errors = torch.ops.fastcl.score(v["x"], weights, lengths, True)
        last_h = torch.ops.fastcl.lstm_forward(v["x"], weights[0], None, None, lengths, False)[1]
    for result in (last, errors, last_h):
        assert result.isnan().all(1).tolist() == [True, False, True, True]
    assert_near(last[1], lmn(v["x"][1:2, :2], v["w_xh"], *recurrent)[2][0])


@pytest.mark.parametrize(
    "check",
    [
        lambda: check_lmn(2, 3, 140, torch.float32),
        lambda: check_lmn(2, 900, 1, torch.float32),
        lambda: check_lstm(2, 70, torch.float32),
        lambda: check_scoring(2, 2, [2, 70], torch.float32),
        lambda: check_projection(torch.randn(40, 50)),
    ],
    ids=["lmn beyond the cache", "lmn beyond shared memory", "lstm", "scoring", "projection"],
)
def test_shape_that_no_kernel_serves(check):
    with emulated(TINY) as cuda:
        with pytest.raises(RuntimeError, match="too large for the"):
            check()
        with fastcl.backend("auto"):
            check()
        assert cuda.take_launches() == []


@pytest.mark.parametrize(
    ("blocks", "threads", "shared_bytes"),
    [(0, 32, 4), (2**31, 32, 4), (1, 0, 4), (1, 1025, 4), (1, 32, 48 * 1024 + 1)],
)
def test_emulator_refuses_what_hardware_refuses(blocks, threads, shared_bytes):
    with emulated() as cuda, pytest.raises(RuntimeError, match="launch the probe: invalid"):
        cuda.probe(HOPPER, blocks, threads, shared_bytes)


def test_emulated_shared_memory_starts_as_nan():
    with emulated() as cuda:
        assert math.isnan(cuda.probe(HOPPER, 1, 1024, 48 * 1024))
