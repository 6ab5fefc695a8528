import contextlib
from unittest import mock

import pytest
import torch
from emulation import emulated
from helpers import instruction_set, instruction_sets

import fastcl
from fastcl.experiments.methods import METHODS, registry
from fastcl.experiments.recipe import SETTINGS
from fastcl.ops import _guard


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run on the GPU, and fail without one")
    parser.addoption("--simulate", action="store_true", help="run tests/devices on a simulated one")


def pytest_ignore_collect(collection_path, config):
    has_device = config.getoption("cuda") or config.getoption("simulate")
    return True if collection_path.name == "devices" and not has_device else None


def pytest_configure(config):
    if config.getoption("cuda"):
        if not torch.cuda.is_available():
            raise pytest.UsageError("--cuda needs a GPU, and torch sees none")
        torch.backends.cudnn.allow_tf32 = (
            False  # The references must be good enough to compare with.
        )


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("cuda"):
        kernels, usual, reference = ["cuda"], "cuda", "cuda reference"
    else:
        kernels, usual, reference = [*instruction_sets(), "emulated cuda"], "native", "reference"
    targets = {
        "kernel": kernels,
        "implementation": [*kernels, reference],
        "backend": [usual, reference],
    }
    for name in targets.keys() & metafunc.fixturenames:
        metafunc.parametrize(name, targets[name], indirect=True)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _registrations_are_undone():
    with mock.patch.dict(METHODS), mock.patch.dict(SETTINGS), mock.patch.dict(registry._brought):
        yield


def run_on(target):
    """Yields the device of `target`, with its backend and kernels in force."""
    with contextlib.ExitStack() as stack:
        # Under "native", a missing kernel fails rather than skips: a broken build cannot pass.
        stack.enter_context(fastcl.backend("torch" if target.endswith("reference") else "native"))
        if target == "emulated cuda":
            stack.enter_context(emulated())
        elif target in ("generic", "avx2", "avx512", "avx512bf16"):
            stack.enter_context(instruction_set(target))
        yield "cuda" if target.startswith("cuda") else "cpu"


@pytest.fixture
def kernel(request):
    """Runs a test on every build of the kernels."""
    yield from run_on(request.param)


@pytest.fixture
def implementation(request):
    """Runs a test on every build of the kernels, and on the reference."""
    yield from run_on(request.param)


@pytest.fixture
def backend(request):
    """Runs a test on the kernels that a user would get, and on the reference."""
    yield from run_on(request.param)


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def _native_without_trial_launches(monkeypatch):
    monkeypatch.setattr(_guard, "fault", lambda *_: "")
    with fastcl.backend("native"):
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
