"""The real extension under AddressSanitizer and UBSan, driven by the Hypothesis tests."""

import os
import platform
import shutil
import subprocess
import sys

import pytest
from native_builds import ROOT, cmake_build, python_options, require

pytestmark = [
    pytest.mark.deep,
    pytest.mark.xdist_group("sanitized"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs setarch"),
]

OVERRUN = """
import torch
from fastcl.ops._extension import addresses, launch
grad, short = torch.ones(4096), torch.ones(4096 - 16)
launch("project", grad, 1, 4096, 4096, 1, 0.0, 0.0, *addresses(grad, grad, short, None, None))
"""


@pytest.fixture(scope="module")
def run_sanitized(tmp_path_factory):
    """Runs Python in a copy of the package that holds the sanitized build."""
    compiler = require("g++")
    flags = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    options = [
        f"-DCMAKE_CXX_COMPILER={compiler}",
        f"-DCMAKE_CXX_FLAGS={flags}",
        "-DCMAKE_BUILD_TYPE=Debug",
        "-DCMAKE_CXX_FLAGS_DEBUG=",
    ]
    (module,) = cmake_build("sanitized", ROOT / "csrc", "_C", *options, *python_options()).glob(
        "_C*.so"
    )
    folder = tmp_path_factory.mktemp("sanitized")
    shutil.copytree(ROOT / "fastcl", folder / "fastcl", ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(module, folder / "fastcl")

    runtimes = (
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    variables = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONPATH": str(folder),
    }

    def run(*arguments):
        # The sanitizers' fixed address ranges clash with the widest address randomisation.
        command = ["setarch", platform.machine(), "-R", sys.executable, *arguments]
        return subprocess.run(
            command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
        )

    return run


def test_every_kernel_is_clean(run_sanitized):
    result = run_sanitized("-m", "pytest", "-qs", ROOT / "tests/ops/test_any_shape.py")
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_overrun_is_caught(run_sanitized):
    assert "heap-buffer-overflow" in run_sanitized("-c", OVERRUN).stderr
