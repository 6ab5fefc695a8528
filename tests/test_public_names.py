"""The names, signatures and flags that the manual shows."""

import ast
import contextlib
import importlib
import inspect
import re
from pathlib import Path

import pytest
from helpers import run_python

from fastcl import cli

ROOT = Path(__file__).parents[1]
MANUAL = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])


def listed_names():
    """Those of docs/api.md. A name after "with" is an attribute of the one before."""
    rows = re.findall(r"^\|(?: `(\S+)`)? \| (`.*) \| ", (ROOT / "docs/api.md").read_text(), re.M)
    for name, cell in rows:
        if name:
            owner = module = importlib.import_module(name)
        for is_attribute, word in re.findall(r"(with )?`(\w+)`", cell):
            owner = module if not is_attribute and hasattr(module, word) else owner
            yield word, (value := getattr(owner, word))
            owner = value if inspect.isclass(value) else owner


NAMES = dict(listed_names())
CALLS = re.findall(
    rf"(## )?`(?:[\w, ]+ = )?(?:fastcl[\w.]*\.)?({'|'.join(NAMES)})\((.*?)\)`", MANUAL
)


@pytest.mark.parametrize(("heading", "name", "arguments"), sorted(set(CALLS)))
def test_a_printed_call_is_accepted(heading, name, arguments):
    signature = inspect.signature(NAMES[name])
    parameters = {key: p for key, p in signature.parameters.items() if key != "self"}
    signature = signature.replace(parameters=parameters.values())
    call = ast.parse(f"f({arguments.replace('*, ', '').replace('..., ', '')})").body[0].value
    shown = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    signature.bind_partial(*call.args, **shown)
    if heading or "*, " in arguments:  # It is a signature, with the order and the defaults.
        positional = re.findall(r"(?:^|, )(\w+)", arguments.split("*, ")[0])
        assert [*signature.bind(*positional).arguments] == positional
        defaults = {key: parameters[key].default for key in shown}
        assert {key: ast.literal_eval(value) for key, value in shown.items()} == defaults


def test_each_printed_flag_exists(capsys):
    for command in ("learn", "evaluate", "predict", "export", "gather", "run", "report"):
        with contextlib.suppress(SystemExit):
            cli.main([command, "--help"])
    pages = [
        (ROOT / f"docs/{name}.md").read_text()
        for name in ("command-line", "classifiers", "data", "evaluating", "microcontroller")
    ]
    shown, known = (
        {*re.findall(r"(?<![\w-])--[a-z][\w-]+", text)}
        for text in (" ".join(pages), capsys.readouterr().out)
    )
    assert len(shown) > 20
    assert shown - known == {"--gc-sections"}  # the linker's


def test_the_import_needs_only_torch_and_numpy():
    hidden = dict.fromkeys(["bs4", "pandas", "sklearn", "tqdm", "transformers"])
    result = run_python(f"import sys; sys.modules.update({hidden}); import fastcl.strategies")
    assert result.returncode == 0, result.stderr
