"""Runs every method and seed on one scenario."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from fastcl._checks import checked_device
from fastcl._devices import cpu_by_default
from fastcl._errors import one_line
from fastcl._installation import versions
from fastcl.data import DataError
from fastcl.experiments.recipe import SettingError
from fastcl.experiments.results import Results, Run
from fastcl.experiments.running.folder import claimed, latest_folder, new_folder
from fastcl.experiments.running.job import Job, run_job
from fastcl.experiments.running.plan import Plan
from fastcl.experiments.running.progress import progress_bar
from fastcl.experiments.running.randomness import forked, seed_everything
from fastcl.strategies import Strategy


def run_experiment(
    scenario: str | os.PathLike[str] | Sequence[Any],
    methods: Iterable[str] | Mapping[str, str | Callable[[nn.Module], Strategy]] | None = None,
    *,
    seeds: Iterable[int] = (0,),
    preset: str | None = None,
    data: str | os.PathLike[str] | None = None,
    device: str | torch.device = "cpu",
    sweep: tuple[str, Iterable[Any]] | None = None,
    out: str | os.PathLike[str] | Literal[True] | None = None,
    resume: bool = False,
    progress: bool = False,
    model: Callable[[], nn.Module] | nn.Module | None = None,
    kind: str | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    table: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Results:
    """What `fastcl run` does. Raises `DataError` or `SettingError` before any training.

    A run that fails later does not stop the others. Its error is raised once they have finished and
    the report is written, with their results in its attribute `results`.

    Args:
        scenario: A name from `fastcl list`, the path of your file or folder, a pair
            `(train, test)` of `Dataset`s to split by class, or a list of such pairs, one per task.
        methods: Names from `fastcl list`; by default the scenario's first. Or a mapping from your
            own names to those, or to functions that build a strategy on the model they are given.
        seeds: Each method runs once with each.
        preset: By default the scenario's first.
        data: A built-in scenario's file, or a folder that holds it; by default the cache.
        device: Where the models train.
        sweep: A setting's name and its values, each of which gets its own runs.
        out: The folder for results, report, checkpoints and models, or True for one under `runs`.
            By default nothing is written.
        resume: Keeps the finished runs in `out`, and goes on from its checkpoints.
        progress: Shows notes and a progress bar.
        model: The network that strategies train: a function that builds it, or a module to copy.
        kind: `"sequences"` or `"images"`, to say what your own data holds.
        collate: Makes a batch `(*inputs, labels)` from samples of your own `Dataset`s.
        table: The flags with which `fastcl learn` reads tables, such as `{"window": 200}`.
        settings: Any other flag of `fastcl run`, such as `tasks=3` or `shuffle_classes=True`.
    """
    if resume and out is None:
        raise SettingError("resume needs the folder out")
    data_path = None if data is None else Path(data).expanduser()
    with contextlib.ExitStack() as stack:
        stack.enter_context(cpu_by_default())
        stack.enter_context(forked(checked_device(device)))
        seed_everything(0)  # A data set's random transforms must not change its checksum.
        plan = Plan(
            scenario,
            methods,
            seeds=seeds,
            preset=preset,
            data=data_path,
            device=device,
            sweep=sweep,
            model=model,
            kind=kind,
            collate=collate,
            table=table,
            **settings,
        )
        if not resume:  # That must repeat the settings with which the experiment began.
            plan.check_gate_settings()
        results = Results(plan.describe(), versions(), [], plan.notes)
        if out is True:
            out = latest_folder(results, plan.jobs) if resume else new_folder(plan.name)
        if out is not None:
            results = stack.enter_context(claimed(Path(out), results, resume))
            plan.follow(results.settings)
        stack.enter_context(_with_threads(results.settings["threads"]))
        if progress:
            for line in filter(None, [plan.summary(), *(f"Note: {own}" for own in results.notes)]):
                print(line, flush=True)
        failures = _run_jobs(plan, results, progress)
        if results.folder and results.runs:
            from fastcl.experiments.report import write_report

            write_report([results], results.folder / "report.html", results.folder / "results.csv")
    if failures:
        raise _first_of(failures, results)
    return results


def _run_jobs(plan: Plan, results: Results, progress: bool) -> dict[Job, Exception]:
    """One that fails does not stop the others."""
    failures = {}
    for job in plan.jobs:
        if job in map(_job_of, results.runs):
            if results.folder:  # A kill may have come just after its results were written.
                job.file_in(results.folder, "checkpoint").unlink(missing_ok=True)
            continue
        results.notes = [note for note in results.notes if not note.startswith(f"{job.name} ")]
        try:
            _run_job(plan, job, results, progress)
        except OSError:  # The next job could not write either.
            raise
        except Exception as error:
            failures[job] = error
            _add_note(results, f"{job.name} failed: {one_line(error)}", progress=False)
            if results.folder:
                results.write(results.folder)
    return failures


def _first_of(failures: dict[Job, Exception], results: Results) -> Exception:
    """The first error, which names every failed job, and carries the others' `results`."""
    error: Any = next(iter(failures.values()))
    names = ", ".join(job.name for job in failures)
    if isinstance(error, (DataError, SettingError)):
        error.args = (f"{names} failed: {error}",)
    else:
        error.add_note(f"These runs failed: {names}")
    error.results = results
    return error


def _add_note(results: Results, note: str, progress: bool) -> None:
    results.notes.append(note)
    if progress:
        print(f"Note: {note}", flush=True)


def _run_job(plan: Plan, job: Job, results: Results, progress: bool) -> None:
    setup, folder = plan.setup_of(job), results.folder
    checkpoint = None if folder is None else job.file_in(folder, "checkpoint")
    with progress_bar(job.name, len(setup.stream.tasks), progress) as on_step:
        run, learner = run_job(job, plan.method_of(job), setup, checkpoint, on_step)
    if run.dropped_steps:
        note = f"{job.name} dropped {run.dropped_steps:,} steps, whose gradients were not finite."
        _add_note(results, note, progress)
    results.runs.append(run)
    order = {job: position for position, job in enumerate(plan.jobs)}
    results.runs.sort(key=lambda run: order.get(_job_of(run), -1))

    if folder is not None and checkpoint is not None:
        learner.save_model(job.file_in(folder, "model"))
        results.write(folder)
        checkpoint.unlink()


def _job_of(run: Run) -> Job:
    return Job(run.method, run.seed, run.sweep_value)


@contextlib.contextmanager
def _with_threads(count: int) -> Iterator[None]:
    """Sums, and so results, depend on the thread count."""
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(count)
        yield
    finally:
        torch.set_num_threads(before)
