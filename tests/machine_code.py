"""Reads the loops of compiled CUDA kernels from cuobjdump.

    python tests/machine_code.py FILE...

prints a table for the sm_90 code in object files, or in a CUDA build of the extension.
"""

import importlib.metadata
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

SETUP = runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))
SIZE = 16  # bytes of an instruction


class Instruction(NamedTuple):
    address: int
    predicate: str
    opcode: str
    operands: str


def tool_path():
    """Where cuobjdump and the nvdisasm that it calls may be: a toolkit, or NVIDIA's packages."""
    nvcc = SETUP["find_nvcc"]()
    folders = [Path(nvcc).resolve().parent] if nvcc else []
    for tool in ("cuobjdump", "nvdisasm"):
        for package in importlib.metadata.distributions(name=f"nvidia-cuda-{tool}"):
            folders += [file.locate().parent for file in package.files if file.name == tool]
    return os.pathsep.join([*map(str, folders), os.environ["PATH"]])


def dump(files, *options):
    """What cuobjdump prints for these files."""
    path = tool_path()
    command = [shutil.which("cuobjdump", path=path) or "cuobjdump", *options]
    environment = os.environ | {"PATH": path}
    return "".join(
        subprocess.check_output([*command, file], text=True, env=environment) for file in files
    )


def read_kernels(files):
    """The sm_90 code of each kernel, by a name like `lstm_forward_kernel<float, 4>`."""
    listing = dump(files, "-sass", "-arch=sm_90")
    demangled = subprocess.check_output("c++filt", input=listing, text=True)
    kernels = {}
    for part in demangled.split("Function : ")[1:]:
        name = re.search(r"\w+_kernel<.*?>(?=\()", part)[0]
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([\w.]+) ?([^;]*);", part)
        kernels[re.sub(r"fastcl::(cuda::)?| (?=>)", "", name)] = [
            Instruction(int(address, 16), *rest) for address, *rest in lines
        ]
    return kernels


def count(code, pattern):
    return sum(bool(re.match(pattern, instruction.opcode)) for instruction in code)


def multiply_adds(code):
    return count(code, "[FD]FMA")


def barriers(code):
    return count(code, "BAR")


def integer_divisions(code):
    """Each starts by rounding its divisor up to a float, or calls a routine that does."""
    return count(code, r"I2F.*\.RP")


def target(branch):
    return int(branch.operands.split("0x")[-1], 16)


def loops(code):
    """The instructions between each backward branch and its target."""
    ends = {}
    for branch in code:
        if branch.opcode.startswith("BRA") and target(branch) < branch.address:
            ends[target(branch)] = branch.address
    spans = [[own for own in code if first <= own.address <= last] for first, last in ends.items()]
    return [span for span in spans if not count(span, "EXIT")]  # Rare paths lie past the exit.


def time_loops(code):
    return [loop for loop in loops(code) if barriers(loop)]


def product_loops(code):
    """The innermost loops that multiply and add, and hold no barrier or activation."""
    return [
        loop
        for loop in loops(code)
        if multiply_adds(loop) and not count(loop, "BAR|MUFU") and len(loops(loop)) == 1
    ]


def prefetches(loop):
    """How many of a loop's global loads are not waited for until a barrier has passed."""
    code = {own.address: own for own in loop}
    return sum(own.opcode.startswith("LDG") and not is_read_early(own, code) for own in loop)


def is_read_early(load, code):
    """Whether some path from a load reads its register before it meets a barrier."""
    register, ahead, seen = load.operands.split(",")[0], [load.address + SIZE], set()
    while ahead:
        own = code.get(ahead.pop())
        if own is None or own in seen or own.opcode.startswith("BAR"):
            continue
        seen.add(own)
        if re.search(rf",.*\b{register}\b", own.operands):
            return True
        is_branch = own.opcode.startswith("BRA")
        if is_branch:
            ahead.append(target(own))
        if not is_branch or own.predicate or "," in own.operands:
            ahead.append(own.address + SIZE)
    return False


def main(files):
    print(
        "| Kernel | Each time loop: instructions, barriers, prefetches, integer divisions", end=""
    )
    print(" | Product loops: multiply-adds / instructions |\n|---|---|---|")
    for name, code in sorted(read_kernels(files).items()):
        steps = [
            f"{len(loop)}, {barriers(loop)}, {prefetches(loop)}, {integer_divisions(loop)}"
            for loop in time_loops(code)
        ]
        products = product_loops(code) or time_loops(code)
        shares = sorted({(multiply_adds(loop), len(loop)) for loop in products}, reverse=True)
        print(f"| {name} | {'; '.join(steps)} | {', '.join(f'{a}/{b}' for a, b in shares)} |")


if __name__ == "__main__":
    main(sys.argv[1:])
