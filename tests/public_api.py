"""Describes all that a user's program can rely on, and finds what a later version took away.

At a release, and only then: python tests/public_api.py tests/released/COMMIT.json
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import json
import sys
import typing
from unittest import mock

import torch

import fastcl
from fastcl import metrics, nn, strategies
from fastcl.experiments import run_experiment
from fastcl.experiments.cli import main
from fastcl.experiments.methods import METHODS
from fastcl.experiments.recipe import SETTINGS
from fastcl.experiments.scenarios import SCENARIOS

MODULES = (
    *(
        "",
        ".cli",
        ".data",
        ".estimators",
        ".experiments",
        ".experiments.cli",
        ".lightning",
        ".metrics",
        ".nn",
        ".ops",
    ),
    ".strategies",
)
COMMANDS = ("run", "report", "predict", "list", "info", "learn", "export")
REQUIRED = "required"
PROTOCOLS = ("__call__", "__getitem__", "__iter__", "__len__")

# For a required argument of each name, a value with which a class can be built.
EXAMPLES = {
    "model": torch.nn.Linear(2, 2),
    "strategy": strategies.Naive(torch.nn.Linear(2, 2)),
    "loaders": [],
    "task_classes": [[0]],
    **dict.fromkeys(("input_size", "hidden_size", "in_features", "units", "memory_size"), 2),
    "capacity": 2,
    "features": 2,
}
# The texts that an argument may be, which no signature shows.
CHOICES = {
    (strategies.EWC, "fisher"): "exact empirical predicted sampled",
    (strategies.EmbeddingRegularization, "sampling"): "uniform frequency distance reference",
    (nn.GIM, "cell"): "lmn lstm",
    (nn.GIM, "gate"): "autoencoder analytic",
    (nn.ProgressiveRNN, "cell"): "lmn lstm",
    (nn.KAF, "kernel"): "gaussian softplus",
}


def describe():
    """Each name's `parameters`, and its `traits`: a list that may only grow."""
    return dict([*_python_names(), *_command_line()])


def breaks(released, current):
    """How a program written against `released` could fail on `current`."""
    found = []
    for name, before in released.items():
        now = current.get(name)
        if now is None:
            found.append(f"{name} is gone")
            continue
        lost = [trait for trait in before.get("traits", []) if trait not in now.get("traits", [])]
        found += [f"{name} has lost {trait}" for trait in lost]
        changes = _narrowings(before.get("parameters", {}), now.get("parameters", {}))
        found += [f"{name} {change}" for change in changes]
    return found


def _narrowings(before, now):
    """Each parameter is `[position or None, whether it can be named, default]`."""
    for name, (position, has_name, default) in before.items():
        if name not in now:
            yield f"no longer takes {name}"
            continue
        if position not in (None, now[name][0]) or has_name > now[name][1]:
            yield f"takes {name} in another way"
        if default not in (REQUIRED, now[name][2]):
            yield f"has another default for {name}"
    for name in now.keys() - before.keys():
        if now[name][2] == REQUIRED:
            yield f"now requires {name}"


def _python_names():
    for module in (importlib.import_module(f"fastcl{name}") for name in MODULES):
        own = [n for n, v in vars(module).items() if _module_of(v) == module.__name__]
        for name in getattr(module, "__all__", own):
            if not name.startswith("_") and hasattr(module, name):
                yield from _value(f"{module.__name__}.{name}", getattr(module, name))
    yield "fastcl.metrics.summary()", {"traits": list(metrics.summary([[1]]))}
    yield "fastcl.backend()", {"traits": [n for n in ("auto", "native", "torch") if _is_backend(n)]}


def _value(path, value):
    if inspect.isclass(value):
        yield from _class(path, value)
    else:
        yield path, {"parameters": _parameters(value)} if callable(value) else {}


