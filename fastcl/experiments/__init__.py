"""Scenarios, recipes, the runner, reports and the command line."""

from fastcl.experiments.experiment import run_experiment
from fastcl.experiments.recipe import SettingError
from fastcl.experiments.results import Results, Run, load_results
from fastcl.experiments.saved_model import SavedModel, load_model

__all__ = [
    "Results",
    "Run",
    "SavedModel",
    "SettingError",
    "load_model",
    "load_results",
    "run_experiment",
]
