import doctest
import inspect
import re
import shlex
from pathlib import Path

import pytest

from fastcl import (
    cli,
    data,
    estimators,
    experiments,
    huggingface,
    lightning,
    metrics,
    nn,
    strategies,
)

ROOT = Path(__file__).parents[1]
PUBLIC = [
    *(
        getattr(m, name)
        for m in (data, estimators, experiments, nn, strategies)
        for name in m.__all__
    ),
    *(metrics.AccuracyMatrix, huggingface.ContinualTrainer, lightning.StrategyCallback),
]
CLASSES = [own for own in PUBLIC if inspect.isclass(own) and not issubclass(own, Exception | dict)]


DOWNLOADING = "media.md", "TextClassifier", "ImageClassifier"


def case(value, name):
    return pytest.param(value, id=name, marks=[pytest.mark.deep] if name in DOWNLOADING else [])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_readme_classifier_keeps_its_first_classes(capsys):
    exec(examples(ROOT / "README.md")[0], {})
    assert int(capsys.readouterr().out.split("%")[0]) >= 95


@pytest.mark.parametrize("method", ["GEM", "Naive"])
def test_readme_example_needs_its_strategy(method, capsys):
    code = examples(ROOT / "README.md")[1]
    if method == "Naive":
        code = re.sub(r"GEM\(model.*", "Naive(model)", code).replace("GEM", "Naive")
    exec(code, {})
    percent = int(capsys.readouterr().out.split("%")[0])
    assert percent >= 95 if method == "GEM" else percent <= 60


@pytest.mark.parametrize(
    "page",
    [case(page, page.name) for page in sorted(ROOT.glob("docs/*.md")) if examples(page)],
)
def test_manual_examples_run(page):
    namespace = {}
    for code in examples(page):
        exec(code, namespace)


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("cls", [case(cls, cls.__name__) for cls in CLASSES])
def test_a_docstring_has_every_argument_and_an_example_that_runs(cls):
    named = re.findall(r"^ {4}([\w, ]+):", inspect.getdoc(cls), re.MULTILINE)
    if cls is not strategies.Draw:  # Users are given one, and never build it.
        assert {*inspect.signature(cls).parameters} <= {*", ".join(named).split(", ")}
    names = dict(vars(inspect.getmodule(cls)))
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
