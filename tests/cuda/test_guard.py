from functools import partial
from unittest import mock

import pytest
import torch
from emulation import HOPPER, SMALL, WITHOUT_KERNEL_IMAGE, emulated, launches_of, stuck_stamps
from helpers import assert_near

import fastcl
from fastcl import _installation
from fastcl.nn import LMN, LSTM, AutoencoderGate, LSTMAutoencoder
from fastcl.ops import _backend, _extension, _guard, _lmn, _lstm, gem_project

X = torch.linspace(-1, 1, 12).view(2, 3, 2)


@pytest.fixture(autouse=True)
def _first_use(monkeypatch):
    monkeypatch.setattr(_guard, "_faults", {})
    monkeypatch.setattr(_backend, "_warned", set())
    with fastcl.backend("auto"):
        yield


def call_of(op):
    model, gate = LMN(2, 3), AutoencoderGate([LSTMAutoencoder(2, 3)])
    return {
        "lmn": lambda: model(X)[1],
        "score": lambda: gate.errors(X),
        "project": lambda: gem_project(X[0, 0], X[1]),
    }[op]


def assert_falls_back(call, message):
    with fastcl.backend("torch"):
        expected = call()
    with pytest.warns(RuntimeWarning, match=message):
        assert torch.equal(call(), expected)
    assert torch.equal(call(), expected)  # A second warning would be an error.
    with fastcl.backend("native"), pytest.raises(RuntimeError, match=message):
        call()


@pytest.mark.parametrize(
    ("op", "trial", "own"), [("lmn", 2, 1), ("score", 1, 1), ("project", 3, 3)]
)
def test_checks_once_and_leaves_the_random_state(op, trial, own):
    call = call_of(op)
    random_state = torch.get_rng_state()
    with emulated() as cuda:
        for expected in (trial + own, own):
            call()
            assert len(cuda.take_launches()) == expected
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("op", ["lmn", "score", "project"])
def test_launch_error(op):
    with emulated(WITHOUT_KERNEL_IMAGE):
        assert_falls_back(call_of(op), f"{op} kernel failed its check .* no kernel image")


@pytest.mark.parametrize(
    ("op", "name", "position", "wrong"),
    [
        ("lmn", "lmn_forward", 6, 0),  # drops the bias
        ("lmn", "lmn_backward", 6, 0),  # drops the gradient of `last`
        ("score", "score", 4, 0),  # drops the lengths
        ("project", "project", 6, 9.0),  # adds a ridge
    ],
)
def test_wrong_result(monkeypatch, op, name, position, wrong):
    with emulated() as cuda:
        right = getattr(cuda.float32, name)
        monkeypatch.setattr(
            cuda.float32, name, lambda *a: right(*a[:position], wrong, *a[position + 1 :])
        )
        assert_falls_back(call_of(op), "differs from the PyTorch reference")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("cell", "width"), [(LMN, 140), (LSTM, 124)])
def test_a_broken_wide_kernel_is_caught_and_leaves_the_narrow_ones_in_use(cell, width, dtype):
    wide, narrow, x = cell(2, width).to(dtype), cell(2, 3), X.to(dtype)
    with emulated() as cuda, stuck_stamps(1):
        assert_falls_back(lambda: wide(x)[1], f"failed its check on cpu in {dtype}")
        cuda.take_launches()
        narrow(X)
        assert len(cuda.take_launches()) == 1


def test_the_wide_kernel_is_checked_once_at_each_size():
    with emulated() as cuda:
        for width, expected in ((124, 3), (124, 1), (125, 3)):
            LSTM(2, width)(X[:, :1])
            assert sum(launch.is_cooperative for launch in cuda.take_launches()) == expected


