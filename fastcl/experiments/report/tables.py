"""The table of figures that the terminal and the page share, and the CSV."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fastcl.data.spreadsheets import as_csv
from fastcl.experiments.report.groups import Group, classes_of, experiment_names, groups_of
from fastcl.experiments.results import Results


@dataclasses.dataclass(frozen=True)
class Column:
    title: str
    figure: str
    meaning: str
    scale: float = 100
    digits: int = 1
    is_brief: bool = True  # shown in the terminal too

    def cell(self, group: Group) -> str:
        spread = group.spread(self.figure)
        return spread.text(self.scale, self.digits) if spread else "-"


COLUMNS = [
    Column(
        "Accuracy",
        "final_accuracy",
        "after the last task, per sample, with no task id unless the scenario gives one",
    ),
    Column("Task known", "known_task_accuracy", "the same when told the task"),
    Column("Triangle", "triangle_accuracy", "over all tasks so far, after each", is_brief=False),
    Column("Remembering", "remembering", "100 less the mean loss on earlier tasks", is_brief=False),
    Column("Routing", "routing_accuracy", "single samples sent to their own expert"),
    Column("In groups", "group_accuracy", "accuracy when a batch from one task shares an expert"),
    Column("Seconds", "train_seconds", "of training, without evaluation", 1),
    Column("Model, kB", "model_bytes", "weights and buffers", 1e-3, 0, is_brief=False),
    Column(
        "Kept, kB", "memory_bytes", "samples, importances or a teacher", 1e-3, 0, is_brief=False
    ),
]
_CSV_FIGURES = (
    *("final_accuracy", "known_task_accuracy", "routing_accuracy", "group_routing_accuracy"),
    *("group_accuracy", "train_seconds", "model_bytes", "memory_bytes"),
)


def columns_for(groups: Sequence[Group]) -> list[Column]:
    return [column for column in COLUMNS if any(group.spread(column.figure) for group in groups)]


def print_table(experiments: Sequence[Results]) -> None:
    groups = groups_of(experiments)
    columns = [column for column in columns_for(groups) if column.is_brief]
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("Method", overflow="fold")
    for column in columns:
        table.add_column(column.title, justify="right")
    for group in groups:
        table.add_row(Text(group.name), *(column.cell(group) for column in columns))
    console = Console(highlight=False)
    console.print(table)
    console.print("Percent, averaged over tasks; in brackets, the deviation between seeds.")
    for column in columns[:-1]:
        console.print(f"{column.title}: {column.meaning}.")


def results_csv(experiments: Sequence[Results]) -> str:
    """One row per run, with accuracies from 0 to 1."""
    rows: list[dict[str, Any]] = []
    for results, name in zip(experiments, experiment_names(experiments), strict=True):
        for run in results.runs:
            tasks, last = classes_of(run, results), run.accuracy_matrix[-1]
            row = {"experiment": name, "scenario": results.settings["scenario"]}
            row |= {"method": run.method, "seed": run.seed, "backend": run.backend}
            row |= {"sweep": results.settings.get("sweep"), "sweep_value": run.sweep_value}
            row |= {figure: getattr(run, figure) for figure in _CSV_FIGURES} | run.metrics
            if tasks is not None:
                row["classes"] = " | ".join(", ".join(task) for task in tasks)
            rows.append(row | {f"task_{index}_accuracy": value for index, value in enumerate(last)})
    header = list(dict.fromkeys(key for row in rows for key in row))
    return as_csv([header, *([row.get(key) for key in header] for row in rows)])
