"""Runs the examples of a page as its reader would, and compares their output with the page's.

python -m scripts.manual.examples PAGE [--update]

They run in order, in a new folder that stands for a clone. The page's Python is one session.
A page shows what a command prints on standard output, after any notes of fastcl's.
"""

import argparse
import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts.manual.blocks import Example, agree, examples_in

ROOT = Path(__file__).resolve().parents[2]


def run_shell(code: str) -> str:
    """A `cd` holds for the later examples too."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["bash", "-e", "-o", "pipefail", "-c", f"{code}\necho\npwd"]
    result = subprocess.run(
        command, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"{code}failed:\n{result.stdout}{result.stderr}")
    printed, _, folder = result.stdout.removesuffix("\n").rpartition("\n")
    os.chdir(folder)
    notes = re.findall(r"^Note: .*\n(?:  .*\n)*", result.stderr, re.MULTILINE)
    return "".join(notes) + printed


def run_example(example: Example, session: dict[str, Any]) -> str:
    """Returns what it printed."""
    if example.file_name:
        Path(example.file_name).write_text(example.code)
        return ""
    if example.language == "sh":
        return run_shell(example.code)
    if example.language != "python":
        sys.exit(f"the example at line {example.line} must start with its file's name")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec("\n" * example.line + example.code, session)  # Errors then give the page's lines.
    return printed.getvalue()


def follow(page: Path, is_updating: bool) -> list[str]:
    """Runs the page in the present folder. Returns a complaint about each output that differs."""
    text = page.read_text()
    session = {"__name__": "__main__"}
    outputs = [
        (example, run_example(example, session))
        for example in examples_in(text)
        if not example.is_setup
    ]
    shown = [(example, printed) for example, printed in outputs if example.output is not None]
    if is_updating:
        _update(page, text, shown)
        return []
    return [
        f"{page}:{example.line} shows\n{example.output}but printed\n{printed}"
        for example, printed in shown
        if not (example.may_vary or agree(example.output, printed))
    ]


def _update(page: Path, text: str, outputs: list[tuple[Example, str]]) -> None:
    """Puts in the outputs, and each picture of the page that its examples have drawn."""
    for example, printed in reversed(outputs):
        start, end = example.output_span
        lines = "".join(f"{line.rstrip()}\n" for line in printed.strip("\n").splitlines())
        text = text[:start] + lines + text[end:]
    page.write_text(text)
    for picture in map(Path, re.findall(r"!\[.*?\]\((.*?)\)", text, re.DOTALL)):
        if Path(picture.name).exists():
            shutil.copy(picture.name, page.parent / picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("page", type=Path)
    parser.add_argument("--update", action="store_true", help="rewrite the page's outputs")
    arguments = parser.parse_args()
    page = arguments.page.resolve()

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(ROOT / "examples", "examples")
        sys.path[0] = ""  # A session imports from the folder that it is in.
        complaints = follow(page, arguments.update)
    if complaints:
        sys.exit("\n".join(complaints))


if __name__ == "__main__":
    main()
