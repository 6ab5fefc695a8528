"""No kernel spills registers, on any architecture that is built."""

import importlib.metadata
import os
import re
import runpy
import subprocess
from pathlib import Path

import pytest
from emulation import ROOT
from launch_variants import KERNELS
from native_builds import require

from fastcl.ops import _extension

NVCC = runpy.run_path(str(ROOT / "setup.py"))["find_nvcc"]()
BUILT = re.findall(r"\d+[af]?", getattr(_extension.cuda, "architectures", ""))
ARCHITECTURES = sorted({"80", "90", *BUILT})


def cuobjdump():
    """That of the toolkit, or of NVIDIA's package."""
    folders = [Path(NVCC).resolve().parent]
    for package in importlib.metadata.distributions(name="nvidia-cuda-cuobjdump"):
        folders += [file.locate().parent for file in package.files if file.name == "cuobjdump"]
    return require("cuobjdump", os.pathsep.join([*map(str, folders), os.environ["PATH"]]))


def binaries(folder):
    """Files with the code for ARCHITECTURES: the installed module, if it holds them all."""
    if {"80", "90"} <= {*BUILT}:
        return [_extension.module.__file__]
    targets = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in ARCHITECTURES]
    flags = ["-std=c++17", "-O3", "-Werror=all-warnings", f"-I{ROOT / 'csrc'}", "-c"]
    for number, source in enumerate(ROOT.glob("csrc/cuda/**/*.cu")):
        subprocess.run([NVCC, *flags, *targets, source, "-o", folder / f"{number}.o"], check=True)
    return list(folder.glob("*.o"))


@pytest.mark.deep
@pytest.mark.skipif(not NVCC and os.environ.get("FASTCL_BUILD") != "cuda", reason="needs nvcc")
def test_no_kernel_spills(tmp_path):
    """Registers spill to the stack, so no kernel may have one."""
    command = [cuobjdump(), "-res-usage"]
    usage = "".join(subprocess.check_output([*command, f], text=True) for f in binaries(tmp_path))
    stacks = re.findall(r"Function (\w+_kernel\w+):\s+REG:\d+ STACK:(\d+)", usage)
    assert len(stacks) == KERNELS * len(ARCHITECTURES)
    assert [name for name, size in stacks if size != "0"] == []
