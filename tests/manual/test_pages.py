"""Every example of the manual runs, and prints what its page shows."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.manual.blocks import agree, examples_in

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
GUIDES = sorted(ROOT.glob("docs/guide/*.md"))
OTHERS = sorted({*ROOT.glob("docs/*/*.md")} - {*GUIDES})


def followed(page, *options):
    command = [sys.executable, "-m", "scripts.manual.examples", page, *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1200)


def cases(pages, *marks):
    return [
        pytest.param(page, id=str(page.relative_to(ROOT)), marks=marks)
        for page in pages
        if examples_in(page.read_text())
    ]


@pytest.mark.parametrize("page", [*cases([README, *GUIDES], pytest.mark.deep), *cases(OTHERS)])
def test_a_page_prints_what_it_shows(page, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")  # torchrun's --local-addr
    result = followed(page)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", cases([README, *GUIDES]))
def test_a_guide_has_no_block_that_is_left_out(page):
    text = page.read_text()
    examples = examples_in(text)
    outputs = [example.output for example in examples if example.output is not None]
    assert 2 * (len(examples) + len(outputs)) == text.count("```")
    assert outputs
    assert all(outputs)


@pytest.mark.parametrize("method", ["GEM", "Naive"])
def test_the_readmes_loop_needs_its_strategy(method, capsys):
    (code,) = (each.code for each in examples_in(README.read_text()) if "GEM(" in each.code)
    if method == "Naive":
        code = re.sub(r"GEM\(model.*", "Naive(model)", code).replace("GEM", "Naive")
    exec(code, {})
    percent = int(capsys.readouterr().out.split("%")[0])
    assert percent >= 95 if method == "GEM" else percent <= 60


def test_a_wrong_output_fails_until_it_is_updated(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```sh\npip install no-such-package\n```\n\n"
        "```sh\nmkdir below\ncd below\n```\n\n"
        "```python\n# answer.py\nVALUE = 42\n```\n\n"
        "```python\nimport answer\nprint(answer.VALUE)\n```\n\n```text\n41\n```\n\n"
        "```sh\nls ../below/*.py\n```\n\n<!-- may vary -->\n```text\n```\n"
    )
    assert followed(page).stderr == f"{page}:15 shows\n41\nbut printed\n42\n\n"
    assert followed(page, "--update").returncode == 0
    outputs = [example.output for example in examples_in(page.read_text())]
    assert outputs == [None, None, None, "42\n", "../below/answer.py\n"]
    assert followed(page).returncode == 0


@pytest.mark.parametrize("example", ["sh\nfalse | true\ntrue", "python\n1 / 0", "c\nint x;"])
def test_an_example_that_fails_fails_its_page(example, tmp_path):
    (tmp_path / "page.md").write_text(f"```{example}\n```\n")
    assert followed(tmp_path / "page.md").returncode == 1


@pytest.mark.parametrize(
    ("printed", "is_same"),
    [
        ("wave   97%  of 20, 0.50", True),
        ("wave 100% of 20, 0.54", True),
        ("knock 97% of 20, 0.50", False),
        ("wave 90% of 20, 0.50", False),
        ("wave 97% of 21, 0.50", False),
        ("wave 97% of 20, 0.60", False),
        ("wave 97% of 20, 0.50 0.50", False),
        ("", False),
    ],
)
def test_only_measured_figures_may_move(printed, is_same):
    assert agree("wave 97% of 20, 0.50", printed) == is_same
