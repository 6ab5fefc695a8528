"""Adds a strategy, with its own settings, to the table of methods."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from fastcl.experiments.methods.network import NetworkLearner
from fastcl.experiments.methods.table import METHODS, strategy_method
from fastcl.experiments.recipe import SETTINGS, Setting, SettingError
from fastcl.strategies import Strategy

# The other keywords of `run_experiment`, flags of `fastcl run`, and entries of a run's settings.
_RESERVED = {
    *("scenario", "method", "methods", "seeds", "preset", "quick", "data", "device", "sweep"),
    *("resume", "progress", "model", "kind", "collate", "help", "command", "overrides", "threads"),
    *("out", "data_checksum", "task_names", "registered", "table"),
}
_brought: dict[str, set[str]] = {}  # The settings that each registered method added.


def register_method(
    name: str,
    make: Callable[..., Strategy],
    summary: str = "",
    /,
    uses: Iterable[str] = (),
    **settings: Setting,
) -> None:
    """Makes a strategy a method of `run_experiment` and `fastcl run`, in this process.

    Args:
        name: What `--method` takes. Registering it again replaces it.
        make: `make(model, **values)` builds the strategy, with a keyword for each setting below.
        summary: Its line in `fastcl list`.
        uses: The names of existing settings that it takes, such as `"memory_size"`.
        settings: New settings. Each becomes a keyword and a flag, and can be swept.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[^\s,]+", name) or not callable(make):
        raise SettingError(
            f"a method needs a name with no space or comma, and a function; got {name!r}"
        )
    if name in METHODS and name not in _brought:
        raise SettingError(f"the method {name} is built in; choose another name")
    uses = [uses] if isinstance(uses, str) else list(uses)
    if unknown := [own for own in uses if own not in SETTINGS]:
        raise SettingError(f"uses must name existing settings, got {unknown[0]!r}")
    for own, setting in settings.items():
        if not isinstance(setting, Setting) or type(setting.default) not in (bool, int, float, str):
            raise SettingError(
                f"{own} must be a Setting whose default is a bool, int, float or str"
            )
        if own in _RESERVED or (own in SETTINGS and own not in _brought.get(name, ())):
            raise SettingError(f"the name {own} is taken; choose another, or list it in uses")
        setting.checked(own, setting.default)

    def build(learner: NetworkLearner) -> Strategy:
        values: dict[str, Any] = learner.recipe.as_dict()
        return make(learner.model, **{own: values[own] for own in (*uses, *settings)})

    SETTINGS.update(settings)
    _brought.setdefault(name, set()).update(settings)
    METHODS[name] = strategy_method(summary, build)
