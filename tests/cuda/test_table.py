"""Which kernel a layer gets on which GPU, and how the wide one is launched."""

from functools import partial

import pytest
import torch
from emulation import AMPERE, HOPPER, OLD_CODE, SMALL, TURING, emulated, launches_of, stuck_stamps
from helpers import tf32
from launch_variants import HALVES, WIDE_COUNTS, check_lmn, check_lstm, check_scoring, wide_checks
from op_cases import flat_lstm, make_lstm_inputs

import fastcl
from fastcl.nn import LSTM
from fastcl.ops import _extension

TILES = wide_checks(torch.float32) | wide_checks(torch.bfloat16)  # float16 has the latter's tiles.

pytestmark = pytest.mark.usefixtures("_native_without_trial_launches")


@pytest.mark.parametrize(
    ("device", "dtype", "lmn", "lstm"),
    [
        (HOPPER, torch.float32, (136, 512), (116, 1024)),
        (HOPPER, torch.bfloat16, (136, 512), (116, 1024)),
        (HOPPER, torch.float64, (96, 96), (82, 82)),
        (AMPERE, torch.float32, (128, 512), (97, 864)),
        (AMPERE, torch.float16, (128, 512), (97, 1024)),
        (TURING, torch.float32, (128, 128), (59, 59)),
        (OLD_CODE, torch.float32, (136, 136), (116, 116)),
    ],
)
def test_every_width_up_to_the_limits_in_the_manual_has_a_kernel(device, dtype, lmn, lstm):
    """Each pair is the widest layer for a narrow kernel, and for any."""
    cpu, widths = torch.device("cpu"), range(1, 1100)
    for op, repeats, (narrow, widest) in (("lmn", 2, lmn), ("lstm", 1, lstm)):
        with emulated(device):
            choices = {H: _extension.cuda_choice(op, cpu, dtype, *[H] * repeats) for H in widths}
        assert [H for H in widths if choices[H].serves] == [*range(1, widest + 1)]
        assert [H for H in widths if choices[H].is_wide] == [*range(narrow + 1, widest + 1)]


@pytest.mark.parametrize("dtype", WIDE_COUNTS, ids=str)
def test_the_wide_shapes_reach_every_wide_kernel_under_auto(dtype):
    calls = [partial(check, "cpu") for check in wide_checks(dtype).values()]
    with fastcl.backend("auto"):
        launches = launches_of(HOPPER, *calls)
    assert len({launch.kernel for launch in launches}) == WIDE_COUNTS[dtype]
    assert [launch.is_cooperative for launch in launches] == [False, True] * 2 * len(calls)


@pytest.mark.deep
@pytest.mark.parametrize("name", TILES)
def test_every_tile_equals_its_reference(name):
    with emulated(HOPPER):
        TILES[name]("cpu")


@pytest.mark.parametrize(("B", "blocks"), [(1, 8), (16, 128), (17, 72), (5000, 128)])
def test_a_batch_is_spread_over_the_groups_that_can_be_resident(B, blocks):
    launches = launches_of(HOPPER, lambda: LSTM(1, 256)(torch.zeros(B, 1, 1)))
    assert launches[-1].blocks == blocks


@pytest.mark.parametrize(
    ("device", "check"),
    [
        (SMALL, partial(check_lstm, 1, 257)),
        (TURING, partial(check_lstm, 1, 60)),
        (HOPPER, partial(check_lstm, 1, 1025)),
        (HOPPER, partial(check_lstm, 1, 128, torch.float64)),
        (HOPPER, partial(check_lmn, 1, 513, 512)),
        (HOPPER, partial(check_scoring, 1, 2, [1025])),
    ],
    ids=["too few processors", "turing", "lstm", "float64", "lmn", "scoring"],
)
def test_what_no_kernel_serves_takes_the_reference(device, check):
    with emulated(device) as cuda:
        with pytest.raises(RuntimeError, match=r"sizes \(.*\) are too large for the"):
            check()
        with fastcl.backend("auto"):
            check()
        assert cuda.take_launches() == []


@pytest.mark.filterwarnings("ignore:TF32 acceleration on top of oneDNN")
def test_with_tf32_off_wide_float32_is_exact():
    with emulated() as cuda, tf32(False):
        with pytest.raises(RuntimeError, match="keeps 16 bits of each product, and TF32 is off"):
            check_lstm(1, 121)
        with fastcl.backend("auto"):
            check_lstm(2, 121, tolerance=2e-6)
            check_lmn(2, 140, 140, tolerance=2e-6)
            check_scoring(2, 2, [121])
            assert cuda.take_launches() == []
            check_lstm(1, 9)
            check_lstm(1, 121, torch.bfloat16)
            assert len(cuda.take_launches()) == 2 + 4


def test_the_switch_for_recurrent_layers_alone_counts_too(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    with emulated(), pytest.raises(RuntimeError, match="TF32 is off"):
        check_lstm(1, 121)


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_only_a_narrow_layer_widens_half_precision(half):
    with emulated(HOPPER):
        for H, dtype in ((116, torch.float32), (117, half)):
            assert flat_lstm(**make_lstm_inputs(1, 1, 1, H, half))[0].dtype == dtype


@pytest.mark.parametrize("bit", [0, 1])
@pytest.mark.parametrize("check", [partial(check_lstm, 1, 121), partial(check_lmn, 1, 140, 140)])
def test_a_broken_stamp_is_noticed(check, bit):
    with emulated(), stuck_stamps(bit), pytest.raises(RuntimeError, match="deadlock"):
        check()
