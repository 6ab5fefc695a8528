"""The reference of the `fastcl` command, from the parser that also prints its `--help`."""

# ruff: noqa: SLF001  (argparse has no public way to list a parser's arguments.)

import argparse
from collections.abc import Iterator

from fastcl.cli import build_parser
from scripts.manual.python_pages import Undocumented

_OPENING = """\
# Commands

This page has what `fastcl COMMAND --help` prints. [Your data's files](data-files.md) says how the
commands read tables and folders. A command that fails prints one line that names the cause, and
ends with a status other than 0."""
_TITLES = {"positional arguments": "Arguments", "options": "Options"}


def command_page() -> str:
    (commands,) = build_parser()._subparsers._group_actions
    contents = (
        f"| [`{name}`](#fastcl-{name}) | {parser.description} |"
        for name, parser in commands.choices.items()
    )
    parts = [_OPENING, "\n".join(["| Command | Job |", "|---|---|", *contents])]
    for parser in commands.choices.values():
        parts += _command_parts(parser)
    return "\n\n".join(parts)


def _command_parts(parser: argparse.ArgumentParser) -> Iterator[str]:
    yield f"## `{parser.prog}`"
    yield parser.description
    if parser.epilog:
        examples = (line.strip() for line in parser.epilog.splitlines()[1:])
        yield "\n".join(["```text", *examples, "```"])

    for group in parser._action_groups:
        actions = [action for action in group._group_actions if action.dest != "help"]
        if actions:
            title = _TITLES.get(group.title, group.title.capitalize())
            yield f"**{title}.** {group.description or ''}".strip()
            yield "\n".join(_entry(parser, action) for action in actions)


def _entry(parser: argparse.ArgumentParser, action: argparse.Action) -> str:
    formatter = parser._get_formatter()
    if not action.help:
        raise Undocumented(f"{parser.prog} has no help for {action.dest}")
    if action.option_strings:
        form = formatter._format_action_invocation(action)
    else:
        form = action.dest if action.nargs is None else f"{action.dest}..."
    return f"- `{form}`: {formatter._expand_help(action)}"
