"""Scenarios, recipes, methods, the runner and its reports."""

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
