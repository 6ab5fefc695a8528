"""How well each gate's novelty score tells a task that it has never seen.

    python bench/novelty.py SCENARIO [--preset P] [--data DIR] [--validation]

GIM learns all tasks but the last. The figure is the area under the ROC curve, between the test
samples of the last task and those of the others.
"""

import argparse
import dataclasses
from pathlib import Path

import torch
from sklearn.metrics import roc_auc_score

from fastcl.experiments.running.job import run_job
from fastcl.experiments.running.plan import Plan
from fastcl.nn.gim import GATES


def area_under_curve(arguments, gate):
    settings = {"gate": gate, "curve_points": 0, "validation": arguments.validation}
    if gate == "analytic":
        settings["steps"] = 1  # Its score owes nothing to the experts.
    plan = Plan(
        arguments.scenario, "gim-lmn", preset=arguments.preset, data=arguments.data, **settings
    )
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
    return roc_auc_score(is_new, torch.cat(scores))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenario")
    parser.add_argument("--preset")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()
    print(*(f"{gate}: {area_under_curve(arguments, gate):.3f}" for gate in GATES))


if __name__ == "__main__":
    main()
