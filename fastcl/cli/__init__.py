"""The `fastcl` command: it finds the subcommand's module, and turns failures into one line."""

import argparse
import importlib
import importlib.util
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from fastcl._errors import MissingExtra, SettingError
from fastcl.cli import _arguments, _run_arguments

__all__ = ["main"]

# Each is a module beside this one, with an `execute`. It is imported only to run.
_COMMANDS = {
    "learn": "Teach a model the classes of some files, and keep those that it knows.",
    "evaluate": "Say how good a model of some files is, with whole recordings held out.",
    "predict": "Label files, or a live stream, with a saved model.",
    "unlearn": "Take back files or models that a model has learned.",
    "merge": "Add up models that have learned apart.",
    "inspect": "Show a model's classes, counts, channels and files.",
    "export": "Write a saved model as one ONNX file, or as C for a microcontroller.",
    "gather": "Add up what microcontrollers have learned.",
    "run": "Learn a stream of tasks, and compare methods.",
    "report": "Compare finished runs in one page.",
    "list": "Show the scenarios, their presets and the methods.",
    "info": "Show which kernels are in use, and why.",
}
_EXAMPLES = {
    "learn": [
        "model.pt recordings/ --window 200",
        "model.pt photos/",
        "model.pt tickets.csv --text body --label team",
        "model.pt monday.csv tuesday.csv --class jump",
        "model.pt april.csv --test held-out.csv",
        "model.pt --forget idle --rename jog=run",
        "phone.pt may.csv --like model.pt",
    ],
    "evaluate": [
        "recordings/ --window 50,100,200 --report page.html",
        "walks.csv --window 100 --by person",
        "recordings/ --window 100 --by 'subject(\\d+)'",
        "recordings/ --window 125 --columns 64,128,256",
        "held-out/ --model model.pt --json",
    ],
    "unlearn": ["model.pt april.csv", "model.pt phone.pt"],
    "merge": ["all.pt model.pt phone.pt"],
    "predict": [
        "model.pt today/",
        "model.pt - < sensor.csv",
        "model.pt today.csv --novelty --out labels.csv",
    ],
    "export": ["model.pt model.onnx", "model.pt firmware/ --c --columns 128"],
    "gather": ["fleet.pt firmware/extras/model.pt first.bin second.bin --labels wave"],
    "run": ["digits --quick", "data.npz --method gim-lmn,replay,naive --seeds 0,1,2"],
    "report": ["runs/first runs/second --out both.html"],
}
_EXTRA = ("google_crc32c", "matplotlib", "pooch", "rich")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `fastcl` command, and returns its exit status.

    Args:
        argv: The words after `fastcl`. By default they are those of this process.
    """
    arguments = vars(build_parser().parse_args(argv))
    return _execute(arguments.pop("command"), arguments)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fastcl", description="Continual learning on native kernels.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, text in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=text,
            description=text,
            epilog=_examples_of(name),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        add_arguments = getattr(_run_arguments if name == "run" else _arguments, name, None)
        if add_arguments:
            add_arguments(subparser)
    return parser


def _execute(name: str, arguments: dict[str, Any]) -> int:
    from fastcl._installation import setup_problem  # These import torch.
    from fastcl.data import DataError

    if name in ("run", "report") and not all(map(importlib.util.find_spec, _EXTRA)):
        return _fail(
            f"{name} needs an extra; in fastcl's source folder: pip install '.[experiments]'"
        )
    if name not in ("info", "list") and (problem := setup_problem()):
        return _fail(problem)
    try:
        if isinstance(sys.stdout, io.TextIOWrapper):  # A label may not fit the terminal's encoding.
            sys.stdout.reconfigure(errors="backslashreplace")
        importlib.import_module(f"{__name__}.{name}").execute(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        _flush_or_drop()
    except (DataError, MissingExtra, OSError, SettingError) as error:
        _flush_or_drop()
        return _fail(str(error))
    except KeyboardInterrupt:
        hint = "; add --resume to the same command to go on" if name == "run" else ""
        print(f"fastcl: interrupted{hint}", file=sys.stderr)
        return 130
    return 0


def _examples_of(name: str) -> str | None:
    lines = [f"  fastcl {name} {arguments}" for arguments in _EXAMPLES.get(name, [])]
    return "\n".join(["examples:", *lines]) if lines else None


def _flush_or_drop() -> None:
    """Otherwise Python would try again at its exit, and print a second error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str) -> int:
    print("fastcl: error:", *message.splitlines(), file=sys.stderr)
    return 1
