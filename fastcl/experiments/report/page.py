"""Fills in the HTML page. Every value is escaped, and nothing is loaded from elsewhere."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from fastcl.experiments.report import figures
from fastcl.experiments.report.groups import Group, experiment_names, groups_of
from fastcl.experiments.report.tables import columns_for
from fastcl.experiments.results import Results


def render_page(experiments: Sequence[Results]) -> str:
    groups = groups_of(experiments)
    sweeps: dict[str, list[Group]] = {}
    for group in groups:
        if group.sweep_value is not None:
            sweeps.setdefault(group.source.settings["sweep"], []).append(group)
    scenarios = dict.fromkeys(Path(results.settings["scenario"]).name for results in experiments)

    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    return template.render(
        title=", ".join(scenarios),
        experiments=list(zip(experiment_names(experiments), experiments, strict=True)),
        groups=groups,
        columns=columns_for(groups),
        sweeps=sweeps,
        figures=figures,
        departures=_departures,
        class_orders=_class_orders,
    )


def _departures(group: Group) -> str:
    """Where a method's settings differ from its experiment's."""
    common = group.source.settings
    skipped = ("tasks", common.get("sweep"))
    own = group.runs[0].settings.items()
    return ", ".join(f"{k}={v}" for k, v in own if k not in skipped and common.get(k, v) != v)


def _class_orders(results: Results) -> dict[str, list[list[str]]]:
    """The classes of each task, after the words that say which runs had them."""
    shuffled = {
        f" with seed {run.seed}": run.task_classes
        for run in results.runs
        if run.task_classes and run.settings.get("shuffle_classes")
    }
    is_always = results.settings.get("shuffle_classes")
    return shuffled if is_always else {"": results.settings["tasks"], **shuffled}
