"""The record of what the probes find."""

import pytest
import torch
from strategy_cases import learn, make_model, make_task, same_bits
from torch import nn
from transformer_cases import in_batches, make_texts
from transformer_cases import make_model as make_transformer

from fastcl import metrics
from fastcl._model import bound
from fastcl._model.probes import likelihood
from fastcl.strategies import EWC, BatchFormat, DERPlusPlus, LwF, Replay


@pytest.mark.parametrize("method", [DERPlusPlus, EWC, LwF, Replay])
def test_a_printed_format_can_be_declared_and_then_nothing_is_probed(method, monkeypatch):
    def trained(batch_format):
        torch.manual_seed(0)
        strategy = method(make_transformer("causal"), batch_format=batch_format)
        learn(strategy, [in_batches(make_texts("causal", 8), 2) for _ in range(2)])
        return strategy

    found = trained(None)
    shown = eval(repr(found.batch_format))
    assert (shown.model_loss, shown.label_shift) == ("cross_entropy", 1)
    assert shown.likelihood == (None if method is Replay else "categorical")
    for probe in ("probe_sample_dims", "probe_model_loss", "probe_padding"):
        monkeypatch.delattr(bound, probe)
    monkeypatch.delattr(likelihood, "_infer")
    assert same_bits(trained(shown).model, found.model)


def test_each_structure_has_its_format_and_a_declared_field_stays():
    class TimeMajor(nn.Linear):
        def forward(self, x):
            return super().forward(x.mean(0) if x.ndim == 3 else x)

    ewc, y = EWC(TimeMajor(3, 2), likelihood="categorical"), torch.arange(5) % 2
    for x, dim in ((torch.randn(5, 5, 3), 1), (torch.randn(5, 3), 0)):
        ewc.end_task([(x, y)])
        assert ewc.batch_format.sample_dims == {(0,): dim, (1,): 0}
    ewc.batch_format = BatchFormat(sample_dims={0: 1, 1: 0})
    assert ewc.batch_format.likelihood == "categorical"
    with pytest.raises(ValueError, match=r"sample_dims is .* differ in size"):
        ewc.end_task([(x, y)])


class TakesNoLabels(nn.Embedding):
    def forward(self, input_ids):
        return super().forward(input_ids)


TEXT = dict.fromkeys(["input_ids", "labels"], torch.tensor([[0, 1, 2, 0], [1, 2, 0, 1]]))


def on_tokens(model, batch):
    return model(batch["input_ids"])


def test_a_declared_shift_serves_a_model_that_cannot_show_it():
    model = TakesNoLabels.from_pretrained(9 * torch.eye(3).roll(1, 1))
    options = {"forward": on_tokens, "batch_format": BatchFormat(label_shift=1)}
    assert metrics.evaluate(model, [TEXT], **options) == 1
    assert Replay(model, **options).compute_loss(on_tokens(model, TEXT), TEXT) < 1e-3


def cut_with_a_fixed_size():
    model = nn.Sequential(nn.Flatten(0), nn.Linear(12, 8), nn.Unflatten(0, (4, 2)))
    EWC(model).end_task([(torch.randn(12), torch.arange(4) % 2)])


def loss_without_labels():
    LwF(make_model(), loss=lambda output, batch: batch[9]).end_task(
        [(torch.randn(3, 6), torch.randn(3, 4))]
    )


def shift_without_a_loss(**declared):
    model = TakesNoLabels(3, 3)
    strategy = Replay(model, forward=on_tokens, batch_format=BatchFormat(**declared))
    strategy.compute_loss(on_tokens(model, TEXT), TEXT)


@pytest.mark.parametrize(
    ("call", "refusal", "cause"),
    [
        (cut_with_a_fixed_size, "cannot be cut", RuntimeError),
        (loss_without_labels, "cannot tell from the loss", IndexError),
        (shift_without_a_loss, "returns no loss", TypeError),
        (lambda: shift_without_a_loss(model_loss="cross_entropy"), "label_shift too", TypeError),
    ],
)
def test_a_refusal_has_what_the_probe_caught_as_its_cause(call, refusal, cause):
    with pytest.raises(ValueError, match=refusal) as caught:
        call()
    assert isinstance(caught.value.__cause__, cause)


@pytest.mark.parametrize(
    "field",
    [{"sample_dims": {0: -1}}, {"on_cpu": "lengths"}, {"on_cpu": [5]}, {"label_shift": 2}],
    ids=str,
)
def test_a_bad_field_is_named(field):
    with pytest.raises((TypeError, ValueError), match=next(iter(field))):
        Replay(make_model(), batch_format=BatchFormat(**field)).end_task(make_task(0))
