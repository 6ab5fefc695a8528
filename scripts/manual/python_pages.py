"""The reference of the Python interface, with a page for each public module."""

import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from scripts.manual.docstrings import as_markdown, described_names

MODULES = (
    "fastcl",
    "fastcl.estimators",
    "fastcl.strategies",
    "fastcl.huggingface",
    "fastcl.lightning",
    "fastcl.nn",
    "fastcl.ops",
    "fastcl.metrics",
    "fastcl.data",
    "fastcl.experiments",
    "fastcl.cli",
)
# Members that only other parts of fastcl call. Every other one with no underscore is public.
INTERNAL = {
    "AnalyticGate": "add_task awaits_end end_task loss",
    "AutoencoderGate": "add_task awaits_end end_task loss",
    "ContinualTrainer": "log",
    "DERPlusPlus": "drift logits_to_keep",
    "Draw": "rechunk write_gradient",
    "Images": "at_most bounded_batches describe doubts hold_out shuffled_batches",
    "LabelledData": "split_from",
    "LSTM": "orthogonality_penalty states",
    "ProgressiveRNN": "routed",
    "Provenance": "from_state only renamed state window_and_hop with_lengths with_sources "
    "without_sources",
    "Results": "write",
    "Sequences": "at_most bounded_batches describe doubts hold_out shuffled_batches",
    "Source": "identity telling_digests",
    "StrategyCallback": "state_dict",
}
_ONLY_RETURNED = ("Classifier", "Draw", "Stream")  # Users never call their constructors.
_PROPERTIES = (property, functools.cached_property)
_WIDEST_SIGNATURE = 80
_BETWEEN_ARGUMENTS = re.compile(r", (?![^(]*\))")  # a comma that is not within a tuple


class Undocumented(Exception):
    """A public name, or one of its arguments, has no description."""


def public_names(module: ModuleType) -> dict[str, Any]:
    """Its classes and functions, in the order of the alphabet."""
    values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


def page_of(module_name: str) -> str:
    module = importlib.import_module(module_name)
    values = public_names(module)
    contents = ", ".join(f"[`{name}`](#{name.lower()})" for name in values)
    parts = [f"# `{module_name}`", inspect.getdoc(module) or "", f"It has {contents}."]
    for name, value in values.items():
        parts.append(f"## `{name}`")
        if inspect.isclass(value):
            parts += class_parts(value, [*values.values()])
        else:
            parts += function_parts(name, value)
    return "\n\n".join(parts)


def class_parts(cls: type, public: list[Any]) -> Iterator[str]:
    name = cls.__name__
    if name in _ONLY_RETURNED or issubclass(cls, Exception | dict):
        yield _description(name, cls.__doc__, [])
    else:
        yield from function_parts(name, cls)

    parents = [base for base in cls.__mro__[1:] if base in public]
    if parents:
        links = (f"[`{base.__name__}`](#{base.__name__.lower()})" for base in parents)
        yield f"It also has the calls of {' and '.join(links)}."

    for member_name, member in _members(cls, parents).items():
        full_name = f"{name}.{member_name}"
        yield f"### `{full_name}`"
        if isinstance(member, _PROPERTIES):
            yield f"*Property.* {_description(full_name, member.__doc__, [])}"
        else:
            yield from function_parts(member_name, member)


def function_parts(name: str, function: Any) -> Iterator[str]:
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    yield f"```py\n{_call(name, parameters)}\n```"
    yield _description(function.__qualname__, function.__doc__, [p.name for p in parameters])


def _members(cls: type, parents: list[type]) -> dict[str, Any]:
    """Its public methods and properties, apart from those that a public parent describes."""
    described_above = {base for parent in parents for base in parent.__mro__}
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fastcl.")]
    members: dict[str, Any] = {}
    for base in (base for base in ours if base not in described_above):
        for name in vars(base):
            if _is_public(cls, name) and not _is_plain_override(base, name):
                members.setdefault(name, getattr(base, name))
    return members


def _is_public(cls: type, name: str) -> bool:
    if name.startswith("_") and name != "__call__":
        return False
    if name in INTERNAL.get(cls.__name__, "").split():
        return False
    member = inspect.getattr_static(cls, name)
    is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
    is_scikit_learns = name.startswith("set_") and name.endswith("_request")
    return (is_method or isinstance(member, _PROPERTIES)) and not is_scikit_learns


def _is_plain_override(cls: type, name: str) -> bool:
    """One with no docstring does what its base says, and torch's convention covers a reset."""
    if name == "reset_parameters":
        return True
    member = inspect.unwrap(vars(cls)[name])
    return not member.__doc__ and any(name in vars(base) for base in cls.__mro__[1:])


def _description(name: str, docstring: str | None, arguments: list[str]) -> str:
    if not docstring:
        raise Undocumented(f"{name} has no docstring")
    docstring = inspect.cleandoc(docstring)
    described = described_names(docstring)
    if missing := [argument for argument in arguments if argument not in described]:
        raise Undocumented(f"the docstring of {name} does not describe {', '.join(missing)}")
    return as_markdown(docstring)


def _call(name: str, parameters: list[inspect.Parameter]) -> str:
    """On one line if that is short, and else with a line for each argument."""
    shown = [parameter.replace(default=_Shown.of(parameter.default)) for parameter in parameters]
    line = f"{name}{inspect.Signature(shown)}"
    if len(line) <= _WIDEST_SIGNATURE:
        return line
    arguments = _BETWEEN_ARGUMENTS.split(line.removeprefix(f"{name}(").removesuffix(")"))
    return "\n".join([f"{name}(", *(f"    {argument}," for argument in arguments), ")"])


class _Shown(str):
    """A default as a user would type it."""

    @classmethod
    def of(cls, default: Any) -> Any:
        if default is inspect.Parameter.empty:
            return default
        spelled = repr(default).replace("'", '"')
        return cls({"Ellipsis": "...", "<factory>": "..."}.get(spelled, spelled))

    def __repr__(self) -> str:
        return str(self)