@pytest.mark.parametrize("spoilt", [7, -1], ids=["the eighth row", "the row past all tiles"])
def test_the_check_fills_every_tile_and_more(monkeypatch, spoilt):
    def forward(x, *others):
        batches.append(len(x))
        results = launch(x, *others)
        if results[0].shape[2] == 124:
            results[0][spoilt] = 0
        return results

    batches, launch = [], _lstm._forward
    monkeypatch.setattr(_lstm, "_forward", forward)
    with emulated() as cuda:
        layer = LSTM(2, 124)
        assert_falls_back(lambda: layer(X)[1], "differs from the PyTorch reference")
        rows = cuda.float32.choose_lstm(SMALL, 124).rows_at_once
    assert batches[-1] > rows >= 8


@pytest.mark.parametrize("H", [128, 512, 1024])
def test_its_batch_is_not_spread_thin_on_a_large_gpu(H):
    """A launch spreads a small batch over idle processors, a row or two to a tile."""
    with emulated(HOPPER) as cuda:
        rows = cuda.float32.choose_lstm(HOPPER, H).rows_at_once
    blocks = []
    for B in (1, rows + 1):
        call = partial(LSTM(2, H).requires_grad_(False), torch.zeros(B, 1, 2))
        with mock.patch.object(_guard, "fault", return_value=""):
            blocks.append(launches_of(HOPPER, call)[-1].blocks)
    assert rows + 1 > 8 * (blocks[1] // blocks[0])


def test_an_unrelated_error_is_raised_and_not_kept(monkeypatch):
    def failing(*_, **__):
        raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")

    call = call_of("lmn")
    with emulated() as cuda:
        with monkeypatch.context() as patch:
            patch.setattr(_lmn, "_forward_results", failing)
            with pytest.raises(RuntimeError, match="CUBLAS_STATUS_ALLOC_FAILED"):
                call()
        call()
        assert len(cuda.take_launches()) == 3


@pytest.mark.parametrize(
    ("earlier", "message"), [([], "illegal access$"), ([None], "unusable .* FASTCL_BACKEND=torch")]
)
def test_a_lost_device_gets_no_promise_of_a_fallback(monkeypatch, earlier, message):
    """It is lost either before the check, or by it."""
    monkeypatch.setattr(
        _guard, "_use", mock.Mock(side_effect=[*earlier, RuntimeError("illegal access")])
    )
    with emulated(WITHOUT_KERNEL_IMAGE), pytest.raises(RuntimeError, match=message):
        call_of("lmn")()
    assert not _guard._faults


def test_build_without_cuda(monkeypatch):
    with emulated(), monkeypatch.context() as patch:
        patch.setattr(_extension, "cuda", None)
        assert_falls_back(call_of("lmn"), "built without CUDA kernels")


def test_waits_for_a_graph_capture_to_end():
    call = call_of("lmn")
    with emulated() as cuda:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_extension, "is_capturing", lambda device: True)
            call()
        assert len(cuda.take_launches()) == 1
        call()
        assert len(cuda.take_launches()) == 3


@pytest.mark.parametrize(
    "inside",
    [
        torch.inference_mode(),
        torch.autocast("cpu", torch.bfloat16),
        lambda run: torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager"),
        lambda run: lambda x: torch.vmap(run)(x[None])[0],
    ],
    ids=["inference", "autocast", "compile", "vmap"],
)
def test_first_use_in_any_mode(inside):
    torch.compiler.reset()
    model = LMN(2, 3)
    expected = model(X)[1]
    with emulated() as cuda:
        assert_near(inside(lambda x: model(x)[1])(X), expected)
        assert len(cuda.take_launches()) == 3


@pytest.mark.parametrize(
    ("device", "outcome"),
    [
        (SMALL, "every kernel matches its PyTorch reference"),
        (WITHOUT_KERNEL_IMAGE, "takes the PyTorch reference: CUDA fail"),
    ],
)
@pytest.mark.filterwarnings("ignore:fastcl's lmn kernel")
def test_info_shows_the_outcome(monkeypatch, device, outcome):
    monkeypatch.setattr(_installation, "_gpus", lambda: {torch.device("cpu"): "Some GPU"})
    with emulated(device):
        assert outcome in _installation.describe_installation()["cpu"]
