import itertools

import pytest
import torch
from helpers import assert_near
from torch import nn
from transformer_cases import KINDS, collate, in_batches, make_model, make_texts

from fastcl.strategies import EWC, ewc
from fastcl.strategies._fisher import objectives, progress
from fastcl.strategies._fisher import total as summing


def fisher_of(model, loader, **options):
    strategy = EWC(model, **options)
    strategy.end_task(loader)
    return strategy.importance


def assert_is_mean_square(importance, model, values, count):
    named = {name: own for name, own in model.named_parameters() if own.requires_grad}
    grads = [
        torch.autograd.grad(value, [*named.values()], retain_graph=True, materialize_grads=True)
        for value in values
    ]
    totals = [sum(own.square() for own in column) / count for column in zip(*grads, strict=True)]
    floor = 1e-9 * max(float(total.max()) for total in totals)  # Some are zero but for rounding.
    for name, total in zip(named, totals, strict=True):
        actual = importance.get(name, torch.zeros_like(total))
        torch.testing.assert_close(actual, total, rtol=0, atol=1e-4 * float(total.max()) + floor)


@pytest.fixture
def lone_passes(monkeypatch):
    """The number of parameters in each pass on a single sample."""
    counts, add = [], summing._add_alone
    monkeypatch.setattr(summing, "_add_alone", lambda *a: counts.append(len(a[1])) or add(*a))
    return counts


@pytest.mark.parametrize(
    ("kind", "has_lora"),
    [*((kind, False) for kind in KINDS), ("causal", True), ("classifier", True)],
)
def test_empirical_equals_brute_force_in_batches(kind, has_lora, lone_passes):
    model, texts = make_model(kind, has_lora), make_texts(kind, 0, 7)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter)
    importance = fisher_of(model, in_batches(texts, 4), fisher="empirical")
    assert_is_mean_square(importance, model, [model(**collate([t])).loss for t in texts], 7)
    # T5's two tables of position biases are shared by the batch in a shape that it needs.
    assert {*lone_passes} == ({2} if kind == "translator" else set())


def test_sampled_equals_brute_force_with_tied_weights(monkeypatch, lone_passes):
    model, texts, drawn = make_model("causal"), make_texts("causal", 0, 7), []
    draw = objectives._categorical

    def watched(estimate, generator, rows):
        values, slopes = draw(estimate, generator, rows)
        drawn.extend(slopes.argmax(-1))  # Only the label's is positive.
        return values, slopes

    monkeypatch.setattr(objectives, "_categorical", watched)
    importance = fisher_of(model, in_batches(texts, 4), fisher="sampled")
    values = []
    for text, labels in zip(texts, drawn, strict=True):
        log_probs = model(text["input_ids"][None]).logits[0, :-1].log_softmax(-1)
        values.append(log_probs.gather(1, labels[: len(log_probs), None]).sum())
    assert_is_mean_square(importance, model, values, 7)
    assert not lone_passes


def test_exact_on_a_classifier():
    model, texts = make_model("classifier"), make_texts("classifier", 0, 5)
    log_probs = torch.cat([model(**collate([own])).logits.log_softmax(1)[0] for own in texts])
    values = log_probs * log_probs.detach().exp().sqrt()
    assert_is_mean_square(fisher_of(model, in_batches(texts, 5)), model, values, 5)


def test_convolutions_and_norms(lone_passes):
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(nn.Conv2d(4, 4, 3, 2, groups=2, bias=False), nn.GroupNorm(2, 4), nn.PReLU()),
        *(nn.Flatten(2), nn.Conv1d(4, 3, 2), nn.RMSNorm(3), nn.Flatten(), nn.Linear(9, 3)),
    ).eval()
    x, y = torch.randn(6, 2, 5, 5), torch.arange(6) % 3
    importance = fisher_of(model, [(x, y)], fisher="empirical")
    assert_is_mean_square(importance, model, model(x).log_softmax(1)[range(6), y], 6)
    assert not lone_passes


class StepsFirst(nn.Module):
    """Its inner layer has as many steps as the trial has samples, and a table of positions."""

    def __init__(self):
        super().__init__()
        self.positions, self.inner, self.head = nn.Embedding(3, 2), nn.Linear(2, 4), nn.Linear(4, 3)

    def forward(self, x):
        x = x + self.positions(torch.arange(3))
        return self.head(self.inner(x.transpose(0, 1)).tanh().mean(0))


def test_a_time_axis_as_long_as_the_batch_is_not_taken_for_it():
    model, x, y = StepsFirst(), torch.randn(3, 3, 2), torch.arange(3)
    importance = fisher_of(model, [(x, y)], fisher="empirical")
    assert_is_mean_square(importance, model, model(x).log_softmax(1)[range(3), y], 3)


def test_a_language_models_default_draws_a_label_for_each_token(monkeypatch):
    monkeypatch.setattr(ewc, "MOST_PASSES", 50)
    model, batches = make_model("causal"), in_batches(make_texts("causal", 0, 4), 4)
    with pytest.warns(RuntimeWarning, match="a label is drawn for each token"):
        actual = fisher_of(model, batches, seed=0)
    for name, expected in fisher_of(model, batches, fisher="sampled", seed=0).items():
        assert_near(actual[name], expected)


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        (list, {}, "about 10 minutes; pass max_samples=500"),
        (iter, {}, "30.0 s a batch; pass max_samples=500"),
        (list, {"max_samples": 20}, "about 5 minutes; pass a lower max_samples"),
    ],
)
def test_a_long_end_task_says_so_within_its_first_batch(monkeypatch, form, options, message):
    clock = itertools.count(0, 10)  # Each of the three classes' passes takes ten seconds.
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    batches = in_batches(make_texts("classifier", 0, 40), 2)
    # Warnings are errors here, so it stops where it first says so.
    with pytest.raises(RuntimeWarning, match=f'{message} or fisher="sampled"'):
        fisher_of(make_model("classifier"), form(batches), **options)
    assert next(clock) == 20


def test_a_slow_start_is_not_taken_for_the_pace(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def run(seconds_a_part):
        pace = progress.Progress("The pass", "wait", 2, is_shown=False)
        for _ in range(2):
            now[0] += 8  # A pass over the whole batch, which leaves some layers to each sample.
            pace.advance(0)
            for _ in range(1000):
                now[0] += seconds_a_part
                pace.advance(1 / 1000)

    run(0.01)  # Takes 36 seconds, and warnings are errors here.
    with pytest.raises(RuntimeWarning, match="about 10 minutes"):
        run(0.3)


def test_progress(capsys):
    fisher_of(make_model("classifier"), in_batches(make_texts("classifier", 0), 4), progress=True)
    assert "4/4" in capsys.readouterr().err
