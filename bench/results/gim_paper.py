"""The experiments of the GIM paper, beside its figures."""

from bench.results.experiments import experiment
from bench.results.tables import percent

_LENGTHS = 5, 12, 19, 26, 33, 40
# The number of lengths that we train, and the paper's Table 1.
_COPY = {
    "a-lmn": (6, [100, 100, 100, 100, 95, 95]),
    "lmn": (6, [100, 100, 100, 78, None, None]),
    "a-lstm": (2, [100, 100, 100, 95, 90, 85]),
    "lstm": (2, [100, 97, 85, 78, None, None]),
}
_STROKE_DIGITS = {"gim-lmn": "100", "gim-lstm": "100", "lmn": "forgets", "lstm": "forgets"}
# A-LSTM is GIM-LSTM without the gate, which a known task does not need.
_TABLE_3 = {
    "gim-lmn": "learns up to 22",
    "a-lstm": "learns up to 11, and nothing from 14",
    "lmn": "learns up to 16, and one task at 22",
    "lstm": "learns up to 11, and nothing from 12",
}
_SUFFIXES = 0, 22
_TABLE_5 = {
    "gim-lmn": [61, 65, 53, 50],
    "gim-lstm": [60, 69, 60, 47],
    "lmn": [0, 0, 0, 43],
    "lstm": [0, 0, 0, 42],
}


def _copy(method):
    count, papers = _COPY[method]
    units = {"hidden_size": 256} if "lstm" in method else {}
    trial = experiment("copy", method, "tuned", tasks=count, **units)
    ours = [percent(trial, "when_learned", task, papers[task]) for task in range(count)]
    rest = [f"not run ({paper})" if paper else "not run" for paper in papers[count:]]
    return [method.upper(), *ours, *rest]


def _by_routing(trial, method):
    in_groups = percent(trial, "group_accuracy") if method.startswith("gim") else ""
    return [percent(trial, "final_accuracy"), in_groups, percent(trial, "known_task_accuracy")]


def _stroke_digits(method):
    trial = experiment("stroke-digits", method, "tuned")
    return [method.upper(), *_by_routing(trial, method), _STROKE_DIGITS[method]]


def _audioset(method):
    trial, papers = experiment("audioset", method, "tuned"), _TABLE_5[method]
    # The paper's gate routes every batch rightly, so its GIM figures are those of a known task.
    figure = "known_task_accuracies" if method.startswith("gim") else "final_accuracies"
    by_task = (percent(trial, figure, task, paper) for task, paper in enumerate(papers))
    return [method.upper(), *_by_routing(trial, method), *by_task]


def _stroke_sequences(method):
    # GIM's `when_learned` counts the gate's errors. Its experts are frozen, so the end serves.
    figure = "known_task_accuracies" if method.startswith("gim") else "when_learned"
    for suffix in _SUFFIXES:
        trial = experiment("stroke-sequences", method, "tuned", suffix=suffix)
        learned = (percent(trial, figure, task) for task in range(3))
        title, paper = ("", "") if suffix else (method.upper(), _TABLE_3[method])
        yield [title, str(suffix), *learned, percent(trial, "known_task_accuracy"), paper]


def _routed_sequences(suffix):
    trial = experiment("stroke-sequences", "gim-lmn", "tuned", suffix=suffix)
    figures = "routing_accuracy", "final_accuracy", "group_accuracy"
    return [str(suffix), *(percent(trial, figure) for figure in figures)]


_ROUTINGS = "Per sample", "In groups", "Task known"

TABLES = {
    "copy": [["Length", *map(str, _LENGTHS)], *map(_copy, _COPY)],
    "stroke-digits": [["", *_ROUTINGS, "Paper"], *map(_stroke_digits, _STROKE_DIGITS)],
    "stroke-sequences": [
        ["", "Suffix", "Task 1", "Task 2", "Task 3", "Final mean", "Paper, Table 3"],
        *(row for method in _TABLE_3 for row in _stroke_sequences(method)),
    ],
    "sequence-routing": [
        ["Suffix", "Routed rightly", "Per sample", "In groups"],
        *map(_routed_sequences, _SUFFIXES),
    ],
    "audioset": [
        ["", *_ROUTINGS, *(f"Task {task}" for task in range(1, 5))],
        *map(_audioset, _TABLE_5),
    ],
}
