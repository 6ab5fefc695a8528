"""The time and the memory of `fastcl learn` on ever longer tables.

    python bench/tables.py [ROWS...]

Each table has a clock, three channels and a label, and is learned in windows of 200 rows. Times and
peaks leave out the imports. The peak of reading is what the table costs beside the model. It needs
Linux.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd

from fastcl.data.recordings import TableOptions


def write(path, rows):
    steps, random = np.arange(rows), np.random.default_rng(0)
    labels = steps * 4 // rows
    waves = np.sin((0.2 + 0.1 * labels[:, None]) * steps[:, None] + [0, 1, 2])
    table = pd.DataFrame((waves + random.normal(0, 0.3, waves.shape)).round(4), columns=[*"xyz"])
    table.assign(time=steps / 50, label=labels).to_csv(path, index=False)


def measured(path, is_learned):
    import fastcl.cli.learn
    import fastcl.data.tables

    def peak():
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        start, before = time.perf_counter(), peak()
        if is_learned:
            assert not fastcl.cli.main(["learn", f"{path}.pt", str(path), "--window", "200"])
        else:
            fastcl.data.tables.read_table(path, TableOptions(window=200), needs_labels=True)
    return time.perf_counter() - start, peak() - before


def alone(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main():
    print("| Rows | File | Reading | Its peak | Learning | Its peak |\n" + 6 * "|---" + "|")
    for rows in map(int, sys.argv[1:] or (100_000, 1_000_000)):
        with tempfile.TemporaryDirectory() as folder:
            alone(write, path := Path(folder, "a.csv"), rows)
            figures = (alone(measured, path, is_learned) for is_learned in (False, True))
            cells = " | ".join(
                f"{seconds:.1f} s | {peak / 1e6:.0f} MB" for seconds, peak in figures
            )
            print(f"| {rows:,} | {path.stat().st_size / 1e6:.0f} MB | {cells} |", flush=True)


if __name__ == "__main__":
    main()
