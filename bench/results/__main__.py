"""Reruns tables of docs/background/results.md, and rewrites them.

Finished runs are kept in bench/results/runs.jsonl, and only the missing ones are made. A trial that
takes under five minutes gets three seeds. An interrupted experiment goes on from its last task.
"""

import argparse
import sys
from pathlib import Path

from filelock import FileLock

from bench.results import (
    chat,
    defaults,
    embedding_paper,
    ewc_strength,
    gates,
    gim_paper,
    language,
    published,
    transformer,
)
from bench.results.record import SEEDS, Record
from bench.results.running import checkpoint_of, run_missing
from bench.results.tables import as_markdown, rewritten, trials_in
from fastcl.data.downloads import cache_folder

ROOT = Path(__file__).parents[2]
PAGE, RUNS, WORK = (
    ROOT / "docs/background/results.md",
    ROOT / "bench/results/runs.jsonl",
    ROOT / "runs/results",
)
_SECTIONS = (
    gates,
    gim_paper,
    embedding_paper,
    published,
    defaults,
    transformer,
    language,
    chat,
    ewc_strength,
)
TABLES = {name: table for section in _SECTIONS for name, table in section.TABLES.items()}


def rewrite(page, tables, record):
    """Writes each table that has any run, and returns what is missing or keeps one back."""
    text, problems = page.read_text(), []
    for name, table in tables.items():
        trials = trials_in(table)
        if waiting := sum(not record.run_of(trial, SEEDS[0]) for trial in trials):
            problems.append(f"{name}: {waiting} of its {len(trials)} trials have not run")
        if mixed := record.mixed_data(trials):
            problems.append(f"{name}: its runs read different data for {mixed[0]}; pass --afresh")
        elif waiting < len(trials):
            text = rewritten(text, name, as_markdown(table, record.figures_of))
    page.write_text(text)
    return problems


def parse(words):
    parser = argparse.ArgumentParser("python -m bench.results", description=__doc__)
    add = parser.add_argument
    add("tables", nargs="*", help=f"Any of {', '.join(TABLES)}. The default is all.")
    add("--data", type=Path, default=cache_folder(), help="The folder that holds the data sets.")
    add("--jobs", type=int, default=1, help="Runs at once, each on one thread.")
    add("--afresh", action="store_true", help="Discard the kept runs of these tables first.")
    add("--list", action="store_true", help="Print the missing runs, and make none.")
    arguments = parser.parse_args(words)
    if unknown := [name for name in arguments.tables if name not in TABLES]:
        parser.error(f"there is no table {unknown[0]}; choose from {', '.join(TABLES)}")
    if arguments.afresh and arguments.list:
        parser.error("give --afresh or --list, not both")
    return arguments


def main(words=None):
    arguments = parse(words)
    tables = {name: TABLES[name] for name in arguments.tables or TABLES}
    trials = trials_in([row for table in tables.values() for row in table])
    if arguments.list:
        record = Record(RUNS)
        for trial in trials:
            for seed in record.missing_seeds(trial):
                print(f"{trial.name}, seed {seed}")
        return 0

    WORK.mkdir(parents=True, exist_ok=True)
    with FileLock(WORK / ".lock", timeout=0):
        record = Record(RUNS)
        if arguments.afresh:
            record.forget(trials)
            for path in (checkpoint_of(trial, seed, WORK) for trial in trials for seed in SEEDS):
                path.unlink(missing_ok=True)
        problems = run_missing(trials, record, arguments.data, WORK, arguments.jobs)
        problems += rewrite(PAGE, tables, record)
    for problem in problems:
        print(problem, file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
