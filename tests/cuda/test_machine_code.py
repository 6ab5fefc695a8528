"""What nvcc makes of the kernels. Spills count on every architecture built, loops on sm_90."""

import os
import re
import subprocess

import machine_code as sass
import pytest
from emulation import ROOT
from launch_variants import KERNEL_COUNTS
from native_builds import require

from fastcl.ops import _extension

NVCC = sass.SETUP["find_nvcc"]()
BUILT = re.findall(r"\d+[af]?", getattr(_extension.cuda, "architectures", ""))
ARCHITECTURES = sorted({"90", *BUILT})
KERNELS = sum(KERNEL_COUNTS.values())

pytestmark = [
    pytest.mark.deep,
    pytest.mark.xdist_group("machine code"),
    pytest.mark.skipif(not NVCC and os.environ.get("FASTCL_BUILD") != "cuda", reason="needs nvcc"),
]


@pytest.fixture(scope="module")
def binaries(tmp_path_factory):
    """Files with the code for ARCHITECTURES: the installed module, if it holds them all."""
    for tool in ("cuobjdump", "nvdisasm"):
        require(tool, sass.tool_path())
    if "90" in BUILT:
        return [_extension.module.__file__]
    folder = tmp_path_factory.mktemp("objects")
    targets = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in ARCHITECTURES]
    flags = ["-std=c++17", "-O3", "-Werror=all-warnings", f"-I{ROOT / 'csrc'}", "-c"]
    subprocess.run([NVCC, *flags, *targets, *ROOT.glob("csrc/cuda/*.cu")], cwd=folder, check=True)
    return list(folder.glob("*.o"))


@pytest.fixture(scope="module")
def recurrent(binaries):
    """The instructions of each recurrent kernel, by name."""
    kernels = sass.read_kernels(binaries)
    assert len(kernels) == KERNELS
    kernels = {name: code for name, code in kernels.items() if re.match("lmn|lstm|score", name)}
    assert len(kernels) == KERNELS - 6
    return kernels


def test_no_kernel_spills(binaries):
    """Registers spill to the stack, so no kernel may have one."""
    pattern = r"Function (\w+_kernel\w+):\s+REG:\d+ STACK:(\d+)"
    stacks = re.findall(pattern, sass.dump(binaries, "-res-usage"))
    assert len(stacks) == KERNELS * len(ARCHITECTURES)
    assert [name for name, size in stacks if size != "0"] == []


@pytest.mark.parametrize(
    ("pattern", "barriers", "inputs"),
    [
        ("lmn_register_kernel<Forward", [2], 2),
        ("lmn_register_kernel<Backward", [2], 3),
        ("lmn_kernel<Forward", [4], 2),
        ("lmn_kernel<Backward", [4], 3),
        ("lstm_forward", [2], 4),
        ("lstm_backward", [2], 8),  # The cell before comes from one of two arrays.
        ("score", [2, 2], 1),
    ],
)
def test_each_step_has_few_barriers_no_division_and_its_inputs_prefetched(
    recurrent, pattern, barriers, inputs
):
    names = [name for name in recurrent if name.startswith(pattern)]
    assert names
    for name in names:
        loops = sass.time_loops(recurrent[name])
        assert [*map(sass.barriers, loops)] == barriers, name
        assert sum(map(sass.integer_divisions, loops)) == 0, name
        assert min(map(sass.prefetches, loops)) >= inputs, name


@pytest.mark.parametrize("direction", ["Forward", "Backward"])
@pytest.mark.parametrize(("width", "share"), [(32, 0.27), (64, 0.44), (128, 0.52)])
def test_lmn_weights_stay_in_registers(recurrent, direction, width, share):
    (step,) = sass.time_loops(recurrent[f"lmn_register_kernel<{direction}Pass<float>, {width}>"])
    weights = 3 * width * width // (2 * width)  # of one thread
    assert sass.multiply_adds(step) >= weights >= share * len(step)
    assert sass.count(step, "LDS") == 2 * width // 32  # only its quads of the two states
    assert sass.count(step, "LDG") <= 3


@pytest.mark.parametrize(
    ("rows", "is_resident", "share", "unaligned_share"),
    [(1, True, 0.42, None), (4, True, 0.74, None), (1, False, 0.36, 0.18), (4, False, 0.66, 0.42)],
)
def test_products_are_unrolled_and_load_16_bytes_at_a_time(
    recurrent, rows, is_resident, share, unaligned_share
):
    ending = f", {rows}, {str(is_resident).lower()}>"
    names = [name for name in recurrent if "float" in name and name.endswith(ending)]
    assert len(names) == 5
    for name in names:
        loops = sass.product_loops(recurrent[name])
        rounds = [loop for loop in loops if sass.multiply_adds(loop) == 4 * 4 * rows]
        wide = [loop for loop in rounds if sass.count(loop, r"LD[GS].*\.128") >= 4]
        wide = [loop for loop in wide if sass.count(loop, "LDG") == (0 if is_resident else 4)]
        terms = 1 if name.startswith("lstm") else 3
        assert (len(wide), len(rounds)) == (terms, terms if is_resident else 2 * terms), name
        for loop in rounds:
            least = share if loop in wide else unaligned_share
            assert sass.multiply_adds(loop) / len(loop) >= least, name
            assert sass.count(loop, "BRA") == 1, name
