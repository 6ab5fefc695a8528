"""Shows results: in the terminal, as a CSV, and as one self-contained HTML page."""

from collections.abc import Sequence
from pathlib import Path

from fastcl.data.storage import write_text
from fastcl.experiments.report.page import render_page
from fastcl.experiments.report.tables import results_csv
from fastcl.experiments.results import Results


def write_report(experiments: Sequence[Results], page: Path, table: Path) -> None:
    write_text(table, results_csv(experiments))
    write_text(page, render_page(experiments))
