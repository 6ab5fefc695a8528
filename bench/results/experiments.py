"""Trials that are one method of `fastcl run`, and are named by its arguments."""

from functools import partial

from bench.results.tables import Trial
from fastcl.data import DataError
from fastcl.experiments.recipe import Recipe
from fastcl.experiments.running.job import run_job
from fastcl.experiments.running.plan import Plan
from fastcl.experiments.scenarios import SCENARIOS

_FIGURES = (
    "final_accuracy",
    "known_task_accuracy",
    "known_task_accuracies",
    "routing_accuracy",
    "group_routing_accuracy",
    "group_accuracy",
    "triangle_accuracy",
    "remembering",
)


def experiment(scenario, method, preset=None, **settings):
    """`scenario` is a built-in one, or the name of a file in the data's folder."""
    flags = {"preset": preset, "method": method, **settings}
    words = (f"--{name.replace('_', '-')} {value}" for name, value in flags.items() if value)
    measure = partial(_measure, partial(plan_for, scenario, method, preset, settings))
    held = _held_by_preset(scenario, method, preset, settings)
    return Trial(" ".join([scenario, *words]), measure, held)


def plan_for(scenario, method, preset, settings, data, seed):
    source, folder = (scenario, data) if scenario in SCENARIOS else (data / scenario, None)
    if not folder and not source.exists():
        raise DataError(f"{source}: no such file")
    return Plan(
        source, method, seeds=[seed], preset=preset, data=folder, curve_points=0, **settings
    )


def data_read(plan):
    return {plan.name.split("/")[-1]: plan.describe()["data_checksum"]}


def _held_by_preset(scenario, method, preset, settings):
    """Where the preset departs from the defaults, so that changing it outdates the kept runs."""
    if scenario not in SCENARIOS:
        return {}
    presets = SCENARIOS[scenario].presets
    recipe = presets[preset or next(iter(presets))].recipe_for(method, settings).as_dict()
    usual = Recipe().as_dict()
    return {k: value for k, value in recipe.items() if value != usual[k] and k not in settings}


def _measure(make_plan, data, seed, checkpoint):
    plan = make_plan(data, seed)
    (job,) = plan.jobs
    run, _ = run_job(job, plan.method_of(job), plan.setup_of(job), checkpoint, lambda *_: None)
    figures = {name: value for name in _FIGURES if (value := run.figure(name)) is not None}
    figures |= {
        "when_learned": [row[task] for task, row in enumerate(run.accuracy_matrix)],
        "final_accuracies": run.accuracy_matrix[-1],
        "megabytes": (run.model_bytes + run.memory_bytes) / 1e6,
        "train_seconds": run.train_seconds,
    }
    return {"figures": figures, "data": data_read(plan)}
