import os
import runpy

import pytest
from emulation import ROOT
from helpers import run_python

from fastcl.ops import _extension

SETUP = runpy.run_path(str(ROOT / "setup.py"))
OFFERED = ["75", "80", "86", "89", "90", "100"]

needs_cuda_build = pytest.mark.skipif(
    _extension.cuda is None and os.environ.get("FASTCL_BUILD") != "cuda",
    reason="built without CUDA",
)


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("", ["75-real", "80-real", "90-real", "100"]),
        ("8.0;8.6 9.0a+PTX", ["80-real", "86-real", "90a"]),
        ("7.0;Ampere", ["80-real", "86"]),
        ("native", ["native"]),
    ],
)
def test_architectures(wanted, expected):
    assert SETUP["cuda_architectures"](wanted, OFFERED) == expected


@pytest.mark.parametrize("wanted", ["sm_90", "6.1"])
def test_unusable_architectures_are_named(wanted):
    with pytest.raises(ValueError, match=f"TORCH_CUDA_ARCH_LIST.*{wanted}"):
        SETUP["cuda_architectures"](wanted, OFFERED)


@needs_cuda_build
def test_without_a_gpu_it_imports_and_a_call_fails_cleanly():
    code = "from fastcl.ops._extension import cuda; cuda.float32.choose_lmn(0, 1, 1)"
    result = run_python(code, CUDA_VISIBLE_DEVICES="")
    assert "RuntimeError: CUDA failed to read the device's limits" in result.stderr
