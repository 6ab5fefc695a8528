import threading

import pytest
import torch
from helpers import instruction_set, run_python

import fastcl
from fastcl.ops import _backend, _crossover, _extension, _scoring
from fastcl.ops._choice import current_backend


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that run."""
    names, kernels = [], _extension.module.cpu.float32
    monkeypatch.setattr(_scoring, "try_directly", lambda *_, **__: None)

    def recording(name, kernel):
        return lambda *arguments: (names.append(name), kernel(*arguments))

    for name in ("lmn_forward", "lmn_backward", "score", "project"):
        monkeypatch.setattr(kernels, name, recording(name, getattr(kernels, name)))
    return names


@pytest.mark.parametrize("name", ["auto", "native", "torch"])
def test_chooses_kernel_or_reference(launches, name):
    gate = fastcl.nn.AutoencoderGate([fastcl.nn.LSTMAutoencoder(1, 2)])
    with fastcl.backend(name):
        last = fastcl.nn.LMN(1, 2)(torch.ones(1, 2, 1))[1]
        gate.errors(torch.ones(1, 2, 1))
        fastcl.ops.gem_project(torch.ones(2), torch.ones(1, 2))
    with fastcl.backend("native" if name == "torch" else "torch"):
        last.sum().backward()
    expected = [] if name == "torch" else ["lmn_forward", "score", "project", "lmn_backward"]
    assert launches == expected


def test_compiled_model_follows_the_choice(launches):
    torch.compiler.reset()
    model = torch.compile(fastcl.nn.LMN(1, 2), fullgraph=True, backend="aot_eager")
    for name in ("native", "torch", "native"):
        with fastcl.backend(name):
            model(torch.ones(1, 2, 1))
    assert launches == ["lmn_forward"] * 2


def test_choice_is_per_thread_and_restored():
    default, seen = current_backend(), []
    with fastcl.backend("torch"):
        with pytest.raises(ZeroDivisionError), fastcl.backend("native"):
            _ = 1 / 0
        thread = threading.Thread(target=lambda: seen.append(current_backend()))
        thread.start()
        thread.join()
        seen.append(current_backend())
    assert seen == [default, "torch"]


def test_unknown_backend_is_named():
    with pytest.raises(ValueError, match="backend must be one of auto, native, torch, got 'gpu'"):
        fastcl.backend("gpu").__enter__()


def test_device_without_kernels():
    model, x = fastcl.nn.LMN(1, 2).to("meta"), torch.ones(3, 2, 1, device="meta")
    with fastcl.backend("auto"):
        assert model(x)[1].shape == (3, 2)
    with fastcl.backend("native"), pytest.raises(RuntimeError, match="serves the device meta"):
        model(x)


def test_without_the_extension_auto_warns_once_and_native_raises(monkeypatch):
    monkeypatch.setattr(_extension, "module", None)
    monkeypatch.setattr(_backend, "_warned", set())
    grad, rows = torch.tensor([-1.0, 1.0]), torch.tensor([[1.0, 0.0]])
    with fastcl.backend("auto"):
        with pytest.warns(RuntimeWarning, match="no native kernels"):
            fastcl.ops.gem_project(grad, rows)
        assert fastcl.ops.gem_project(grad, rows).tolist() == [0, 1]
    with fastcl.backend("native"), pytest.raises(RuntimeError, match="FASTCL_BUILD=cpu"):
        fastcl.ops.gem_project(grad, rows)


def test_import_needs_no_extra():
    code = "import sys, fastcl; print({'rich', 'sklearn', 'scipy', 'cvxpy'} & sys.modules.keys())"
    assert run_python(code).stdout == "set()\n"


@pytest.mark.parametrize(
    ("cell", "T", "H", "is_training", "takes_kernel"),
    [
        (fastcl.nn.LMN, 1, 256, True, True),
        (fastcl.nn.LMN, 1, 512, True, False),
        (fastcl.nn.LMN, 2, 512, True, True),
        (fastcl.nn.LMN, 1, 512, False, True),
        (fastcl.nn.LSTM, 1, 512, True, True),
    ],
)
def test_auto_leaves_a_kernel_that_would_lose(monkeypatch, cell, T, H, is_training, takes_kernel):
    monkeypatch.setattr(_crossover, "is_held_back", False)
    model, x = cell(2, H).requires_grad_(is_training), torch.randn(1, T, 2)
    for name, expected in (("auto", takes_kernel), ("native", True)):
        before = _extension.launch_count
        with fastcl.backend(name):
            model(x)
        assert _extension.launch_count - before == expected


def test_narrow_kernels_leave_wide_layers_to_the_reference(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    with instruction_set("generic"):
        monkeypatch.setattr(_crossover, "is_held_back", _crossover._is_held_back())
    for cell in (fastcl.nn.LMN, fastcl.nn.LSTM):
        for name, H, expected in (("auto", 128, 1), ("auto", 256, 0), ("native", 256, 1)):
            before = _extension.launch_count
            with fastcl.backend(name), torch.no_grad():
                cell(2, H)(torch.randn(2, 3, 2))
            assert _extension.launch_count - before == expected
