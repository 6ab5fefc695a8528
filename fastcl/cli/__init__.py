"""The `fastcl` command: its arguments, and how it fails."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from fastcl._installation import setup_problem
from fastcl.cli import commands
from fastcl.data import DataError
from fastcl.experiments.methods import METHODS
from fastcl.experiments.recipe import SETTINGS, SettingError

_EXTRA = ("google_crc32c", "matplotlib", "pooch", "rich", "sklearn")
_NEEDS_NO_EXTRA = ("info", "list")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    name, command = arguments.pop("name"), arguments.pop("command")
    if name not in _NEEDS_NO_EXTRA:
        if not all(map(importlib.util.find_spec, _EXTRA)):
            return _fail(
                f"{name} needs an extra; in fastcl's source folder: pip install '.[experiments]'"
            )
        if problem := setup_problem():
            return _fail(problem)
    try:
        command(**arguments)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (DataError, OSError, SettingError) as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        hint = "; add --resume to the same command to go on" if name == "run" else ""
        print(f"fastcl: interrupted{hint}", file=sys.stderr)
        return 130
    return 0


def _fail(message: str) -> int:
    print("fastcl: error:", *message.splitlines(), file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fastcl", description="Continual learning on native kernels.")
    subparsers = parser.add_subparsers(dest="name", required=True)

    def add(name: str, command: Any, text: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=text, description=text)
        subparser.set_defaults(command=command)
        return subparser

    _add_run_arguments(add("run", commands.run, "learn a stream of tasks, and compare methods"))

    report = add("report", commands.report, "compare finished runs in one page")
    report.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    report.add_argument("--out", type=Path, help="an .html file or a folder; default: under runs/")

    predict = add("predict", commands.predict, "label the sequences of a file with a saved GIM")
    predict.add_argument("model", type=Path, help="a model-*.pt, or the folder of a run with one")
    predict.add_argument("file", type=Path, help="an .npz or .ts file")
    predict.add_argument("--out", type=Path, metavar="CSV", help="default: standard output")
    predict.add_argument("--device", default="cpu")

    add("list", commands.list_choices, "show the scenarios, their presets and the methods")
    add("info", commands.info, "show which kernels are in use, and why")
    return parser


def _add_run_arguments(run: argparse.ArgumentParser) -> None:
    add = run.add_argument
    add("scenario", help="a name from `fastcl list`, or the path of an .npz or .ts file")
    add("--method", dest="methods", type=_methods, metavar="M[,M...]", help="see `fastcl list`")
    add("--seeds", type=_seeds, default=[0], metavar="S[,S...]", help="default: 0")
    preset = run.add_mutually_exclusive_group()
    preset.add_argument("--preset", help="default: the scenario's first, `paper` where it has one")
    preset.add_argument(
        "--quick", dest="preset", action="store_const", const="quick", help="--preset quick"
    )
    add("--data", type=Path, metavar="DIR", help="where the scenario's files are; default: a cache")
    add("--device", default="cpu", help="such as cuda or cuda:1; default: cpu")
    add("--sweep", type=_sweep, metavar="NAME=V[,V...]", help="repeat the runs over one setting")
    add("--out", type=Path, default=True, metavar="DIR", help="default: a new folder under runs/")
    add("--resume", action="store_true", help="go on from the last finished task")

    group = run.add_argument_group("settings", "Each overrides the preset, for every method.")
    for name, field in SETTINGS.items():
        options: dict[str, Any] = {"type": type(field.default), "metavar": "N"}
        if field.metadata["choices"]:
            options = {"choices": field.metadata["choices"]}
        elif isinstance(field.default, bool):
            options = {"action": argparse.BooleanOptionalAction}
        text = field.metadata["help"].replace("%", "%%")
        group.add_argument(
            f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=text, **options
        )


def _methods(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in METHODS:
            raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(METHODS)}")
    return names


def _seeds(text: str) -> list[int]:
    seeds = [seed.strip() for seed in text.split(",")]
    if not all(seed.isdecimal() and int(seed) < 2**32 for seed in seeds):
        raise argparse.ArgumentTypeError(f"expected whole numbers below 2^32, got {text!r}")
    return [int(seed) for seed in seeds]


def _sweep(text: str) -> tuple[str, list[Any]]:
    name, _, values = text.partition("=")
    name = name.strip().replace("-", "_")
    if name not in SETTINGS or not values:
        raise argparse.ArgumentTypeError(
            f"expected a setting and values, as in memory-size=10,100; got {text!r}"
        )
    own_type = type(SETTINGS[name].default)
    parse: Any = {"true": True, "false": False}.__getitem__ if own_type is bool else own_type
    try:
        return name, [parse(value.strip().lower()) for value in values.split(",")]
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(
            f"{name} takes {own_type.__name__} values, got {values!r}"
        ) from None
