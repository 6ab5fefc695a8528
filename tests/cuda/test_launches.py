"""What the op tests leave out: each launch variant, real devices' limits and the stream."""

import math
from functools import partial

import pytest
import torch
from emulation import AMPERE, HOPPER, SMALL, STREAM, TINY, TURING, emulated, launches_of
from helpers import assert_near
from launch_variants import (
    NARROW_COUNTS,
    assert_projects,
    check_lmn,
    check_lstm,
    check_projection,
    check_scoring,
    checks,
    count_failures,
    narrow_checks,
)
from op_cases import make_lmn_inputs, make_weights

import fastcl
from fastcl.ops import lmn

PROCESSORS = {SMALL: 2, TURING: 40, AMPERE: 108, HOPPER: 132}  # as in runtime.cpp


pytestmark = pytest.mark.usefixtures("_native_without_trial_launches")


@pytest.mark.parametrize("name", narrow_checks(PROCESSORS[SMALL]))
def test_every_variant_equals_its_reference(name):
    with emulated(SMALL) as cuda:
        narrow_checks(PROCESSORS[SMALL])[name]("cpu")
        launches = cuda.take_launches()
    assert {(launch.device, launch.stream) for launch in launches} == {(SMALL, STREAM)}
    assert len(launches) == (1 if "scoring" in name else 3 if "projection" in name else 2)


@pytest.mark.parametrize("device", PROCESSORS)
def test_those_shapes_reach_every_kernel(device, dtype):
    launches = launches_of(device, *checks(PROCESSORS[device], dtype).values())
    assert len({launch.kernel for launch in launches}) == NARROW_COUNTS[dtype]
    assert 0 in [launch.shared_bytes for launch in launches if launch.blocks == 1]  # the solver


@pytest.mark.deep
def test_values_on_the_limits_of_an_h100():
    with emulated(HOPPER):
        assert count_failures(narrow_checks(PROCESSORS[HOPPER]), "cpu") == 0


def test_a_wrong_variant_is_named_and_the_others_still_run(capsys):
    wrong = {"wrong": lambda _: assert_near(torch.ones(1), torch.zeros(1))}
    with emulated(TINY) as cuda:
        assert (
            count_failures(wrong | {"right": partial(check_lstm, 1, 2, torch.float32)}, "cpu") == 1
        )
        assert len(cuda.take_launches()) == 2
    assert "FAILED: wrong" in capsys.readouterr().out


@pytest.mark.parametrize("device", [HOPPER, TURING])
def test_lmn_keeps_only_its_states_in_shared_memory_up_to_width_128(device):
    calls = (partial(check_lmn, 2, H, M) for H, M in ((1, 128), (128, 1), (128, 128), (129, 1)))
    launches = launches_of(device, *calls)
    assert [launch.shared_bytes == 2 * 128 * 4 for launch in launches] == [True] * 6 + [False] * 2


def test_more_steps_than_32_bits_count_are_refused():
    with emulated() as cuda, pytest.raises(RuntimeError, match="sequences are too long"):
        cuda.float32.score((SMALL, STREAM), (1, 2**31, 1, 0), [], [], 0, 0, 0)


def test_solver_too_large_for_shared_memory(dtype):
    with emulated(TINY) as cuda:
        check_projection(19, 100, dtype)
        assert cuda.take_launches()[1].shared_bytes == 0


def test_more_autoencoders_than_one_launch_holds():
    with emulated(TINY) as cuda:
        check_scoring(2, 1, [1, 2] * 62)
        assert len(cuda.take_launches()) == 2


def test_offsets_beyond_32_bits():
    # Only the pages that are written ever exist.
    rows = torch.empty(2**31 + 100).as_strided((3, 70), (2**30 + 1, 1))
    with emulated():
        assert_projects(rows.normal_())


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
        lambda: check_lmn(2, 3, 140),
        lambda: check_lmn(2, 900, 1),
        lambda: check_lstm(2, 70),
        lambda: check_scoring(2, 2, [70]),
        lambda: check_projection(40, 50),
    ],
    ids=["lmn with many weights", "lmn with many units", "lstm", "scoring", "projection"],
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
    [(0, 32, 4), (2**31, 32, 4), (1, 0, 4), (1, 1025, 4), (1, 32, 48 * 1024 + 1), (133, 32, 4)],
)
def test_emulator_refuses_what_hardware_refuses(blocks, threads, shared_bytes):
    with (
        emulated() as cuda,
        pytest.raises(RuntimeError, match=r"probe: (invalid|too many)"),
    ):
        cuda.probe(HOPPER, blocks, threads, shared_bytes, blocks == 133)


def test_emulated_shared_memory_starts_as_nan():
    with emulated() as cuda:
        assert math.isnan(cuda.probe(HOPPER, 1, 1024, 48 * 1024, False))
