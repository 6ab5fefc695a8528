"""`fastcl run`."""

from typing import Any

from fastcl.cli._run_arguments import table_flags
from fastcl.experiments.results import Results
from fastcl.experiments.running.experiment import run_experiment


def execute(**arguments: Any) -> None:
    from fastcl.experiments.report.tables import print_table  # It needs the extra.

    def show(results: Results | None) -> None:
        if results and results.runs:
            print_table([results])
            print(f"Wrote results.json, results.csv and report.html in {results.folder}")

    table = {name: value for name in table_flags() if (value := arguments.pop(name)) is not None}
    try:
        show(run_experiment(**arguments, table=table, progress=True))
    except BrokenPipeError:
        raise OSError("standard output was closed, so the run stopped; --resume goes on") from None
    except Exception as error:
        show(getattr(error, "results", None))
        raise