def _class(path, cls):
    bases = [base for base in cls.__mro__[1:] if not _is_ours(base) or _is_exported(base)]
    traits = [f"the base {base.__name__}" for base in bases if base.__module__ != "typing"]
    for (owner, argument), texts in CHOICES.items():
        if owner is cls:
            traits += [f"{argument}={t}" for t in texts.split() if _built(cls, **{argument: t})]
    parameters = _parameters(cls.__init__) if _is_ours(cls.__init__) else {}
    # What `**options` declares must also be accepted.
    for name in parameters.keys() - inspect.signature(cls.__init__).parameters.keys():
        value = 1 if name == "chunk_size" else None
        if not _built(cls, **{name: value}):
            del parameters[name]
    yield path, {"parameters": parameters, "traits": traits}

    for name in _attributes(cls):
        is_frozen = dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen
        yield f"{path}.{name}", {"traits": [] if is_frozen else ["assignment"]}
    for name in dir(cls):
        member = getattr(cls, name)
        if name.startswith("_") and name not in PROTOCOLS:
            continue
        if isinstance(member, property) and _is_ours(member.fget):
            yield f"{path}.{name}", {"traits": ["assignment"] if member.fset else []}
        elif callable(member) and _is_ours(member):
            yield f"{path}.{name}", {"parameters": _parameters(member)}


def _attributes(cls):
    """Those of an instance, with a module's parameters, buffers and children."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    (instance,) = _built(cls) or [cls]
    return [n for n in dir(instance) if not n.startswith("_") and not hasattr(cls, n)]


def _built(cls, **keywords):
    """A list of one instance, or an empty one if the class refuses these keywords."""
    parameters = _parameters(cls.__init__) if _is_ours(cls.__init__) else {}
    needed = {name: EXAMPLES.get(name) for name, own in parameters.items() if own[2] == REQUIRED}
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        return [cls(**needed | keywords)]
    return []


def _parameters(function):
    described = {}
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, p in enumerate(listed):
        if p.kind is p.VAR_KEYWORD:
            described |= {name: [None, True, "optional"] for name in _keywords(function, p)}
        elif p.kind is not p.VAR_POSITIONAL:
            place = None if p.kind is p.KEYWORD_ONLY else position
            default = REQUIRED if p.default is p.empty else _shown(p.default)
            described[p.name] = [place, p.kind is not p.POSITIONAL_ONLY, default]
    return described


def _keywords(function, parameter):
    if function is run_experiment:
        return list(SETTINGS)
    unpacked = typing.get_args(parameter.annotation)
    return list(getattr(unpacked[0], "__annotations__", ())) if unpacked else []


def _command_line():
    for command in COMMANDS:
        actions = _parser_of(command)._actions[1:]
        positionals = [action for action in actions if not action.option_strings]
        required = {
            f"argument {i}": [i, False, REQUIRED] for i, a in enumerate(positionals) if a.required
        }
        for action in actions:
            if action.required and action.option_strings:
                required[action.option_strings[0]] = [None, True, REQUIRED]
            traits = [f"nargs={action.nargs}", *(f"the choice {c}" for c in action.choices or ())]
            for flag in action.option_strings or [f"argument {positionals.index(action)}"]:
                yield f"fastcl {command} {flag}", {"traits": traits}
        yield f"fastcl {command}", {"parameters": required}
    for name, method in METHODS.items():
        yield f"method {name}", {"traits": list(method.kinds)}
    for name, scenario in SCENARIOS.items():
        default = f"the default {next(iter(scenario.presets))}"
        yield f"scenario {name}", {"traits": [*scenario.presets, default]}


def _parser_of(command):
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        main([command, "--help"])
    return print_help.call_args[0][0]


def _is_backend(name):
    with contextlib.suppress(ValueError), fastcl.backend(name):
        return True
    return False


def _shown(default):
    return getattr(default, "__name__", None) or repr(default)


def _module_of(value):
    return str(getattr(value, "__module__", ""))


def _is_ours(value):
    return _module_of(value).startswith("fastcl")


def _is_exported(cls):
    package = sys.modules[".".join(cls.__module__.split(".")[:2])]
    return cls.__name__ in getattr(package, "__all__", ())


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in describe().items()]
    with open(sys.argv[1], "x") as file:  # A released list is never rewritten.
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
