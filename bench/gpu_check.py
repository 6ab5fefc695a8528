"""Builds for the GPUs here, tests and times the kernels, and writes gpu-report.md.

It installs nothing, goes on after a failure, and stops within ten minutes for one GPU.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"
LONGEST_OUTPUT = 200_000  # characters of one step in the report

# Warnings stay warnings: they differ between the torch versions that GPU machines have.
PYTEST = (
    *(sys.executable, "-m", "pytest", "--cuda", "-q", "-rfEs", "--tb=short", "-Wdefault"),
    "--continue-on-collection-errors",  # A missing package then fails only the files that use it.
)
VARIANTS = (sys.executable, "tests/launch_variants.py")
TEST_PACKAGES = ("pytest", "pandas", "sklearn", "tqdm")  # tests/conftest.py imports the laboratory.
INSTALLATION = """from fastcl._installation import describe_installation as facts
for name, value in facts().items(): print(f"{name:<16}{value}")"""


class Step(NamedTuple):
    title: str
    command: tuple[str, ...]
    packages: tuple[str, ...] = ()  # Without one of these, the step fails and names it.
    variables: tuple[tuple[str, str], ...] = ()
    is_optional: bool = False  # It is skipped if its program is missing or refuses the GPU.


class Stage(NamedTuple):
    """Steps that run side by side. They get `seconds`, and whatever earlier stages have left."""

    seconds: float
    steps: tuple[Step, ...]


class Outcome(NamedTuple):
    status: str
    output: str
    seconds: float = 0


def sanitizer(tool):
    # torch probes the driver with calls that may fail, and its own kernels are not under test.
    options = ("--error-exitcode=1", "--report-api-errors=no", "--kernel-name", "kns=fastcl")
    return Step(
        f"compute-sanitizer {tool}",
        ("compute-sanitizer", "--tool", tool, *options, *VARIANTS),
        variables=(("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),),  # A pool would hide overruns.
        is_optional=True,
    )


def cuda_tests(title, *paths):
    return Step(title, (*PYTEST, "-k", "cuda or on_gpu", *paths), TEST_PACKAGES)


BUILD = Step(
    "Build",
    (sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"),
    ("setuptools", "pybind11"),
)
# A kernel's fault spoils every later CUDA call of its process, so each of these has its own.
CHECKS = (
    Step("Installation", (sys.executable, "-c", INSTALLATION)),
    Step("Launch variants", VARIANTS),
    # That file is for CPUs alone, and needs Hypothesis.
    cuda_tests("Ops", "tests/ops", "--ignore=tests/ops/test_any_shape.py"),
    Step("Wide layers", (*PYTEST, "tests/cuda/test_wide.py"), TEST_PACKAGES),
    cuda_tests("Modules", "tests/nn"),
    cuda_tests("Streams and graphs", "tests/cuda/test_on_gpu.py"),
    Step("Methods", (*PYTEST, "tests/devices"), TEST_PACKAGES),
    *map(sanitizer, ("memcheck", "racecheck", "synccheck")),
)
CROSSOVER = Step("Crossover", (sys.executable, "bench/gpu_crossover.py"))
# These run under `auto`, whose warning would mean that the reference is timed in a kernel's place.
TARGETS = Step("Targets", (*PYTEST, "-Werror:fastcl", "--rounds=5", "bench"), ("pytest",))
STAGES = (
    Stage(180, (BUILD,)),
    Stage(180, CHECKS),
    Stage(90, (CROSSOVER,)),
    Stage(120, (TARGETS,)),
)
SHARDED_TESTS = (*PYTEST, "-m", "deep", "tests/sharding/test_sharded.py")
ON_TWO_GPUS = Stage(
    300, (Step("Sharded models", SHARDED_TESTS, (*TEST_PACKAGES, "transformers", "peft")),)
)


def environment_for(capabilities):
    def joined(*entries):
        return os.pathsep.join(filter(None, entries))

    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    return os.environ | {
        "FASTCL_BUILD": "cuda",
        "FASTCL_BACKEND": "",
        "TORCH_CUDA_ARCH_LIST": " ".join(f"{major}.{minor}" for major, minor in capabilities),
        "PATH": joined(os.environ.get("PATH"), sysconfig.get_path("scripts"), f"{toolkit}/bin"),
        "PYTHONPATH": joined(str(ROOT), os.environ.get("PYTHONPATH")),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "2",  # Steps share the cores.
    }


def obstacle(step, environment):
    """The outcome of a step that cannot start, or None."""
    if missing := [name for name in step.packages if not importlib.util.find_spec(name)]:
        return Outcome(FAILED, f"It needs these Python packages: {', '.join(missing)}.")
    if not shutil.which(step.command[0], path=environment["PATH"]):
        return Outcome(SKIPPED if step.is_optional else FAILED, f"It needs {step.command[0]}.")
    return None


@contextlib.contextmanager
def started(step, environment):
    """Yields the step's process and its log. Unlike a pipe, a file never makes either side wait."""
    with tempfile.TemporaryFile("a+b") as log:
        environment = environment | dict(step.variables)
        process = subprocess.Popen(
            step.command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0
        )
        try:
            yield process, log
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # Its children would disturb the timings.
                process.wait()


