import math

import numpy as np
import pytest
import torch
from torch import nn

from fastcl import metrics

R = [[0.9, 0.2, 0.1], [0.95, 0.8, 0.3], [0.6, 0.7, 0.9]]
EXPECTED = {
    "final_accuracy": 0.7333,
    "triangle_accuracy": 0.8083,
    "last_row_backward_transfer": -0.2,
    "triangle_backward_transfer": -0.1167,
    "remembering": 0.8833,
    "positive_backward_transfer": 0,
    "forgetting": 0.225,
    "forward_transfer": 0.15,
}


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
@pytest.mark.parametrize("untrained", [0.1, [None, 0.05, 0.15]])
def test_by_hand(form, untrained):
    assert metrics.summary(form(R), untrained) == pytest.approx(EXPECTED, abs=1e-4)


def test_gain_on_old_tasks():
    result = metrics.summary([[0.5], [0.7, 0.9]])
    measures = [
        result[name] for name in ("remembering", "positive_backward_transfer", "forgetting")
    ]
    assert measures == pytest.approx([1, 0.2, -0.2])


def test_measures_that_lack_an_entry_are_none():
    lower = [[0.9, None, None], [0.95, 0.8, math.nan], R[2]]
    expected = EXPECTED | {"forward_transfer": None}
    assert metrics.summary(lower, 0.1) == pytest.approx(expected, abs=1e-4)
    assert metrics.forgetting([R[0], [None, 0.8], R[2]]) is None
    one_task = {
        name: value for name, value in metrics.summary(R[:1], 0.1).items() if value is not None
    }
    assert one_task == {"final_accuracy": 0.9, "triangle_accuracy": 0.9}


@pytest.mark.parametrize("matrix", [[], [[0.5], [0.5]]])
def test_matrix_without_a_diagonal_is_refused(matrix):
    with pytest.raises(ValueError, match="R must have rows that reach the diagonal"):
        metrics.final_accuracy(matrix)


def loader_of(*batches):
    """Each batch is a list of predicted classes, and the true one is always 0."""
    return [(torch.eye(2)[predicted], torch.zeros(len(predicted)).long()) for predicted in batches]


def test_evaluate_counts_samples_in_eval_mode():
    model = nn.Dropout(0.99)
    assert metrics.evaluate(model, loader_of([1, 1, 0], [0], [1])) == 0.4
    assert model.training


def test_evaluate_any_format_and_labels_for_logits():
    batch = {"guess": torch.tensor([4, 7]), "truth": torch.tensor([4, 5])}
    options = {"forward": lambda _, batch: batch["guess"], "target": lambda batch: batch["truth"]}
    assert metrics.evaluate(nn.Identity(), [batch], **options) == 0.5


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        ([], "loader yielded no samples"),
        ([{"x": torch.zeros(1)}], "pass forward= and target="),
        ([(torch.eye(2), torch.zeros(2, 1))], r"targets of shape \[2, 1\]"),
        ([(torch.zeros(2, 1), torch.zeros(2))], r"must return logits \[B, C\] or integer labels"),
    ],
)
def test_evaluate_names_misuse(loader, message):
    with pytest.raises((TypeError, ValueError), match=message):
        metrics.evaluate(nn.Identity(), loader)


def test_accuracy_matrix():
    matrix = metrics.AccuracyMatrix([loader_of([0, 0, 0, 1]), loader_of([1])])
    flipped = nn.Linear(2, 2, bias=False)
    flipped.weight.data = 1 - torch.eye(2)
    matrix.record_untrained(flipped)
    matrix.record(nn.Identity(), future=False)
    matrix.record(flipped)
    assert (matrix.untrained, matrix.rows) == ([0.25, 1], [[0.75, None], [0.25, 1]])
    assert matrix.summary()["forgetting"] == 0.5
    with pytest.raises(RuntimeError, match="all 2 tasks have their row"):
        matrix.record(flipped)


def test_ignored_labels_do_not_count_and_a_nan_is_never_right():
    logits = torch.tensor([[1.0, 0], [0, 1], [1, 0], [math.nan, 0]])
    assert metrics.evaluate(nn.Identity(), [(logits, torch.tensor([0, -100, -100, 0]))]) == 0.5
    labels = torch.tensor([0, 1, 255, 255], dtype=torch.uint8)
    assert metrics.evaluate(nn.Identity(), [(logits, labels)], ignore_index=255) == 1


def test_tokens_may_have_their_classes_last_even_if_one_batch_is_square():
    labels = [torch.tensor([[1, 2, 0]]), torch.tensor([[2, 2]])]
    loader = [(torch.eye(3)[own], own) for own in labels]
    assert metrics.evaluate(nn.Identity(), loader) == 1
    with pytest.warns(RuntimeWarning, match="dimension 1 was taken"):
        metrics.evaluate(nn.Identity(), loader[:1])


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("mse", 18 / 3),
        ("mae", 6 / 3),
        ("binary_accuracy", 2 / 3),
        (lambda z, y: z[:, 0] * y, 2 / 3),
    ],
)
def test_other_metrics_average_over_samples(metric, expected):
    loader = [
        (torch.tensor([[2.0], [-1]]), torch.tensor([1.0, 0])),
        (torch.tensor([[4.0]]), torch.zeros(1)),
    ]
    assert metrics.evaluate(nn.Identity(), loader, metric=metric) == pytest.approx(expected)


def test_errors_give_the_same_transfers_as_the_accuracies_that_they_mirror():
    mirrored = {"final_accuracy": 0.2667, "triangle_accuracy": 0.1917, "remembering": None}
    result = metrics.summary(1 - np.array(R), [None, 0.95, 0.85], higher_is_better=False)
    assert result == pytest.approx(EXPECTED | mirrored, abs=1e-4)

    matrix = metrics.AccuracyMatrix(2 * [[(torch.ones(1), torch.ones(1))]], metric="mae")
    for model in (nn.Identity(), nn.Threshold(9, 4)):
        matrix.record(model)
    assert matrix.summary()["forgetting"] == 3
    with pytest.raises(ValueError, match="needs higher_is_better"):
        metrics.AccuracyMatrix([], metric=torch.dist)
