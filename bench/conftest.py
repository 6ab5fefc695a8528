"""Times each piece of work beside its baselines, in one pytest-benchmark group for each shape.

A benchmark module lists its `CASES` by device: a shape, and each baseline with its target or None.
A test runs once for fastcl and once for each baseline. A baseline also takes turns with fastcl, and
the ratio of their times goes into its `extra_info`.
"""

import os
from pathlib import Path
from statistics import median

import pytest
import torch
from peers import PEERS
from table import as_markdown
from timing import ROUNDS, processor, turn

import fastcl
from fastcl.ops import _extension

THREADS, OURS = 2, "fastcl"

_rows = []


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="time the GPU cases, on the GPU")
    parser.addoption("--data", type=Path, help="the folder of MNIST, for Avalanche")
    parser.addoption("--without", action="append", default=[], help="a baseline to leave out")
    parser.addoption("--peers", action="store_true", help="also time JAX and the other peers")
    parser.addoption("--rounds", type=int, default=ROUNDS, help="turns for a ratio; 1 only checks")


def pytest_configure(config):
    os.environ["JAX_PLATFORMS"] = "cpu"
    if hasattr(os, "sched_setaffinity") and not config.getoption("cuda"):
        # JAX sizes its pool by the cores that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])


def _device(config):
    return "cuda" if config.getoption("cuda") else "cpu"


def pytest_generate_tests(metafunc):
    config, module = metafunc.config, metafunc.module
    left_out = {*config.getoption("without"), *(() if config.getoption("peers") else PEERS)}
    entries = []
    for shape, targets in module.CASES.get(_device(config), []):
        if names := [name for name in targets if name not in left_out]:
            group = pytest.mark.benchmark(group=f"{module.WORK}: {_label(shape)}")
            entries += [
                pytest.param(
                    shape, name, targets.get(name), id=f"{_label(shape)}-{name}", marks=group
                )
                for name in (OURS, *names)
            ]
    metafunc.parametrize(("shape", "rival", "target"), entries)


def _label(shape):
    return ", ".join(
        f"{name}={size if isinstance(size, str) else f'{size:,}'}" for name, size in shape.items()
    )


@pytest.fixture
def device(request):
    """Also fixes the threads and the seed."""
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    return _device(request.config)


@pytest.fixture
def timer(request):
    """pytest-benchmark's fixture. A GPU machine may lack it, and then gets the ratios alone."""
    has_plugin = request.config.pluginmanager.hasplugin("benchmark")
    return request.getfixturevalue("benchmark") if has_plugin else None


@pytest.fixture
def record(request, timer, shape, rival, target):
    """Enters a baseline's row in the table: the seconds of fastcl and its own, and their ratio."""

    def enter(seconds, ratio, notes=(None, None)):
        row = {"work": request.module.WORK, "shape": _label(shape), "baseline": rival}
        _rows.append(row | {"seconds": seconds, "ratio": ratio, "target": target, "notes": notes})
        if timer:
            timer.extra_info.update(_rows[-1])

    return enter


@pytest.fixture
def race(request, timer, record, device, rival):
    """Times this test's rival. Only `ours` may use the kernels, unless `backend` says otherwise.

    A baseline that is not in `baselines` is our own call on the PyTorch references.
    """
    rounds = request.config.getoption("rounds")

    def whole(call):
        return call if device == "cpu" else lambda: (call(), torch.cuda.synchronize())

    def seconds(call, backend):
        with fastcl.backend(backend):
            return turn(whole(call))

    def run(ours, baselines, backend="torch"):
        theirs = baselines.get(rival, ours)
        with fastcl.backend("auto" if rival == OURS else backend):
            if timer and rounds == 1:
                timer.pedantic(whole(theirs))
            elif timer:
                turn(whole(theirs))
                timer(whole(theirs))
        if rival != OURS:
            pairs = [(seconds(ours, "auto"), seconds(theirs, backend)) for _ in range(rounds)]
            record([*map(median, zip(*pairs, strict=True))], median(b / a for a, b in pairs))

    return run


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["conditions"] = _conditions(config)


def pytest_terminal_summary(terminalreporter, config):
    if _rows:
        terminalreporter.section("ratios")
        terminalreporter.line(f"{_conditions(config)}\n\n{as_markdown(_rows)}")


def _conditions(config):
    types = "float32 unless a shape has a type" if _device(config) == "cuda" else "float32"
    return f"{_hardware(config)}, {types}, torch {torch.__version__}"


def _hardware(config):
    if _device(config) == "cuda":
        return torch.cuda.get_device_name()
    return f"{processor()}, {_extension.module.cpu.instruction_set()} kernels, {THREADS} threads"