def outcome_of(step, code, log, seconds):
    log.seek(0)
    output = log.read().decode(errors="replace")
    if code == 0:
        return Outcome(PASSED, output, seconds)
    is_refused = step.is_optional and "Device not supported" in output
    ending = "It ran out of time." if code is None else f"Its exit status was {code}."
    return Outcome(SKIPPED if is_refused else FAILED, f"{output}\n{ending}", seconds)


def run_steps(steps, environment, deadline):
    """Runs steps side by side, and yields each with its outcome as it ends."""
    start, running = time.monotonic(), {}
    with contextlib.ExitStack() as stack:
        for step in steps:
            if outcome := obstacle(step, environment):
                yield step, outcome
            else:
                running[step] = stack.enter_context(started(step, environment))
        while running:
            time.sleep(0.05)
            for step, (process, log) in [*running.items()]:
                code, now = process.poll(), time.monotonic()
                if code is not None or now > deadline:
                    del running[step]
                    yield step, outcome_of(step, code, log, now - start)


def section(title, outcome):
    output, half = outcome.output.rstrip(), LONGEST_OUTPUT // 2
    if len(output) > LONGEST_OUTPUT:
        output = f"{output[:half]}\n[The middle is left out.]\n{output[-half:]}"
    return f"## {title}: {outcome.status}\n\n```text\n{output}\n```\n"


def report(gpu, outcomes):
    rows = [f"| {title} | {own.status} | {own.seconds:.0f} |" for title, own in outcomes.items()]
    summary = "\n".join(["| Step | Outcome | Seconds |", "|---|---|---|", *rows, ""])
    return "\n".join([f"# fastcl on {gpu}\n", summary, *map(section, outcomes, outcomes.values())])


def run_stages(stages, environment, gpu, path):
    """Whether no step failed. The report is rewritten after each step, in case the run is cut."""
    outcomes = {step.title: Outcome("not run", "") for stage in stages for step in stage.steps}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(report(gpu, outcomes), encoding="utf-8")
    deadline = time.monotonic()
    for stage in stages:
        deadline += stage.seconds
        for step, outcome in run_steps(stage.steps, environment, deadline):
            outcomes[step.title] = outcome
            path.write_text(report(gpu, outcomes), encoding="utf-8")
            print(section(step.title, outcome), flush=True)
    print(*(f"{title}: {own.status}" for title, own in outcomes.items()), sep="\n")
    print(f"Wrote {path}")
    return all(own.status != FAILED for own in outcomes.values())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output", type=Path, default=ROOT, help="the report's folder; by default, the checkout"
    )
    path = parser.parse_args(argv).output / "gpu-report.md"
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a GPU, and torch sees none")
    capabilities = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    environment = environment_for(sorted(capabilities))
    stages = (*STAGES, ON_TWO_GPUS) if torch.cuda.device_count() > 1 else STAGES
    sys.exit(not run_stages(stages, environment, torch.cuda.get_device_name(), path))


if __name__ == "__main__":
    main()
