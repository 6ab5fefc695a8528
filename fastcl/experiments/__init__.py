"""Scenarios, recipes, the runner, reports and the command line."""

from fastcl.estimators.saved_model import SavedModel, load_model
from fastcl.experiments.recipe import SettingError
from fastcl.experiments.results import Results, Run, load_results
from fastcl.experiments.running.experiment import run_experiment

__all__ = [
    "Results",
    "Run",
    "SavedModel",
    "SettingError",
    "load_model",
    "load_results",
    "run_experiment",
]
