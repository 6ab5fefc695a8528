"""What the manual's prose says of names, flags, extras and formats."""

import ast
import importlib
import inspect
import re
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
from helpers import run_python

import fastcl
from scripts.manual import python_pages
from scripts.manual.command_page import command_page

ROOT = Path(__file__).parents[2]
MANUAL = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*/*.md")])
NAMES = {
    name: value
    for module in python_pages.MODULES
    for name, value in python_pages.public_names(importlib.import_module(module)).items()
}
CALLS = re.findall(rf"`(?:fastcl[\w.]*\.)?({'|'.join(NAMES)})\(([^`]*?)\)[`.]", MANUAL)
OF_OTHER_PROGRAMS = {
    "--gc-sections",
    "--local-dir",
    "--nproc-per-node",
    "--revision",
    "--standalone",
}
OF_THE_GUIDES_SCRIPTS = {"--shard"}
OF_THE_BENCHMARKS = {"--few-shot"}


@pytest.mark.parametrize(("name", "arguments"), sorted(set(CALLS)))
def test_a_printed_call_is_accepted(name, arguments):
    call = ast.parse(f"f({arguments})").body[0].value
    keywords = {keyword.arg: None for keyword in call.keywords}
    assert inspect.signature(NAMES[name]).bind_partial(*call.args, **keywords).arguments


def test_each_printed_flag_exists():
    shown, known = (
        {*re.findall(r"(?<![\w-])--[a-z][\w-]+", text)} for text in (MANUAL, command_page())
    )
    assert shown - known == OF_OTHER_PROGRAMS | OF_THE_GUIDES_SCRIPTS | OF_THE_BENCHMARKS


def test_each_extra_for_users_is_printed_and_exists():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    shown = ",".join(re.findall(r"pip install '\.\[(.*?)\]'", MANUAL)).split(",")
    assert {*shown} == project["optional-dependencies"].keys() - {
        "avalanche",
        "bench",
        "dev",
        "peers",
    }


def test_each_page_that_the_source_names_exists():
    source = "\n".join(path.read_text() for path in ROOT.glob("fastcl/**/*.py"))
    named = re.findall(r"docs/[\w/-]+\.md", source)
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_format_numbers_are_those_that_are_written():
    constants = {
        "A classifier": "estimators.storable.CLASSIFIER_FORMAT",
        "A device's state": "estimators.export.c_state._FORMAT",
        "A strategy's state": "strategies._state.STATE_FORMAT",
        "A strategy's checkpoint folder": "strategies._checkpoint._FORMAT",
        "A trainer's checkpoint": "_trainer.files._FORMAT",
        "A run's results": "experiments.results.RESULTS_FORMAT",
        "A run's GIM": "estimators.gim.saved_model.MODEL_FORMAT",
        "A run's checkpoint": "experiments.running.job.CHECKPOINT_FORMAT",
    }
    page = (ROOT / "docs/reference/file-formats.md").read_text()
    shown = {what: int(number) for what, number in re.findall(r"\| (A .*?) \|.*\| (\d+) \|", page)}
    assert shown == {what: resolve_name(f"fastcl.{name}") for what, name in constants.items()}


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1] in (
        fastcl.__version__,
        "Unreleased",
    )


def test_the_import_needs_only_torch_and_numpy():
    hidden = dict.fromkeys(["bs4", "pandas", "sklearn", "tqdm", "transformers"])
    result = run_python(f"import sys; sys.modules.update({hidden}); import fastcl.strategies")
    assert result.returncode == 0, result.stderr
