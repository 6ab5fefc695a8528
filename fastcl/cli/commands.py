"""What each subcommand does. Those that need the `experiments` extra import it late."""

import sys
from pathlib import Path
from typing import Any

from fastcl._installation import describe_installation, setup_problem
from fastcl.cli.predict import predict_file
from fastcl.data import DataError
from fastcl.data._files import one_line
from fastcl.data.storage import write_text
from fastcl.estimators.saved_model import load_model
from fastcl.experiments.methods import METHODS
from fastcl.experiments.recipe import SettingError
from fastcl.experiments.results import load_results
from fastcl.experiments.running.experiment import run_experiment
from fastcl.experiments.running.folder import new_folder
from fastcl.experiments.running.plan import checked_device
from fastcl.experiments.scenarios import SCENARIOS


def run(**arguments: Any) -> None:
    from fastcl.experiments.report.tables import print_table

    results = run_experiment(**arguments, progress=True)
    print_table([results])
    print(f"Wrote results.json, results.csv and report.html in {results.folder}")


def report(folders: list[Path], out: Path | None) -> None:
    from fastcl.experiments.report import write_report
    from fastcl.experiments.report.tables import print_table

    experiments = [load_results(folder) for folder in dict.fromkeys(folders)]
    for results in experiments:
        if not results.runs:
            raise DataError(f"{results.folder}: has no finished run yet")
    page = new_folder("report") if out is None else out
    page = page if page.suffix.lower() in (".html", ".htm") else page / "report.html"
    _make_room_for(page, page.with_suffix(".csv"))
    try:
        write_report(experiments, page, page.with_suffix(".csv"))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        names = ", ".join(map(str, folders))
        raise DataError(f"{names}: a results.json is damaged ({one_line(error)})") from None
    print_table(experiments)
    print(f"Wrote {page} and {page.with_suffix('.csv')}")


def predict(model: Path, file: Path, out: Path | None, device: str) -> None:
    from fastcl.experiments.report.tables import as_csv

    rows, accuracy = predict_file(load_model(model, checked_device(device)), file)
    if out is None:
        sys.stdout.write(as_csv(rows))
    else:
        _make_room_for(out)
        write_text(out, as_csv(rows))
    if accuracy is not None:
        print(f"{accuracy:.1%} of {len(rows) - 1:,} agree with the file's labels", file=sys.stderr)


def list_choices() -> None:
    print(f"{'SCENARIO':<18}{'KIND':<11}{'PRESETS':<21}")
    for name, scenario in SCENARIOS.items():
        print(f"{name:<18}{scenario.kind:<11}{', '.join(scenario.presets):<21}{scenario.summary}")
    own = SCENARIOS["digits"]
    print(f"{'FILE.npz, FILE.ts':<18}{own.kind:<11}{', '.join(own.presets):<21}your own data")
    print(f"\n{'METHOD':<18}FOR")
    for name, method in METHODS.items():
        print(f"{name:<18}{', '.join(method.kinds):<32}{method.summary}")


def info() -> None:
    for name, value in describe_installation().items():
        print(f"{name:<16}{value}")
    if problem := setup_problem():
        raise SettingError(problem)


def _make_room_for(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise FileExistsError(f"{path} exists already; choose another --out")
    paths[0].parent.mkdir(parents=True, exist_ok=True)
