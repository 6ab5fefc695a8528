"""`fastcl report`."""

from pathlib import Path

from fastcl._errors import one_line
from fastcl.cli._output import make_room_for
from fastcl.data import DataError
from fastcl.experiments.results import load_results
from fastcl.experiments.running.folder import new_folder


def execute(folders: list[Path], out: Path | None) -> None:
    from fastcl.experiments.report import write_report  # These need the extra.
    from fastcl.experiments.report.tables import print_table

    experiments = [load_results(folder) for folder in dict.fromkeys(folders)]
    for results in experiments:
        if not results.runs:
            raise DataError(f"{results.folder}: has no finished run yet")
    page = new_folder("report") if out is None else out
    page = page if page.suffix.lower() in (".html", ".htm") else page / "report.html"
    make_room_for(page, page.with_suffix(".csv"))
    try:
        write_report(experiments, page, page.with_suffix(".csv"))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        names = ", ".join(map(str, folders))
        raise DataError(f"{names}: a results.json is damaged ({one_line(error)})") from None
    print_table(experiments)
    print(f"Wrote {page} and {page.with_suffix('.csv')}")
