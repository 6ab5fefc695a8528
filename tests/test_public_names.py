"""Pins every public name, signature and flag, since users' programs depend on them.

After adding to the API: python tests/test_public_names.py > tests/public_names.txt
A line that is there may only gain optional arguments.
"""

import argparse
import importlib
import inspect
from pathlib import Path

from fastcl import cli
from fastcl.experiments.methods import METHODS
from fastcl.experiments.scenarios import SCENARIOS

MODULES = ("", ".data", ".experiments", ".lightning", ".metrics", ".nn", ".ops", ".strategies")


def signature(function):
    bare = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in bare.parameters.values()]
    text = str(bare.replace(parameters=parameters, return_annotation=bare.empty))
    return text.replace("self, ", "").replace("(self)", "()")


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("fastcl")


def members(cls):
    if is_ours(cls.__init__):
        yield signature(cls.__init__)
    for name in dir(cls):
        value = getattr(cls, name)
        if isinstance(value, property) and is_ours(value.fget) and name[0] != "_":
            yield f".{name}"
        elif callable(value) and is_ours(value) and (name[0] != "_" or name == "__call__"):
            yield f".{name}{signature(value)}"


def public_names():
    for module in (importlib.import_module(f"fastcl{name}") for name in MODULES):
        defined = [
            n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        for name in sorted(n for n in getattr(module, "__all__", defined) if n[0] != "_"):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + (signature(value) if inspect.isfunction(value) else "")
            yield from (path + text for text in (members(value) if inspect.isclass(value) else ()))

    (commands,) = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions[1:]:
            yield f"fastcl {command} {(action.option_strings or [action.dest])[0]}"
    yield from (f"method {name}" for name in METHODS)
    yield from (f"scenario {name}: {', '.join(own.presets)}" for name, own in SCENARIOS.items())


def test_public_names_are_as_pinned():
    pinned = Path(__file__).with_name("public_names.txt").read_text().splitlines()
    assert list(public_names()) == pinned


if __name__ == "__main__":
    print(*public_names(), sep="\n")
