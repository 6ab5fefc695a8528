"""The finished runs, one to a line of JSON."""

import json

import numpy as np

from fastcl.data.storage import write_text

SEEDS = 0, 1, 2
QUICK_SECONDS = 300  # A trial that takes longer has one seed.


class Record:
    def __init__(self, path):
        self._path = path
        runs = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        self.runs = {(run["trial"], run["seed"]): run for run in runs}

    def add(self, trial, seed, outcome):
        """`outcome` has the run's `figures` and `seconds`."""
        run = {"trial": trial.name, "seed": seed, "settings": trial.settings, **outcome}
        self.runs[trial.name, seed] = run
        self._write()

    def forget(self, trials):
        names = {trial.name for trial in trials}
        self.runs = {key: run for key, run in self.runs.items() if key[0] not in names}
        self._write()

    def run_of(self, trial, seed):
        run = self.runs.get((trial.name, seed))
        return run if run and run["settings"] == trial.settings else None

    def missing_seeds(self, trial):
        """The first seed's time decides whether the others are due."""
        first = self.run_of(trial, SEEDS[0])
        is_quick = first and first["seconds"] < QUICK_SECONDS
        due = SEEDS if is_quick or trial.needs_every_seed else SEEDS[:1]
        return [seed for seed in due if not self.run_of(trial, seed)]

    def figures_of(self, trial):
        """Of every seed once all have run, and until then of the first alone, or else None."""
        runs = [self.run_of(trial, seed) for seed in SEEDS]
        runs = runs if all(runs) else runs[:1]
        if runs[0] is None:
            return None
        names = runs[0]["figures"]
        return {name: np.array([run["figures"][name] for run in runs], float) for name in names}

    def mixed_data(self, trials):
        """The scenarios for which these trials' runs read different files."""
        runs = filter(None, (self.run_of(trial, seed) for trial in trials for seed in SEEDS))
        read = sorted({pair for run in runs for pair in run.get("data", {}).items()})
        names = [name for name, _ in read]
        return sorted({name for name in names if names.count(name) > 1})

    def _write(self):
        write_text(self._path, "".join(json.dumps(self.runs[k]) + "\n" for k in sorted(self.runs)))
