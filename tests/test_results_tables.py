"""The script behind docs/background/results.md, and that the page holds what it last measured."""

import json
from functools import partial

import pytest

from bench.results import __main__ as script
from bench.results.experiments import experiment
from bench.results.record import Record
from bench.results.tables import Cell, Trial, best_on_validation, percent, trials_in

PAGE = "Before.\n\n<!-- table: own -->\n\n| old |\n|---|\n\nAfter.\n"


def table_of(cell):
    return {"own": [["Score"], [cell]]}


def enter(record, trial, scores, seconds=1, **outcome):
    for seed, score in enumerate(scores):
        record.add(trial, seed, {"figures": {"score": score}, "seconds": seconds, **outcome})


@pytest.fixture
def record(tmp_path):
    return Record(tmp_path / "runs.jsonl")


@pytest.fixture
def page(tmp_path):
    (tmp_path / "page.md").write_text(PAGE)
    return tmp_path / "page.md"


@pytest.mark.parametrize(
    ("scores", "text"),
    [([0.5, 0.6, 0.7], "60.0 ± 10.0 (95)"), ([0.5, 0.6], "50.0 (95)"), ([0.5], "50.0 (95)")],
)
def test_a_cell_has_three_seeds_or_the_first(record, page, scores, text):
    enter(record, trial := Trial("a", None), scores)
    assert script.rewrite(page, table_of(percent(trial, "score", paper=95)), record) == []
    assert page.read_text() == PAGE.replace("| old |\n|---|", f"| Score |\n|---|\n| {text} |")


@pytest.mark.parametrize(("seconds", "missing"), [(299, [1, 2]), (300, [])])
def test_only_a_quick_trial_gets_more_seeds(record, seconds, missing):
    trial = Trial("a", None)
    assert record.missing_seeds(trial) == [0]
    enter(record, trial, [0.5], seconds)
    assert record.missing_seeds(trial) == missing


def test_a_run_with_other_settings_does_not_count(record, page):
    enter(record, Trial("a", None, {"steps": 1}), [0.5])
    table = table_of(percent(Trial("a", None, {"steps": 2}), "score"))
    assert script.rewrite(page, table, record) == ["own: 1 of its 1 trials have not run"]
    assert page.read_text() == PAGE


def test_a_missing_run_shows_in_its_cell(record, page):
    done, missing = Trial("a", None), Trial("b", None)
    enter(record, done, [0.5])
    table = {"own": [["A", "B"], [percent(done, "score"), percent(missing, "score")]]}
    assert script.rewrite(page, table, record) == ["own: 1 of its 2 trials have not run"]
    assert "| 50.0 | not run |" in page.read_text()


def test_runs_on_different_data_make_no_table(record, page):
    trials = [Trial(name, None) for name in "ab"]
    for trial in trials:
        enter(record, trial, [0.5], data={"cifar": trial.name})
    (problem,) = script.rewrite(page, table_of(Cell(trials, lambda *_: "")), record)
    assert "different data for cifar" in problem
    assert page.read_text() == PAGE


def test_a_sweep_is_decided_on_validation_data(record):
    for name, validation, test in (("weak", 0.9, 0.1), ("strong", 0.8, 0.7)):
        figures = {"validation": validation, "test": test}
        record.add(Trial(name, None), 0, {"figures": figures, "seconds": 1})
    runs = [record.figures_of(Trial(name, None)) for name in ("weak", "strong")]
    assert best_on_validation([1, 10], runs)[0] == 1


def test_keeps_finished_runs_and_goes_on_after_a_failure(monkeypatch, tmp_path, page, capsys):
    tiny = partial(experiment, method="naive", tasks=1, steps=2)
    tables = table_of(percent(tiny("digits"), "final_accuracy"))
    tables["lost"] = [["Score"], [percent(tiny("absent.npz"), "final_accuracy")]]
    runs = tmp_path / "runs.jsonl"
    for name, value in {"PAGE": page, "RUNS": runs, "WORK": tmp_path, "TABLES": tables}.items():
        monkeypatch.setattr(script, name, value)

    assert script.main(["--data", str(tmp_path)]) == 1
    assert "absent.npz: no such file" in capsys.readouterr().err
    assert [json.loads(line)["seed"] for line in runs.read_text().splitlines()] == [0, 1, 2]
    assert " ± " in page.read_text()

    assert script.main(["own"]) == 0
    assert capsys.readouterr().out == ""


def test_no_kept_run_is_outdated():
    record = Record(script.RUNS)
    trials = {trial.name: trial for own in script.TABLES.values() for trial in trials_in(own)}
    assert [
        k for k in record.runs if k[0] not in trials or not record.run_of(trials[k[0]], k[1])
    ] == []


def test_the_page_holds_the_kept_runs(page):
    page.write_text(script.PAGE.read_text())
    script.rewrite(page, script.TABLES, Record(script.RUNS))
    assert page.read_text() == script.PAGE.read_text()
