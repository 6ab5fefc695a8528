import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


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
    [page for page in sorted(ROOT.glob("docs/*.md")) if examples(page)],
    ids=lambda p: p.name,
)
def test_manual_examples_run(page):
    namespace = {}
    for code in examples(page):
        exec(code, namespace)
