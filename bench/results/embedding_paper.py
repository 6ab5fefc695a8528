"""The experiments of the embedding-regularization paper, and every method on `digits`."""

from bench.results.experiments import experiment
from bench.results.tables import Cell, percent, spread
from fastcl.experiments.methods import methods_for
from fastcl.experiments.recipe import SEQUENCES
from fastcl.strategies.embedding import SAMPLINGS

# Accuracy / Remembering on Permuted MNIST, CIFAR-10 and CIFAR-100.
_TABLE_1 = {
    "relu": {
        "naive": ("86.0 / 95", "65.5 / 69", "24.9 / 48"),
        "online-ewc": ("86.6 / 99", "65.5 / 79", "21.9 / 60"),
        "si": ("85.9 / 94", "65.5 / 68", "25.3 / 47"),
        "gem": ("94.2 / 100", "81.3 / 88", "32.1 / 66"),
        "embedding": ("91.3 / 99", "84.3 / 89", "38.1 / 66"),
    },
    "kaf": {
        "naive": ("85.3 / 65", "66.2 / 62", "23.0 / 44"),
        "online-ewc": ("88.2 / 99", "71.1 / 89", "20.3 / 60"),
        "gem": ("91.2 / 100", "73.2 / 82", "29.0 / 64"),
        "embedding": ("89.7 / 99", "78.6 / 82", "32.1 / 60"),
    },
}
# Each column's scenario and preset, and what we cut to save time.
_COLUMNS = {
    "Permuted MNIST": ("permuted-mnist", "tuned", {}),
    "CIFAR-10 subset": ("split-cifar10", "paper", {"epochs": 3, "sample_size": 30}),
    "CIFAR-100 subset": ("split-cifar100", "paper", {"epochs": 3, "sample_size": 8}),
}
_SWEEPS = {
    "memory_size": ([10, 50, 200], "gem"),
    "sampling": (SAMPLINGS, None),
    "tasks": ([4, 8, 12], "naive"),
}


def _measures(trial, paper):
    def text(runs):
        remembering = 100 * runs["remembering"].mean()
        return f"{spread(runs['triangle_accuracy'])} / {remembering:.0f} ({paper})"

    return Cell([trial], text)


def _table_1(activation, method):
    trials = (
        experiment(scenario, method, preset, activation=activation, **cuts)
        for scenario, preset, cuts in _COLUMNS.values()
    )
    return [f"`{method}`", *map(_measures, trials, _TABLE_1[activation][method])]


def _own_recipe(method):
    trial = experiment("permuted-mnist", method, "paper")
    return [f"`{method}`", _measures(trial, _TABLE_1["relu"][method][0])]


def _sweep(setting, value, rival):
    def final(method):
        settings = {"train_samples": 10_000, "test_samples": 2000, setting: value}
        return percent(experiment("permuted-mnist", method, "tuned", **settings), "final_accuracy")

    others = (final(method) if method == rival else "" for method in ("gem", "naive"))
    return [f"`--{setting.replace('_', '-')} {value}`", final("embedding"), *others]


def _on_digits(method):
    trial = experiment("digits", method)
    return [f"`{method}`", percent(trial, "final_accuracy"), percent(trial, "known_task_accuracy")]


TABLES = {
    **{
        activation: [["Method", *_COLUMNS], *(_table_1(activation, method) for method in own)]
        for activation, own in _TABLE_1.items()
    },
    "embedding-recipe": [["Method", "Permuted MNIST"], *map(_own_recipe, ("naive", "embedding"))],
    "sweeps": [
        ["Setting", "`embedding`", "`gem`", "`naive`"],
        *(_sweep(name, v, rival) for name, (values, rival) in _SWEEPS.items() for v in values),
    ],
    "digits": [["Method", "Per sample", "Task known"], *map(_on_digits, methods_for(SEQUENCES))],
}
