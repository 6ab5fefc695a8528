"""Installs fastcl in each way that users do, outside the checkout, and runs it.

    python scripts/check_installs.py [WAY ...] [--also PYTHON ...]

It installs the last commit. Each PYTHON has its own torch, and runs the op tests: on the same wheel
if it is the same version of Python, and else on a build of the sdist. That adds pytest and fastcl
to its environment.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH = "torch==2.13.0"
PROBE = (
    "from fastcl.ops._extension import module, cuda;"
    "print(module.compiler.split()[0] if module else 'none', 'cuda' if cuda else 'cpu')"
)
MISSING = "/no/such/program"
WAYS = ("wheel", "sdist", "git", "clang", "no-nvcc", "no-compiler")


def run(*command: str | Path, cwd: str = ".", **variables: str) -> str:
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("FASTCL_", "PYTHON"))}
    # One GPU architecture is enough to try the route.
    environment |= {"TORCH_CUDA_ARCH_LIST": "8.0", **variables}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout.strip()


def install(python: Path, source: str | Path, **variables: str) -> str:
    """Returns the compiler and the devices of what it installed."""
    options = ("--force-reinstall", "--no-deps", "--no-cache-dir")
    run(python, "-m", "pip", "install", *options, source, **variables)
    return run(python, "-c", PROBE)


def without_nvcc() -> dict[str, str]:
    """setup.py also looks in /usr/local/cuda, so an nvcc that always fails stands in front."""
    return {"CUDACXX": shutil.which("false") or MISSING}


def try_way(way: str, python: Path, wheel: Path, sdist: Path) -> None:
    full = "cuda" if shutil.which("nvcc") else "cpu"
    source, variables, expected = {
        "wheel": (wheel, {}, f"GNU {full}"),
        "sdist": (sdist, {}, f"GNU {full}"),
        "git": (f"git+{ROOT.as_uri()}", {}, f"GNU {full}"),
        "clang": (sdist, {"CXX": "clang++", "FASTCL_BUILD": "cpu"}, "Clang cpu"),
        "no-nvcc": (sdist, without_nvcc(), "GNU cpu"),
        "no-compiler": (sdist, {"CC": MISSING, "CXX": MISSING}, "none cpu"),
    }[way]
    if (found := install(python, source, **variables)) != expected:
        sys.exit(f"{way}: expected a build of {expected}, got {found}")
    run(python.with_name("fastcl"), "run", "digits", "--quick", "--out", way)
    (result,) = json.loads(Path(way, "results.json").read_text())["runs"]
    backend = "torch" if way == "no-compiler" else "native"
    if result["backend"] != backend or result["final_accuracy"] < 0.8:
        sys.exit(f"{way}: ran on {result['backend']}, and reached {result['final_accuracy']:.1%}")
    print(f"{way}: {found}, {result['final_accuracy']:.1%} on digits", flush=True)
    if way == "clang":
        run_op_tests(python)


def try_plain_install(python: Path) -> None:
    """With no extra, these guides must print what they show."""
    for guide in ("sensor", "fleet"):
        run(python, "-m", "scripts.manual.examples", f"docs/guide/{guide}.md", cwd="clone")
        print(f"plain install: followed docs/guide/{guide}.md", flush=True)


def run_op_tests(python: Path) -> None:
    run(python, "-m", "pip", "install", "pytest", "hypothesis", "cvxpy", "quadprog")
    # Warnings stay warnings: they differ between the versions of torch.
    options = ("-q", "-Wdefault", "-k", "not emulated")
    summary = run(python, "-m", "pytest", *options, "suite/tests/ops").splitlines()[-1]
    torch = run(python, "-c", "import torch; print(torch.__version__)")
    print(f"  {run(python, '--version')}, torch {torch}: {summary}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ways", nargs="*", metavar="WAY", help=", ".join(WAYS))
    parser.add_argument("--also", nargs="+", default=[], type=Path, metavar="PYTHON")
    arguments = parser.parse_args()
    if unknown := set(arguments.ways) - set(WAYS):
        parser.error(f"no such way: {', '.join(unknown)}")
    others = [python.absolute() for python in arguments.also]

    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        run("git", "clone", ROOT, "clone")
        shutil.copytree("clone/tests", "suite/tests")
        shutil.copy("clone/pyproject.toml", "suite")
        run(sys.executable, "-m", "venv", "venv")
        python = Path("venv/bin/python").absolute()
        run(python, "-m", "pip", "install", "build")
        run(python, "-m", "build", "--outdir", "dist", "clone")  # The wheel comes from the sdist.
        wheel, sdist = (next(Path("dist").glob(pattern)) for pattern in ("*.whl", "*.gz"))
        run(python, "-m", "pip", "install", TORCH, wheel)
        try_plain_install(python)
        run(python, "-m", "pip", "install", TORCH, f"{wheel}[experiments]")

        for way in arguments.ways or WAYS:
            try_way(way, python, wheel, sdist)
        for other in others:
            versions = {run(own, "--version").rpartition(".")[0] for own in (python, other)}
            install(other, wheel if len(versions) == 1 else sdist, FASTCL_BUILD="cpu")
            run_op_tests(other)


if __name__ == "__main__":
    main()
