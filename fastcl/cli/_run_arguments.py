"""The arguments of `fastcl run`, with a flag for each setting. Its help needs no torch."""

import argparse
from pathlib import Path
from typing import Any

from fastcl.cli._arguments import TABLE_FLAGS
from fastcl.experiments.recipe import IMAGES, SEQUENCES, SETTINGS


def run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scenario", help="A name from `fastcl list`, or the path of your own file or folder.")
    add(
        "--method",
        dest="methods",
        type=_methods,
        metavar="M[,M...]",
        help="The methods to compare, from `fastcl list`. Default: the scenario's first.",
    )
    add(
        "--seeds",
        type=_seeds,
        default=[0],
        metavar="S[,S...]",
        help="Each method runs once with each. Default: 0.",
    )
    preset = parser.add_mutually_exclusive_group()
    preset.add_argument(
        "--preset", help="The settings to start from. Default: `paper` if the scenario has it."
    )
    preset.add_argument(
        "--quick",
        dest="preset",
        action="store_const",
        const="quick",
        help="Short for --preset quick.",
    )
    add(
        "--kind",
        choices=(SEQUENCES, IMAGES),
        help="What your file holds. Default: images if x has 4 axes.",
    )
    add(
        "--data", type=Path, metavar="DIR", help="Where the scenario's files are. Default: a cache."
    )
    add("--device", default="cpu", help="Where to train, such as cuda:1. Default: cpu.")
    add("--sweep", type=_sweep, metavar="NAME=V[,V...]", help="Repeat the runs over one setting.")
    add(
        "--out",
        type=Path,
        default=True,
        metavar="DIR",
        help="Where to write. Default: a new folder under runs/.",
    )
    add("--resume", action="store_true", help="Go on from the last finished task.")

    group = parser.add_argument_group("tables")
    for name in table_flags():
        group.add_argument(f"--{name}", **TABLE_FLAGS[name])

    group = parser.add_argument_group(
        "settings",
        "Each overrides the preset, for every method. The defaults are for your own data;\n"
        "a scenario's preset may have others.",
    )
    for name, setting in SETTINGS.items():
        own_type = type(setting.default)
        options: dict[str, Any] = {"type": own_type, "metavar": "TEXT" if own_type is str else "N"}
        if setting.choices:
            options = {"choices": setting.choices}
        elif own_type is bool:
            options = {"action": argparse.BooleanOptionalAction}
        text = f"{setting.help} Default: {setting.default}.".replace("%", "%%")
        group.add_argument(
            f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=text, **options
        )


def table_flags() -> list[str]:
    """A registered method may have a setting of the same name."""
    return [name for name in TABLE_FLAGS if name not in SETTINGS]


def _methods(text: str) -> list[str]:
    from fastcl.experiments.methods import METHODS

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
    is_free_text = own_type is str and not SETTINGS[name].choices
    try:
        return name, [
            parse(v.strip()) for v in (values if is_free_text else values.lower()).split(",")
        ]
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(
            f"{name} takes {own_type.__name__} values, got {values!r}"
        ) from None
