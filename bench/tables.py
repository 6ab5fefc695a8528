"""The time to read a table of a million rows, beside `pandas.read_csv`, and the memory it takes.

    python bench/tables.py [ROWS]

Each table has a clock, three channels and a label, and is cut into windows of 200 rows. Times are
the medians of five turns on one thread. The peak leaves out the imports, and needs Linux.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

import fastcl.data.tables.together  # noqa: F401  (Its import is no part of the timing.)
from fastcl.data.any_file import read_recordings
from fastcl.data.recordings import TableOptions

TURNS = 5
GERMAN = {"sep": ";", "decimal": ","}
# How each is changed, and the arguments of both to_csv and read_csv.
KINDS = {
    "Four decimals": (lambda table: table.round(4), {}),
    "All digits": (lambda table: table, {}),
    "Dates": (lambda t: t.round(4).assign(time=pd.to_datetime(20 * t.index, unit="ms")), {}),
    "Decimal commas": (lambda table: table.round(4), GERMAN),
}


def write(path, rows, kind):
    steps, random = np.arange(rows), np.random.default_rng(0)
    labels = steps * 4 // rows
    waves = np.sin((0.2 + 0.1 * labels[:, None]) * steps[:, None] + [0, 1, 2])
    table = pd.DataFrame(waves + random.normal(0, 0.3, waves.shape), columns=[*"xyz"])
    change, form = KINDS[kind]
    change(table.assign(time=steps / 50, label=labels)).to_csv(path, index=False, **form)


def read(path):
    return read_recordings(path, TableOptions(window=200), is_training=True)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measured(path, kind):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    read(path)
    peak = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    turns = [
        (seconds(lambda: read(path)), seconds(lambda: pd.read_csv(path, **KINDS[kind][1])))
        for _ in range(TURNS)
    ]
    return *map(median, zip(*turns, strict=True)), peak


def alone(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main(rows=1_000_000):
    print("| Table | File | fastcl | `read_csv` | Ratio | Peak |\n" + 6 * "|---" + "|")
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder:
            alone(write, path := Path(folder, "a.csv"), rows, kind)
            ours, theirs, peak = alone(measured, path, kind)
            times = f"{ours:.2f} s | {theirs:.2f} s | {ours / theirs:.1f}"
            print(
                f"| {kind} | {path.stat().st_size / 1e6:.0f} MB | {times} | {peak / 1e6:.0f} MB |"
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
