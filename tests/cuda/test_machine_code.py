"""What nvcc makes of the kernels. Spills count on every architecture built, loops on sm_90."""

import os
import re
import subprocess

import machine_code as sass
import pytest
from emulation import ROOT
from launch_variants import KERNELS, NARROW_COUNTS, WIDE_COUNTS
from native_builds import require

from fastcl.ops import _extension

NVCC = sass.SETUP["find_nvcc"]()
BUILT = re.findall(r"\d+[af]?", getattr(_extension.cuda, "architectures", ""))
ARCHITECTURES = sorted({"80", "90", *BUILT})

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
    if {"80", "90"} <= {*BUILT}:
        return [_extension.module.__file__]
    folder = tmp_path_factory.mktemp("objects")
    targets = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in ARCHITECTURES]
    flags = ["-std=c++17", "-O3", "-Werror=all-warnings", f"-I{ROOT / 'csrc'}", "-c"]
    for number, source in enumerate(ROOT.glob("csrc/cuda/**/*.cu")):
        subprocess.run([NVCC, *flags, *targets, source, "-o", folder / f"{number}.o"], check=True)
    return list(folder.glob("*.o"))


@pytest.fixture(scope="module")
def kernels(binaries):
    """The instructions of each kernel, by name."""
    kernels = sass.read_kernels(binaries)
    assert len(kernels) == KERNELS
    return kernels


@pytest.fixture(scope="module")
def recurrent(kernels):
    """Those of the narrow recurrent kernels."""
    kernels = {name: code for name, code in kernels.items() if re.match("lmn|lstm|score", name)}
    assert len(kernels) == sum(NARROW_COUNTS.values()) - 6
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


@pytest.mark.parametrize(("rows", "share"), [(1, 0.42), (4, 0.74)])
def test_products_are_unrolled_and_load_16_bytes_at_a_time(recurrent, rows, share):
    names = [name for name in recurrent if "float" in name and name.endswith(f", {rows}>")]
    assert len(names) == 5
    for name in names:
        loops = sass.product_loops(recurrent[name])
        rounds = [loop for loop in loops if sass.multiply_adds(loop) == 4 * 4 * rows]
        assert len(rounds) == (1 if name.startswith("lstm") else 3), name
        for loop in rounds:
            assert (sass.count(loop, r"LDS.*\.128") >= 4, sass.count(loop, "LDG")) == (True, 0), (
                name
            )
            assert sass.multiply_adds(loop) / len(loop) >= share, name
            assert sass.count(loop, "BRA") == 1, name


def test_a_wide_step_has_two_barriers_and_tensor_cores_and_reads_no_weights(kernels):
    wide = {name: code for name, code in kernels.items() if re.match("gather|scatter", name)}
    assert len(wide) == sum(count - 1 for count in WIDE_COUNTS.values())
    for name, code in wide.items():
        step = min(sass.time_loops(code), key=len)
        assert sass.barriers(step) == 2, name
        assert sass.count(step, "HMMA") == sass.count(code, "HMMA") > 0, name
        # The only vectors that it loads are the mail.
        assert sass.count(step, r"LDG.*\.128") == sass.count(step, r"LDG.*\.128\.STRONG") > 0, name
