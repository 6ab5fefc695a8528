import platform
import subprocess
import sys

import pytest
from emulation import ROOT, build
from launch_variants import KERNELS

pytestmark = [pytest.mark.deep, pytest.mark.skipif(sys.platform != "linux", reason="needs setarch")]

BARRIERS = [
    (path.name, number)
    for path in sorted((ROOT / "csrc/cuda").rglob("*.*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "__syncthreads()" in line
]


def run_driver(name, *arguments):
    # The sanitizers' fixed address ranges clash with the widest address randomisation.
    command = ["setarch", platform.machine(), "-R", build(name) / name, *arguments]
    options = {"TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.run(command, env=options, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("name", ["thread_sanitizer", "address_sanitizer"])
def test_every_kernel_is_clean(name):
    result = run_driver(name)
    assert (result.returncode, result.stderr) == (0, "")
    assert int(result.stdout) == KERNELS  # as many as nvcc compiles


@pytest.mark.parametrize(("file", "line"), BARRIERS)
def test_any_missing_barrier_is_caught(file, line):
    result = run_driver("thread_sanitizer", file, str(line))
    assert result.returncode != 0
    assert "data race" in result.stderr
