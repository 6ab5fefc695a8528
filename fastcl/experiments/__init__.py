"""Scenarios, recipes, methods, the runner and its reports."""

from typing import TYPE_CHECKING

from fastcl._lazy import imported_on_use

if TYPE_CHECKING:
    from fastcl.estimators.gim.saved_model import SavedModel, load_model
    from fastcl.experiments.methods import register_method
    from fastcl.experiments.recipe import Setting, SettingError
    from fastcl.experiments.results import Results, Run, load_results
    from fastcl.experiments.running.experiment import run_experiment

__all__ = [
    "Results",
    "Run",
    "SavedModel",
    "Setting",
    "SettingError",
    "load_model",
    "load_results",
    "register_method",
    "run_experiment",
]

# `fastcl run --help` needs only the recipe, and so no torch.
__getattr__ = imported_on_use(
    __name__,
    {
        "SavedModel": "fastcl.estimators.gim.saved_model",
        "load_model": "fastcl.estimators.gim.saved_model",
        "register_method": "fastcl.experiments.methods",
        "Setting": "fastcl.experiments.recipe",
        "SettingError": "fastcl.experiments.recipe",
        "Results": "fastcl.experiments.results",
        "Run": "fastcl.experiments.results",
        "load_results": "fastcl.experiments.results",
        "run_experiment": "fastcl.experiments.running.experiment",
    },
)
