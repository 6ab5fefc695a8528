"""The docstrings and the help texts, and the reference that is generated from them."""

import doctest
import importlib
import inspect
import shlex

import numpy as np
import pytest
import torch

from fastcl import cli
from scripts.manual import python_pages
from scripts.manual.docstrings import as_markdown
from scripts.manual.reference import generated_pages

PAGES = [python_pages.public_names(importlib.import_module(name)) for name in python_pages.MODULES]
DOWNLOADING = "TextClassifier", "ImageClassifier"


def classes_with_their_pages():
    for page in PAGES:
        for name, cls in page.items():
            if inspect.isclass(cls) and not issubclass(cls, Exception | dict):
                marks = [pytest.mark.deep] if name in DOWNLOADING else []
                yield pytest.param(cls, page, id=name, marks=marks)


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize(("cls", "page"), [*classes_with_their_pages()])
def test_a_class_has_an_example_that_runs(cls, page):
    names = {"np": np, "torch": torch, **page}
    test = doctest.DocTestParser().get_doctest(cls.__doc__, names, cls.__name__, None, 0)
    failed, tried = doctest.DocTestRunner().run(test)
    assert (failed, tried > 0) == (0, True)


@pytest.mark.parametrize(
    "command", ["learn", "evaluate", "predict", "export", "gather", "run", "report"]
)
def test_the_examples_in_a_commands_help_are_accepted(command, capsys, monkeypatch):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    lines = capsys.readouterr().out.split("examples:\n")[1].splitlines()
    monkeypatch.setattr(f"fastcl.cli.{command}.execute", lambda **_: None)
    assert {cli.main(shlex.split(line)[1:]) for line in lines} == {0}


def test_the_reference_is_up_to_date():
    outdated = [path.name for path, text in generated_pages().items() if path.read_text() != text]
    assert outdated == [], "run make docs"


def test_what_lacks_a_description_stops_the_reference():
    class Shelf:
        """Holds things."""

        def put(self, thing, place):
            """Adds one.

            Args:
                thing: Any.
            """

    with pytest.raises(python_pages.Undocumented, match="put does not describe place"):
        [*python_pages.function_parts("put", Shelf.put)]
    Shelf.put.__doc__ = None
    with pytest.raises(python_pages.Undocumented, match="put has no docstring"):
        [*python_pages.function_parts("put", Shelf.put)]


def test_a_docstring_loses_nothing_as_markdown():
    docstring = """Adds.

Args:
    a, b: The terms, which
        may be long.

A remark between sections.

Returns:
    Their sum.

Example:
    >>> 1 + 1
    2"""
    assert as_markdown(docstring).split("\n\n") == [
        "Adds.",
        "**Arguments**",
        "- `a`, `b`: The terms, which may be long.",
        "A remark between sections.",
        "**Returns.** Their sum.",
        "```pycon\n>>> 1 + 1\n2\n```",
    ]
