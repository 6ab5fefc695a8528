"""The folder of C code for a compact classifier. It is also an Arduino library."""

import re
from pathlib import Path

import jinja2

import fastcl
from fastcl.analytic.compact.features import CompactSequences
from fastcl.estimators.export.c_constants import constants_of
from fastcl.estimators.export.device import Device, factor_sizes

_SOURCES = Path(__file__).with_name("c")
_MARK = "/* The constants go here. */"
_STANDARD_HEADERS = "math", "stdint"


def c_files(device: Device, name: str) -> dict[str, str]:
    """Each one's text, by its path within the folder."""
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,30}", name) or name in _STANDARD_HEADERS:
        raise ValueError(
            "name must be up to 31 lower-case letters, digits and underscores, start with a "
            f"letter, and not be that of a standard header; got {name!r}"
        )
    source = _source("arithmetic.c").replace(_MARK, constants_of(device))
    texts = {
        f"{name}.h": _header(device),
        f"{name}.c": source,
        "library.properties": _source("library.properties"),
        "examples/Teach/Teach.ino": _source("Teach.ino"),
    }
    return {path: _renamed(text, name) for path, text in texts.items()}


def _header(device: Device) -> str:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    environment.filters["count"] = "{:,}".format
    return environment.from_string(_source("model.h.jinja")).render(
        version=fastcl.__version__,
        device=device,
        sizes=device.sizes(),
        features=device.model.features,
        is_sequence=isinstance(device.model.features, CompactSequences),
        factor_size=sum(factor_sizes(device.model)),
    )


def _source(file: str) -> str:
    return (_SOURCES / file).read_text(encoding="utf-8")


def _renamed(text: str, name: str) -> str:
    """Every public name has the prefix, so that a program can hold several models."""

    def renamed(match: re.Match[str]) -> str:
        return {"model": name, "MODEL": name.upper()}.get(match[0], match[0])

    # A line that is one string holds a name of the user's own.
    return re.sub(r'(?m)^ +".*",$|\b(?:model|MODEL)(?=_|\.h\b)', renamed, text)
