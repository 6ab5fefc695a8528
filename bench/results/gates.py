"""The two gates of GIM, beside replay and joint training."""

import dataclasses
from functools import partial

import torch
from sklearn.metrics import roc_auc_score

from bench.results.experiments import data_read, experiment, plan_for
from bench.results.tables import Trial, megabytes, percent
from fastcl.experiments.running.job import run_job
from fastcl.nn.gim import GATES

# Each column's scenario and preset.
_DATA = {
    "Strokes": ("stroke-digits", "tuned"),
    "Pen digits": ("pendigits.npz", None),
    "Japanese vowels": ("JapaneseVowels_TRAIN.ts", None),
    "`digits`": ("digits", None),
    "AudioSet": ("audioset", "tuned"),
}
_METHODS = {
    "GIM-LMN, autoencoder gate": ("gim-lmn", {}),
    "GIM-LMN, analytic gate": ("gim-lmn", {"gate": "analytic"}),
    "The analytic classifier alone": ("analytic", {}),
    "Replay": ("replay", {}),
    "Joint training": ("joint", {}),
}


def _row(title, label, cell):
    method, settings = _METHODS[label]
    trials = (experiment(name, method, preset, **settings) for name, preset in _DATA.values())
    return [title, *map(cell, trials)]


def _area_under_curve(scenario, preset, gate, data, seed, _):
    """GIM learns all tasks but the last, whose test samples its novelty must tell from the rest."""
    # The analytic gate's score owes nothing to the experts.
    settings = {"gate": gate} | ({"steps": 1} if gate == "analytic" else {})
    plan = plan_for(scenario, "gim-lmn", preset, settings, data, seed)
    (job,) = plan.jobs
    setup = plan.setup_of(job)
    tasks = setup.stream.tasks
    shorter = dataclasses.replace(setup, stream=dataclasses.replace(setup.stream, tasks=tasks[:-1]))
    _, learner = run_job(job, plan.method_of(job), shorter, None, lambda *_: None)
    scores = [
        torch.cat([learner.model.novelty(x, n) for x, n, _ in learner.read(task.test)])
        for task in tasks
    ]
    is_new = torch.cat([torch.full_like(own, own is scores[-1]) for own in scores])
    return {"figures": {"area": roc_auc_score(is_new, torch.cat(scores))}, "data": data_read(plan)}


def _novelty(scenario, preset, gate):
    measure = partial(_area_under_curve, scenario, preset, gate)
    return percent(Trial(f"novelty of the {gate} gate on {scenario}", measure), "area")


_final, _routing = (partial(percent, figure=f"{own}_accuracy") for own in ("final", "routing"))

TABLES = {
    "gates": [
        ["", *_DATA],
        *(_row(label, label, _final) for label in _METHODS),
        *(_row(f"*Routing*, {gate}", f"GIM-LMN, {gate} gate", _routing) for gate in GATES),
    ],
    "gate-sizes": [
        ["MB kept, model included", *_DATA],
        *(_row(label, label, megabytes) for label in _METHODS),
    ],
    "novelty": [
        ["Gate", *_DATA],
        *([f"`{gate}`", *(_novelty(*own, gate) for own in _DATA.values())] for gate in GATES),
    ],
}
