"""Extra passes fit where a training batch does."""

from functools import partial

import pytest
import torch
import transformers
from helpers import assert_near
from torch.nn.utils import parameters_to_vector

from fastcl.strategies import (
    AGEM,
    EWC,
    GEM,
    DERPlusPlus,
    EmbeddingRegularization,
    GeneratedReplay,
    LwF,
    Naive,
    OnlineReplay,
    Replay,
)

GENERATED = partial(GeneratedReplay, memory_size=24, sample_size=24, max_length=11)
WITH_DRAWS = [Replay, OnlineReplay, DERPlusPlus, AGEM, GEM, EmbeddingRegularization, GENERATED]


def deep_model(vocabulary=40, dropout=0.0):
    sizes = {"n_embd": 16, "n_layer": 6, "n_head": 2, "vocab_size": vocabulary}
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(config)


def batches(count, size=4):
    tokens = torch.randint(1, 40, (count, 12), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": own, "labels": own} for own in tokens.split(size)]


def taught(method, model):
    strategy = method(model, seed=0)
    for batch in batches(40):
        strategy.step(batch, torch.optim.SGD(model.parameters(), 0.01))
    strategy.end_task(batches(40))
    if method is GENERATED:
        strategy.sample()
    return strategy


def peak_of(work):
    """The most bytes that autograd holds at once, outside any checkpoint."""
    sizes = {"now": 0, "peak": 0}

    class Held:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            sizes["now"] += tensor.nbytes
            sizes["peak"] = max(sizes.values())

        def __del__(self):
            sizes["now"] -= self.tensor.nbytes

    with torch.autograd.graph.saved_tensors_hooks(Held, lambda held: held.tensor):
        work()
    return sizes["peak"]


def step_of(strategy):
    return partial(strategy.step, batches(4)[0], torch.optim.SGD(strategy.model.parameters(), 0))


@pytest.mark.parametrize("method", WITH_DRAWS)
def test_no_pass_is_larger_than_the_training_batch(method):
    strategy, sizes = taught(method, deep_model()), set()
    strategy.model.transformer.wte.register_forward_hook(lambda *call: sizes.add(len(call[2])))
    batches_held = 3 if method is DERPlusPlus else 2  # the batch, and a piece of each draw
    assert peak_of(step_of(strategy)) < 1.1 * batches_held * peak_of(step_of(Naive(deep_model())))
    assert max(sizes) == 4


def test_a_loop_that_shows_no_batch_goes_by_the_last_loader():
    gem = GEM(deep_model())
    gem.end_task(batches(40, 5))
    assert gem.chunk_size == 5
    with torch.no_grad():
        gem.penalty(batches(30, 30)[0])
    assert gem.chunk_size == 5
    for batch in batches(11, 8):
        gem.penalty(batch)
    assert gem.chunk_size == 8
    (resumed := GEM(gem.model)).load_state_dict(gem.state_dict())
    assert resumed.chunk_size == 8


@pytest.mark.parametrize("method", [*WITH_DRAWS, LwF])
def test_checkpointing_saves_memory_and_changes_no_gradient(method):
    plain, saving = taught(method, deep_model()), taught(method, deep_model())
    saving.model.activation_checkpointing_enable()
    assert peak_of(step_of(saving)) < peak_of(step_of(plain)) / 2
    grads = ([p.grad for p in own.model.parameters()] for own in (saving, plain))
    assert_near(*map(parameters_to_vector, grads))
    assert saving.model.config.use_cache


def test_so_it_does_in_the_fisher():
    plain, saving = (EWC(deep_model(), fisher="empirical") for _ in range(2))
    saving.model.activation_checkpointing_enable()
    peaks = [peak_of(partial(own.end_task, batches(4))) for own in (saving, plain)]
    assert peaks[0] < peaks[1] / 4
    assert_near(*(parameters_to_vector(own.importance.values()) for own in (saving, plain)), 1e-4)


def test_a_rerun_piece_drops_the_same_units():
    replay = Replay(model := deep_model(dropout=0.5), sample_size=12)
    replay.end_task(batches(12))
    draw, parameters = replay.draw(12), list(model.parameters())
    torch.manual_seed(1)
    ours = torch.autograd.grad(draw.mean_loss(), parameters)
    torch.manual_seed(1)
    expected = torch.autograd.grad(sum(model(**b).loss for b in draw.batches()) / 3, parameters)
    assert_near(parameters_to_vector(ours), parameters_to_vector(expected))


def test_der_keeps_a_vocabularys_largest_logits_beside_whole_older_ones():
    model, (old, new) = deep_model(vocabulary=1000), batches(8)
    whole = type("Whole", (DERPlusPlus,), {"logits_to_keep": DERPlusPlus.scored_outputs})(model)
    der, resting = DERPlusPlus(model, alpha=1, beta=0), torch.optim.SGD(model.parameters(), 0)
    whole.step(old, resting)
    der.load_state_dict(whole.state_dict())
    der.step(new, resting)
    shapes = [group["notes"].shape for group in der.memory.state_dict()["groups"]]
    assert shapes == [(4, 12, 1000), (4, 12, 64, 2)]

    with torch.no_grad():
        before = [model(**batch).logits[:, :-1] for batch in (old, new)]
        model.transformer.ln_f.bias += 0.3
        errors = [
            (model(**b).logits[:, :-1] - y) ** 2 for b, y in zip((old, new), before, strict=True)
        ]
        expected = errors[0].mean() + errors[1].gather(-1, before[1].topk(64).indices).mean()
        assert_near(der.penalty(new), expected / 2)
