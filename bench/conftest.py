"""Times each piece of work beside its baselines, and reports the ratios.

A benchmark module lists its `CASES` by device: a shape, and each baseline with its target or None.
"""

import json
import os
import platform
import re
from collections import defaultdict
from pathlib import Path
from statistics import median

import pytest
import torch
from table import as_markdown
from timing import ROUNDS, turn

import fastcl
from fastcl.ops import _extension

THREADS = 2

_rows = []


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="time the GPU cases, on the GPU")
    parser.addoption("--data", type=Path, help="the folder of MNIST and its strokes")
    parser.addoption("--without", action="append", default=[], help="a baseline to leave out")
    parser.addoption("--save", type=Path, help="write the ratios to this file, for publish.py")


def pytest_configure(config):
    os.environ["JAX_PLATFORMS"] = "cpu"
    if hasattr(os, "sched_setaffinity") and not config.getoption("cuda"):
        # JAX sizes its pool by the cores that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])


def _device(config):
    return "cuda" if config.getoption("cuda") else "cpu"


def pytest_generate_tests(metafunc):
    cases = metafunc.module.CASES.get(_device(metafunc.config), [])
    left_out = metafunc.config.getoption("without")
    entries = [
        (shape, {name: target for name, target in targets.items() if name not in left_out})
        for shape, targets in cases
    ]
    metafunc.parametrize(("shape", "targets"), entries, ids=[_label(shape) for shape, _ in cases])


def _label(shape):
    return ", ".join(f"{name}={size:,}" for name, size in shape.items())


@pytest.fixture
def device(request):
    """Also fixes the threads and the seed."""
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    return _device(request.config)


@pytest.fixture
def record(device, shape, targets):
    """Enters one row in the table."""

    def enter(work, baseline, seconds, ratio, notes=(None, None)):
        row = {"work": work, "shape": _label(shape), "baseline": baseline, "notes": notes}
        _rows.append(row | {"seconds": seconds, "ratio": ratio, "target": targets[baseline]})

    return enter


@pytest.fixture
def race(record, device, targets):
    """Times `ours` against each baseline's call. Only ours may use the kernels.

    A baseline that is not in `baselines` is our own call on the PyTorch references.
    `scales` multiply times.
    """

    def seconds(call, backend):
        with fastcl.backend(backend):
            return turn(call if device == "cpu" else lambda: (call(), torch.cuda.synchronize()))

    def run(work, ours, baselines, scales=None):
        own, theirs, ratios = [], defaultdict(list), defaultdict(list)
        for _ in range(ROUNDS):
            own.append(seconds(ours, "auto"))
            for name in targets:
                taken = (scales or {}).get(name, 1) * seconds(baselines.get(name, ours), "torch")
                theirs[name].append(taken)
                ratios[name].append(taken / own[-1])
        for name in targets:
            record(work, name, (median(own), median(theirs[name])), median(ratios[name]))

    return run


def pytest_terminal_summary(terminalreporter, config):
    if not _rows:
        return
    conditions = f"{_hardware(config)}, float32, torch {torch.__version__}"
    terminalreporter.section("ratios")
    terminalreporter.line(f"{conditions}\n\n{as_markdown(_rows)}")
    if path := config.getoption("save"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"conditions": conditions, "rows": _rows}, indent=1))


def _hardware(config):
    if _device(config) == "cuda":
        return torch.cuda.get_device_name()
    listing = Path("/proc/cpuinfo")
    model = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    name = model[1] if model else platform.machine()
    return f"{name}, {_extension.module.cpu.instruction_set()} kernels, {THREADS} threads"
