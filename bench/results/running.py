"""Makes the runs that a record lacks, in processes of one thread each."""

import hashlib
import multiprocessing
import os
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait

import numpy as np
import torch

from bench.results.record import SEEDS
from bench.timing import processor
from fastcl._errors import one_line


def run_missing(trials, record, data, work, jobs):
    """Every first seed comes before the others. Returns a line for each run that failed."""
    failures, pending = [], {}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:

        def submit(trial, seeds):
            for seed in seeds:
                path = checkpoint_of(trial, seed, work)
                pending[pool.submit(_timed, trial.measure, data, seed, path)] = trial, seed

        for trial in sorted(trials, key=lambda own: SEEDS[0] not in record.missing_seeds(own)):
            submit(trial, record.missing_seeds(trial))
        try:
            while pending:
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    trial, seed = pending.pop(future)
                    if error := future.exception():
                        failures.append(f"{trial.name}, seed {seed}, failed: {one_line(error)}")
                        continue
                    record.add(trial, seed, outcome := future.result())
                    checkpoint_of(trial, seed, work).unlink(missing_ok=True)
                    print(f"{trial.name}, seed {seed}: {outcome['seconds']} s", flush=True)
                    if seed == SEEDS[0] and not trial.needs_every_seed:  # Those are under way.
                        submit(trial, record.missing_seeds(trial))
        finally:
            pool.shutdown(cancel_futures=True)
    return failures


def checkpoint_of(trial, seed, work):
    digest = hashlib.sha256(f"{trial.name} {trial.settings} {seed}".encode()).hexdigest()
    return work / f"{digest[:16]}.pt"


def _processor_seconds():
    """With those of any finished child process."""
    return sum(os.times()[:4])


def _timed(measure, data, seed, checkpoint):
    torch.set_num_threads(1)
    is_resumed, start = checkpoint.exists(), _processor_seconds()
    outcome = measure(data, seed, checkpoint)
    seconds, figures = _processor_seconds() - start, outcome["figures"]
    # A resumed run has trained for longer than this call took.
    seconds = max(seconds, figures.pop("train_seconds", 0) * is_resumed)
    figures = {name: np.round(value, 4).tolist() for name, value in figures.items()}
    return outcome | {"figures": figures, "seconds": round(seconds), "processor": processor()}
