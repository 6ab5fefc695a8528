import base64
import csv
import html
import json
import re
import xml.etree.ElementTree as ElementTree
from pathlib import Path
from statistics import fmean, stdev

import data_files
import pytest

from fastcl.cli import main
from fastcl.experiments import load_results, run_experiment
from fastcl.experiments.report import figures
from fastcl.experiments.report.groups import groups_of

LABELS = ["=cmd()", "a<script>", 'b,"$x^$"', "c\x01猫"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    path = data_files.write_own_npz(folder / "own.npz", LABELS)
    run_experiment(path, ["gim-lmn", "replay"], seeds=[0, 1], steps=3, out=folder / "first")
    return folder / "first"


def chart_texts(page):
    """Each chart's words, by the start of its caption. A chart must be well-formed XML."""
    charts = re.findall(r'<img src="data:image/svg\+xml;base64,([^"]+)" alt="(\w+ \w+)', page)
    return {
        alt: " ".join(ElementTree.fromstring(base64.b64decode(svg)).itertext())
        for svg, alt in charts
    }


def test_page_has_every_part_and_needs_no_other_file(folder):
    page, runs = (folder / "report.html").read_text("utf-8"), load_results(folder).runs
    assert set(chart_texts(page)) == {
        "Accuracy over",
        "Time and",
        "Class confusion",
        "Learning curves",
        "Embedding drift",
    }
    assert [page.count(part) for part in ("Accuracy matrix", "Routing conf", "Relatedness")] == [
        2,
        1,
        1,
    ]
    assert not re.search(r'<script|<link|url\(|(src|href)="(?!data:)', page)
    for seeds in (runs[:2], runs[2:]):
        values = [100 * run.final_accuracy for run in seeds]
        assert f"<td>{fmean(values):.1f} ({stdev(values):.1f})</td>" in page


def test_routing_and_memory_figures(folder):
    gim, _, replay, _ = load_results(folder).runs
    assert [sum(row) for row in gim.routing_confusion] == pytest.approx([1, 1])
    assert [gim.relatedness[task][task] for task in (0, 1)] == [1, 1]
    assert gim.memory_bytes == 0
    # An LMN of 64 units on 2 features with 4 outputs; all 80 samples, padded to 5 steps.
    assert replay.model_bytes == 4 * (2 * 64 + 3 * 64 * 64 + 2 * 64 + 65 * 4)
    assert replay.memory_bytes == 80 * (5 * 2 * 4 + 3 * 8)


def test_the_first_chart_ends_at_the_tables_accuracies(folder):
    groups = groups_of([results := load_results(folder)])
    lines = figures.accuracy_so_far.__wrapped__(groups).axes[0].lines
    for line, group in zip(lines, groups, strict=True):
        first = fmean(run.accuracy_matrix[0][0] for run in group.runs)
        expected = [100 * first, 100 * results.mean(group.series)]
        assert line.get_ydata().tolist() == pytest.approx(expected)
    page = (folder / "report.html").read_text("utf-8")
    assert page.index('alt="Accuracy over') < page.index("<table")


@pytest.mark.parametrize("method", ["gim-lmn", "a-lmn", "analytic", "naive"])
def test_class_confusion_agrees_with_the_accuracies(own_file, method):
    settings = {"steps": 3, "shuffle_classes": True}
    settings |= {"gate_features": 100} if method == "analytic" else {}
    (run,) = run_experiment(own_file, [method], seeds=[1], **settings).runs
    labels, cells = run.class_confusion.values()
    assert labels == [label for task in run.task_classes for label in task]
    for task, accuracy in zip(run.task_classes, run.accuracy_matrix[-1], strict=True):
        own = [cell for cell in cells if labels[cell[0]] in task]
        right = sum(count for true, answer, count in own if true == answer)
        assert right / sum(count for *_, count in own) == pytest.approx(accuracy)
    if method == "a-lmn":  # Its newest module answers for every class.
        assert {labels[answer] for _, answer, _ in cells} <= {*run.task_classes[-1]}


def test_labels_stay_text(folder):
    page = (folder / "report.html").read_text("utf-8")
    assert all(label in html.unescape(page) for label in LABELS)
    assert 'b,"$x^$", c?猫' in chart_texts(page)["Learning curves"]
    with (folder / "results.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["classes"] == "'{}, {} | {}, {}".format(*LABELS)
    assert [float(row["final_accuracy"]) for row in rows] == [
        run.final_accuracy for run in load_results(folder).runs
    ]


@pytest.mark.parametrize(
    ("sweep", "values"),
    [("tasks=1,3", [1, 3]), ("sampling=uniform,Distance", ["uniform", "distance"])],
)
def test_sweep_and_comparison(folder, own_file, capsys, monkeypatch, sweep, values):
    with monkeypatch.context() as patch:
        patch.setattr("fastcl.experiments.report.render_page", lambda _: "")
        assert (
            main(f"run {own_file} --method embedding --steps 2 --sweep {sweep} --out b".split())
            == 0
        )
    name = sweep.partition("=")[0]
    assert [run.settings[name] for run in load_results("b").runs] == values

    assert main(["report", str(folder), "b", "--out", "both.html"]) == 0
    page = Path("both.html").read_text("utf-8")
    assert "first: replay" in page
    assert f"b: embedding, {name}={values[1]}" in page
    assert name in chart_texts(page)["Means over"]
    assert len(Path("both.csv").read_text("utf-8").splitlines()) == 1 + 4 + 2

    assert main(["report", "b", "--out", "both.html"]) == 1
    assert "both.html exists already" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-30], "is not a results file"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2, and this fastcl"),
        (lambda text: json.dumps(json.loads(text) | {"runs": []}), "has no finished run"),
        (lambda text: text.replace('"accuracy_matrix": [', '"accuracy_matrix": [7, '), "damaged"),
    ],
)
def test_bad_results_get_one_line(folder, capsys, damage, cause):
    Path("results.json").write_text(damage((folder / "results.json").read_text()))
    assert main(["report", "."]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
