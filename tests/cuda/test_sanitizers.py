import platform
import shutil
import subprocess
import sys

import pytest
from emulation import ROOT, build

pytestmark = [pytest.mark.deep, pytest.mark.skipif(sys.platform != "linux", reason="needs setarch")]


def run_driver(name, **where):
    # The sanitizers' fixed address ranges clash with the widest address randomisation.
    command = ["setarch", platform.machine(), "-R", build(name, **where) / name]
    options = {"TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.run(command, env=options, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("name", ["thread_sanitizer", "address_sanitizer"])
def test_every_kernel_is_clean(name):
    result = run_driver(name)
    assert (result.returncode, result.stderr) == (0, "")
    assert int(result.stdout) == 46  # as many as nvcc compiles


def test_a_missing_barrier_is_caught(tmp_path):
    sources = shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    path = sources / "cuda/lmn.cu"
    path.write_text(path.read_text().replace("__syncthreads();", "", 1))
    result = run_driver("thread_sanitizer", sources=sources, folder=tmp_path / "build")
    assert result.returncode != 0
    assert "data race" in result.stderr
