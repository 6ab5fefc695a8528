"""Picks the folder of an experiment, and guards what it holds."""

import contextlib
import glob
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from fastcl.data import DataError
from fastcl.experiments.recipe import BEFORE_THEY_EXISTED, SETTINGS, SettingError
from fastcl.experiments.results import RESULTS_FILE, Results, load_results
from fastcl.experiments.running.job import Job

# A resumed run may find its data elsewhere, and keeps its first thread count and its defaults.
_MAY_DIFFER = {"scenario", "threads", "tasks", "task_names", "methods"}


def new_folder(scenario: str) -> Path:
    stem = f"{Path(scenario).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder, copies = Path("runs", stem), 1
    while True:
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            copies += 1
            folder = Path("runs", f"{stem}-{copies}")


def latest_folder(fresh: Results, jobs: list[Job]) -> Path:
    """Of the folders under `runs` with the same settings, the newest in which these jobs began."""
    stem, alike = glob.escape(Path(fresh.settings["scenario"]).stem), {}
    for folder in sorted(Path("runs").glob(f"{stem}-[0-9]*"), reverse=True):
        with contextlib.suppress(DataError):
            earlier = load_results(folder)
            if not _difference(earlier, fresh):
                alike[folder] = earlier
    if not alike:
        raise SettingError(
            "no folder under runs/ has these settings; name the one to resume with --out"
        )

    def progress_in(folder: Path) -> tuple[int, int]:
        earlier = alike[folder]
        methods = {*earlier.settings.get("methods", ()), *(run.method for run in earlier.runs)}
        begun = sum(job.file_in(folder, "checkpoint").exists() for job in jobs)
        return begun, sum(job.method in methods for job in jobs)

    return max(alike, key=progress_in)


@contextlib.contextmanager
def claimed(folder: Path, fresh: Results, resume: bool) -> Iterator[Results]:
    """The results to add to. While they are in use, no other process can have the folder."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"--out must be a folder, and {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise FileExistsError(f"another run is writing to {folder}") from None
    with lock:
        results = _earlier_results(folder, fresh, resume) or fresh
        results.folder = folder
        if results is fresh:
            results.write(folder)
        yield results


def _earlier_results(folder: Path, fresh: Results, resume: bool) -> Results | None:
    has_work = any(any(folder.glob(p)) for p in ("*-seed*.pt", "results.csv", "report.html"))
    if not (folder / RESULTS_FILE).exists():
        if has_work:
            raise FileExistsError(
                f"{folder} holds the files of an earlier run, which cannot be resumed without its "
                f"{RESULTS_FILE}; choose another --out"
            )
        return None
    if not resume:
        with contextlib.suppress(DataError):
            if not has_work and not load_results(folder).runs:
                return None  # That run ended before it had learned a task.
        raise FileExistsError(f"{folder} holds earlier results; pass --resume, or another --out")
    earlier = load_results(folder)
    if difference := _difference(earlier, fresh):
        raise SettingError(f"{folder} cannot be resumed with other settings: {difference}")
    methods = [*earlier.settings.get("methods", ()), *fresh.settings["methods"]]
    earlier.settings["methods"] = list(dict.fromkeys(methods))
    if BEFORE_THEY_EXISTED.keys() - earlier.settings.keys():
        earlier.settings = BEFORE_THEY_EXISTED | earlier.settings
        earlier.notes.append(
            "This experiment goes on as it began: with scaling fitted on all tasks, "
            "and no bound on an LMN's memory."
        )
    return earlier


def _difference(earlier: Results, fresh: Results) -> str:
    if earlier.settings.get("data_checksum") != fresh.settings["data_checksum"]:
        return "its data differs"
    names = [
        name
        for name in fresh.settings
        if name in earlier.settings.keys() - _MAY_DIFFER - SETTINGS.keys()
    ]
    is_swept = earlier.settings.get("sweep") in ("tasks", "shuffle_classes")
    if not is_swept and not earlier.settings.get("shuffle_classes"):
        names.append("task_names")
    for name in [*names, "model"]:
        before, now = earlier.settings.get(name), fresh.settings.get(name)
        if before != now:
            return f"{name} was {before!r:.200}, and is {now!r:.200}"
    return ""
