"""Runs every method and seed on one scenario."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch

from fastcl._installation import versions
from fastcl.estimators.saved_model import SavedModel
from fastcl.experiments.methods.learner import GimLearner
from fastcl.experiments.recipe import SettingError
from fastcl.experiments.results import Results, Run
from fastcl.experiments.running.folder import claimed, latest_folder, new_folder
from fastcl.experiments.running.job import run_method
from fastcl.experiments.running.plan import Job, Plan
from fastcl.experiments.running.progress import progress_bar


def run_experiment(
    scenario: str | os.PathLike[str],
    methods: Iterable[str] | None = None,
    *,
    seeds: Iterable[int] = (0,),
    preset: str | None = None,
    data: str | os.PathLike[str] | None = None,
    device: str | torch.device = "cpu",
    sweep: tuple[str, Iterable[Any]] | None = None,
    out: str | os.PathLike[str] | Literal[True] | None = None,
    resume: bool = False,
    progress: bool = False,
    **settings: Any,
) -> Results:
    """What `fastcl run` does. Raises `DataError` or `SettingError` before any training.

    Args:
        scenario: A name from `fastcl list`, or the path of an `.npz` or `.ts` file.
        methods: By default the scenario's first.
        preset: By default the scenario's first.
        data: A built-in scenario's file, or a folder that holds it; by default the cache.
        sweep: A setting's name and its values, each of which gets its own runs.
        out: The folder for results, report, checkpoints and models, or True for one under `runs`.
            By default nothing is written.
        resume: Keeps the finished runs in `out`, and goes on from its checkpoints.
        progress: Shows notes and a progress bar.
        settings: Any flag of `fastcl run`, such as `tasks=3` or `memory_size=50`.
    """
    if resume and out is None:
        raise SettingError("resume needs the folder out")
    data_path = None if data is None else Path(data).expanduser()
    plan = Plan(os.fspath(scenario), methods, seeds, preset, data_path, device, sweep, settings)
    results = Results(plan.describe(), versions(), [], plan.notes)
    with contextlib.ExitStack() as stack:
        if out is True:
            out = latest_folder(results) if resume else new_folder(plan.name)
        if out is not None:
            results = stack.enter_context(claimed(Path(out), results, resume))
        stack.enter_context(_isolated(results.settings["threads"]))
        if progress:
            for line in results.notes:
                print(f"Note: {line}", flush=True)
        for job in plan.jobs:
            if job not in map(_job_of, results.runs):
                _run_job(plan, job, results, progress)
            elif results.folder:  # A kill may have come just after its results were written.
                _checkpoint(results.folder, job).unlink(missing_ok=True)
        if results.folder:
            from fastcl.experiments.report import write_report

            write_report([results], results.folder / "report.html", results.folder / "results.csv")
    return results


def _run_job(plan: Plan, job: Job, results: Results, progress: bool) -> None:
    setup, folder = plan.setup_of(job), results.folder
    checkpoint = None if folder is None else _checkpoint(folder, job)
    with progress_bar(job.name, len(setup.stream.tasks), progress) as on_step:
        run, learner = run_method(job.method, setup, job.seed, checkpoint, on_step)
    run.sweep_value = job.sweep_value
    results.runs.append(run)
    order = {job: position for position, job in enumerate(plan.jobs)}
    results.runs.sort(key=lambda run: order.get(_job_of(run), -1))

    if folder is not None and checkpoint is not None:
        if isinstance(learner, GimLearner) and setup.stream.scaling is not None:
            model = SavedModel(learner.model, setup.stream.scaling, setup.stream.class_names)
            model.save(folder / f"model-{job.name}.pt")
        results.write(folder)
        checkpoint.unlink()


def _job_of(run: Run) -> Job:
    return Job(run.method, run.seed, run.sweep_value)


def _checkpoint(folder: Path, job: Job) -> Path:
    return folder / f"checkpoint-{job.name}.pt"


@contextlib.contextmanager
def _isolated(threads: int) -> Iterator[None]:
    """Leaves the caller's random state alone. Sums, and so results, depend on the thread count."""
    before = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]):
        try:
            torch.set_num_threads(threads)
            yield
        finally:
            torch.set_num_threads(before)
