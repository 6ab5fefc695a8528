"""Turns a docstring in Google's style into Markdown."""

import re
import textwrap

_SECTION = re.compile(r"^(Args|Attributes|Returns|Example):\n((?:(?: {4}.*)?\n)+)", re.MULTILINE)
_ENTRY = re.compile(r"^ {4}([\w, ]+): (.*(?:\n {8}.*)*)", re.MULTILINE)


def described_names(docstring: str) -> set[str]:
    """The arguments and the attributes that have an entry. One entry may describe several."""
    return {name for names, _ in _ENTRY.findall(docstring) for name in names.split(", ")}


def as_markdown(docstring: str) -> str:
    return _SECTION.sub(_section, docstring + "\n").strip()


def _section(match: re.Match[str]) -> str:
    title, body = match.groups()
    text = textwrap.dedent(body).strip()
    if title == "Example":
        return f"```pycon\n{text}\n```\n\n"
    if title == "Returns":
        return f"**Returns.** {text}\n\n"
    heading = "Arguments" if title == "Args" else title
    entries = "\n".join(_entry(*entry) for entry in _ENTRY.findall(body))
    return f"**{heading}**\n\n{entries}\n\n"


def _entry(names: str, text: str) -> str:
    quoted = ", ".join(f"`{name}`" for name in names.split(", "))
    return f"- {quoted}: {' '.join(text.split())}"
