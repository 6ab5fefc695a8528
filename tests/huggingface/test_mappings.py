"""Mapping batches and model outputs, in a plain loop."""

import math
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_near, assert_same_weights, reloaded
from strategy_cases import STRATEGIES, learn, train
from torch import nn
from torch.nn.functional import cross_entropy
from transformer_cases import KINDS, collate, in_batches, make_model, make_texts

from fastcl.experiments.methods.learner import bytes_in
from fastcl.metrics import evaluate
from fastcl.strategies import EWC, GEM, EmbeddingRegularization, LwF, Replay


def next_token_loss(logits, batch):
    return cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:])


def count_passes(model):
    sizes = []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: sizes.append(len(kwargs["input_ids"])), with_kwargs=True
    )
    return sizes


@pytest.mark.parametrize("name", STRATEGIES)
def test_defaults_equal_the_lambdas_on_a_causal_model(name):
    tasks = [in_batches(make_texts("causal", task, 8), 4) for task in range(2)]
    by_hand = {"forward": lambda model, batch: model(**batch).logits, "loss": next_token_loss}
    models = [
        learn(STRATEGIES[name](make_model("causal"), seed=0, **options), tasks, 0.01)
        for options in ({}, by_hand)
    ]
    assert_same_weights(*models)


@pytest.mark.parametrize("kind", KINDS)
def test_a_ragged_memory_is_one_pass_with_the_models_own_loss(kind):
    model, texts = make_model(kind), make_texts(kind, 0)
    replay = Replay(model, sample_size=16, chunk_size=16)
    replay.end_task(in_batches(texts, 2))
    replay.penalty(None)
    replay.after_step()
    sizes = count_passes(model)
    penalty = replay.penalty(None)
    assert sizes == [16]
    assert_near(penalty, model(**collate(texts)).loss)


@pytest.mark.parametrize(
    "name", ["gem", "gem sampled", "agem", "online replay", "der++", "embedding distance"]
)
def test_passes_do_not_follow_the_lengths(name):
    def passes(batches):
        strategy = STRATEGIES[name](make_model("tagger"))
        learn(strategy, [batches], 0.01)
        train(strategy, batches[:2], 0.01)
        sizes = count_passes(strategy.model)
        strategy.penalty(batches[0]).add(strategy.model(**batches[0]).loss).backward()
        strategy.before_step()
        return len(sizes)

    texts = make_texts("tagger", 0, 32)
    alike = [{k: v[i : i + 2] for k, v in collate(texts).items()} for i in range(0, 32, 2)]
    assert passes(in_batches(texts, 2)) == passes(alike)


@pytest.mark.parametrize("kind", ["causal", "tagger"])
def test_passes_are_weighted_by_their_labels(kind):
    model, texts = make_model(kind), make_texts(kind, 0)
    replay = Replay(model, sample_size=16, chunk_size=3)
    replay.end_task(in_batches(texts, 4))
    assert_near(replay.penalty(None), model(**collate(texts)).loss)


class MeanOfAll(nn.Module):
    """It reads its padding, and has no loss."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 4), nn.Linear(4, 3)

    def forward(self, input_ids, attention_mask, labels):
        return {"logits": self.head(self.embedding(input_ids).mean(1))}


def test_a_model_that_reads_its_padding_gets_none_from_us():
    model, batches = MeanOfAll(), in_batches(make_texts("classifier", 0, 6), 1)
    replay = Replay(model)
    replay.end_task(batches)
    losses = [cross_entropy(model(**own)["logits"], own["labels"]) for own in batches]
    assert_near(replay.penalty(None), torch.stack(losses).mean())


class Smoothed(nn.Module):
    """A causal model whose loss is not the usual one."""

    def __init__(self):
        super().__init__()
        self.inner = make_model("causal")

    def forward(self, labels, **inputs):
        logits = self.inner(**inputs).logits
        loss = cross_entropy(logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.3)
        return SimpleNamespace(logits=logits, loss=loss)


def test_an_unusual_loss_is_still_the_models_own():
    model, texts = Smoothed(), make_texts("causal", 0, 6)
    replay, ewc = Replay(model, chunk_size=2), EWC(model, fisher="empirical")
    for strategy in (replay, ewc):
        strategy.end_task(in_batches(texts, 3))
    assert_near(replay.penalty(None), model(**collate(texts)).loss)
    weight = model.inner.transformer.ln_f.weight
    grads = [torch.autograd.grad(model(**collate([own])).loss, weight)[0] for own in texts]
    assert_near(
        ewc.importance["inner.transformer.ln_f.weight"], torch.stack(grads).square().mean(0)
    )


def test_a_batch_with_no_labels_is_named():
    batch = collate(make_texts("causal", 0, 2))
    del batch["labels"]
    with pytest.raises(ValueError, match=r'no "labels" among input_ids, attention_mask'):
        train(GEM(make_model("causal")), [batch])


def test_the_shift_is_never_guessed():
    class Bare(MeanOfAll):
        def forward(self, input_ids, attention_mask, labels):
            return self.embedding(input_ids)

    with pytest.raises(ValueError, match="whether to shift"):
        train(GEM(Bare()), in_batches(make_texts("causal", 0, 2), 2))


def test_lwf_counts_the_positions_that_predict_a_label():
    model, batch = make_model("causal"), collate(make_texts("causal", 0, 5))
    lwf = LwF(model, temperature=1)
    lwf.end_task([batch])
    teacher = model(**batch).logits.detach().log_softmax(-1)
    model.transformer.ln_f.bias.data += torch.randn(8)
    divergences = (teacher.exp() * (teacher - model(**batch).logits.log_softmax(-1))).sum(-1)
    assert_near(lwf.penalty(batch), divergences[:, :-1][batch["labels"][:, 1:] >= 0].mean())


def test_evaluate_shifts_a_causal_models_labels():
    model, batch = make_model("causal"), collate(make_texts("causal", 0, 40))
    hits = model(**batch).logits.argmax(-1)[:, :-1] == batch["labels"][:, 1:]
    expected = hits.sum() / (batch["labels"][:, 1:] >= 0).sum()
    assert evaluate(model, [batch]) == pytest.approx(expected.item())


@pytest.mark.parametrize("name", STRATEGIES)
def test_no_strategy_copies_a_frozen_weight(name):
    def state_bytes(frozen_rows):
        model = make_model("classifier", has_lora=True)
        model.idle = nn.Embedding(frozen_rows, 100).requires_grad_(False)
        strategy = STRATEGIES[name](model, seed=0)
        learn(strategy, [in_batches(make_texts("classifier", task, 4), 4) for task in range(2)])
        return bytes_in(strategy.state_dict())

    assert state_bytes(1000) == state_bytes(1)


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize(
    "make", [LwF, lambda model, **o: EmbeddingRegularization(model, sampling="reference", **o)]
)
def test_a_thawed_weight_stays_as_the_task_left_it_in_the_teacher(make, is_resumed):
    model, task = make_model("classifier"), in_batches(make_texts("classifier", 0, 8), 4)
    model.bert.requires_grad_(False)
    strategy, before = make(model), model.bert.pooler.dense.weight.detach().clone()
    strategy.end_task(task)
    if is_resumed:
        state, strategy = reloaded(strategy.state_dict()), make(model)
        strategy.load_state_dict(state)
    model.requires_grad_(True)
    losses = train(strategy, task * 2)
    state = strategy.state_dict()
    assert torch.equal(
        state.get("teacher", state.get("reference"))["bert.pooler.dense.weight"], before
    )
    assert not torch.equal(model.bert.pooler.dense.weight, before)
    assert all(map(math.isfinite, losses))
