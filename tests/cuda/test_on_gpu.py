"""What only hardware can show. These run under `pytest --cuda`."""

import runpy
from pathlib import Path

import pytest
import torch
from helpers import assert_near, tf32

import fastcl
from fastcl.nn import LMN, LSTM, AutoencoderGate, LSTMAutoencoder
from fastcl.ops import gem_project


@pytest.fixture(autouse=True)
def _gpu(request):
    if not request.config.getoption("cuda"):
        pytest.skip("needs --cuda")
    with fastcl.backend("native"), tf32(True):
        yield


def all_ops(device="cuda"):
    """A function that runs every kernel, and its input."""
    has_wide = torch.cuda.get_device_capability(device) >= (8, 0)
    model, wide = LMN(3, 40).to(device), LSTM(3, 200 if has_wide else 20).to(device)
    gate = AutoencoderGate([LSTMAutoencoder(3, 8), LSTMAutoencoder(3, 20)]).to(device)
    x, lengths = torch.randn(5, 9, 3, device=device), torch.tensor([9, 1, 4, 2, 9], device=device)

    def run():
        last = model(x, lengths)[1]
        (grad,) = torch.autograd.grad(last.square().sum(), model.w_mm)
        (wide_grad,) = torch.autograd.grad(wide(x, lengths)[1].square().sum(), wide.weight)
        return [
            last.detach(),
            grad,
            wide_grad,
            gate.errors(x, lengths),
            gem_project(-last[0], last[1:]),
        ]

    return run, x


def test_graph_replay_sees_new_inputs():
    run, x = all_ops()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    with torch.cuda.graph(graph, stream=side):
        results = run()
    x.normal_()
    graph.replay()
    for replayed, fresh in zip(results, run(), strict=True):
        assert_near(replayed, fresh)


def test_a_gim_step_in_a_graph(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/cuda_graph.py"))
    assert float(capsys.readouterr().out.split()[-1]) > 0.95


def test_launches_on_two_streams_share_no_mail():
    calls, streams = [all_ops()[0] for _ in "ab"], [torch.cuda.Stream() for _ in "ab"]
    expected, results = [run() for run in calls], []
    torch.cuda.synchronize()
    for run, stream in 10 * [*zip(calls, streams, strict=True)]:
        with torch.cuda.stream(stream):
            results.append(run())
    torch.cuda.synchronize()
    for actual, wanted in zip(results, 10 * expected, strict=True):
        assert all(map(torch.equal, actual, wanted))


@pytest.mark.parametrize("start", [torch.nn.init.eye_, torch.nn.init.orthogonal_])
def test_a_wide_memory_does_not_drift_over_20000_steps(start):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs the wide kernel")
    model, x = LMN(3, 144), torch.randn(1, 20_000, 3)
    start(model.w_mm)
    model.w_mh.data.zero_()  # With feedback, the recurrence itself would amplify any rounding.
    with torch.no_grad():
        actual = model.cuda()(x.cuda())[1]
        assert_near(actual, model.cpu().double()(x.double())[1], 1e-2)


def test_follows_the_current_stream():
    run, x = all_ops()
    expected, values = run(), x.clone()
    x.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A kernel on another stream would run now, and see zeros.
        x.copy_(values)
        results = run()
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_never_waits_for_the_device():
    run, _ = all_ops()
    expected = run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, results, expected))


def test_follows_the_tensors_device():
    run, _ = all_ops(torch.device("cuda", torch.cuda.device_count() - 1))
    results = run()
    assert torch.cuda.current_device() == 0
    with fastcl.backend("torch"), tf32(False):
        for ours, theirs in zip(results, run(), strict=True):
            assert_near(ours, theirs, 1e-3)


@pytest.mark.parametrize("name", ["native", "torch"])
def test_bad_length_makes_only_its_own_sample_nan(name):
    model, gate = LMN(2, 4).cuda(), AutoencoderGate([LSTMAutoencoder(2, 3)]).cuda()
    x, lengths = torch.randn(3, 4, 2, device="cuda"), torch.tensor([0, 2, 5], device="cuda")
    with fastcl.backend(name):
        for result in (model(x, lengths)[1], gate.errors(x, lengths)):
            assert result.isnan().all(1).tolist() == [True, False, True]


def test_rows_past_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    rows = torch.zeros(9, 2**28 + 3, device="cuda")
    grad = torch.zeros_like(rows[0])
    rows[8, -2], grad[-2], grad[-1] = 1, -1, 2
    assert gem_project(grad, rows)[-2:].tolist() == [0, 2]
