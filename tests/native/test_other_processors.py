"""The CPU kernels on emulated processors, against this one's, which the op tests check."""

import platform
import subprocess
import sys

import pytest
import torch
from helpers import assert_near
from native_builds import ROOT, cmake_build, require

from fastcl.ops import _extension

WITHOUT_TORCH = """
import array, os, sys
sys.path.insert(0, os.path.dirname(sys.argv[1]))
from _C import cpu
grad, row, result = (array.array("f", values) for values in ([-1, 1], [1, 0], [9, 9]))
cpu.float32.project(1, 1, 2, 2, 1, 0, 0, *(a.buffer_info()[0] for a in (grad, row, result)), 0, 0)
print(cpu.instruction_set(), result.tolist())
"""

TOLERANCES = {"float32": 2e-5, "float64": 1e-12, "bfloat16": 1e-2}

pytestmark = [
    pytest.mark.deep,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="starts from x86-64"),
]


def driver(name, *options):
    main = f"-DFASTCL_DRIVER={ROOT / 'tests/native/driver.cpp'}"
    return (
        cmake_build(name, ROOT / "csrc", "driver", "-DCMAKE_BUILD_TYPE=Release", main, *options)
        / "driver"
    )


def results(*command):
    """The instruction set that the driver chose, and its arrays, each with its tolerance."""
    name, *lines = subprocess.check_output(command, text=True, timeout=300).splitlines()
    arrays = []
    for line in lines:
        if line in TOLERANCES:
            tolerance = TOLERANCES[line]
        else:
            arrays.append(
                (torch.tensor([*map(float, line.split())], dtype=torch.float64), tolerance)
            )
    return name, arrays


@pytest.fixture(scope="module")
def host():
    # Built with clang, so that a second compiler checks the same source.
    return driver("clang", f"-DCMAKE_CXX_COMPILER={require('clang++')}")


def assert_agree(actual, expected):
    assert len(actual) == len(expected) == 2 * (3 * 18 + 13) + 1 + 18
    for (ours, tolerance), (theirs, _) in zip(actual, expected, strict=True):
        assert theirs.abs().max() > 0.01
        assert_near(ours, theirs, tolerance)


@pytest.mark.parametrize(
    ("model", "chosen"),
    [("core2duo", "generic"), ("SandyBridge", "generic"), ("max,-avx512f", "avx2")],
)
def test_older_x86(host, model, chosen):
    name, arrays = results(require("qemu-x86_64"), "-cpu", model, host)
    assert name == chosen
    assert_agree(arrays, results(host)[1])


def test_the_installed_module_runs_without_avx():
    """Its start-up code and generic kernels must hold no wide instruction."""
    result = subprocess.run(
        [
            require("qemu-x86_64"),
            "-cpu",
            "Nehalem",
            sys.executable,
            "-S",
            "-c",
            WITHOUT_TORCH,
            _extension.module.__file__,
        ],
        capture_output=True,
        text=True,
    )
    assert result.stdout == "generic [0.0, 1.0]\n", result.stderr


def test_aarch64(host):
    compiler = f"-DCMAKE_CXX_COMPILER={require('aarch64-linux-gnu-g++')}"
    program = driver(
        "aarch64", compiler, "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_EXE_LINKER_FLAGS=-static"
    )
    name, arrays = results(require("qemu-aarch64"), program)
    assert name == "generic"
    assert_agree(arrays, results(host)[1])


def test_the_tiles_of_avx512(host):
    """Built on generic vectors of that width, they run on any processor, with bfloat16 emulated."""
    compiler = f"-DCMAKE_CXX_COMPILER={require('clang++')}"
    program = driver("wide-vectors", compiler, "-DFASTCL_ONLY_GENERIC=64", "-DCMAKE_CXX_FLAGS=-w")
    assert_agree(results(program)[1], results(host)[1])


def test_threads_that_share_a_step_do_not_race(host):
    options = f"-DCMAKE_CXX_COMPILER={require('g++')}", "-DFASTCL_ONLY_GENERIC=16"
    flags = "-DCMAKE_CXX_FLAGS=-fsanitize=thread", "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -g1"
    # The sanitizer's fixed address ranges clash with the widest address randomisation.
    program = "setarch", platform.machine(), "-R", driver("threads", *options, *flags)
    assert_agree(results(*program)[1], results(host)[1])
