"""The reservoir, and the two methods that stand on it."""

import ast
import copy
import inspect

import pytest
import torch
from helpers import assert_near, reloaded
from strategy_cases import (
    ONLINE,
    Bias,
    blank,
    grown,
    learn,
    make_model,
    make_task,
    same_bits,
    train,
)
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from fastcl import strategies
from fastcl.data import collate_sequences
from fastcl.strategies import DERPlusPlus, Naive, OnlineReplay, Reservoir

both = pytest.mark.parametrize("name", ONLINE)


def filled(batches, capacity, seed=0, **options):
    reservoir = Reservoir(Naive(nn.Identity(), seed=seed, batch_dim=0), capacity, **options)
    for batch in batches:
        reservoir.offer(batch)
        reservoir.commit()
    return reservoir


def contents(reservoir):
    return torch.cat(reservoir.draw(reservoir.capacity).batches())


def test_every_sample_of_the_stream_is_equally_likely():
    stream = torch.arange(30).split([1, 9, 3, 15, 2])
    kept = torch.cat([contents(filled(stream, 3, seed)) for seed in range(1000)])
    assert (kept.bincount(minlength=30) - 100).abs().max() < 4 * 9.5  # four deviations


@pytest.mark.parametrize("capacity", [20, 5000])
def test_draws_are_distinct_and_uniform(capacity):
    reservoir = filled([torch.arange(capacity)], capacity)
    draws = torch.stack([reservoir.draw(10, name).batches()[0] for name in range(400)])
    assert all(len(draw.unique()) == 10 for draw in draws)
    assert ((draws * 4 // capacity).flatten().bincount() - 1000).abs().max() < 4 * 28


def test_it_holds_its_capacity_and_no_more_bytes():
    x = torch.ones(64, 100)
    reservoir = filled(50 * [x], 10)
    x.zero_()
    assert (len(reservoir), reservoir.seen, contents(reservoir).min()) == (10, 3200, 1)
    assert rows_held(reservoir) == 10


def rows_held(reservoir):
    return sum(len(shelf._columns[0]) for shelf in reservoir._slots._shelves.values())


def test_layouts_that_go_out_of_use_give_their_room_back():
    stream = [torch.full((10, n), n) for n in range(1, 13) for _ in range(n * n)]
    reservoir = filled(stream, 200)
    assert rows_held(reservoir) < 3 * 200
    batches = reservoir.draw(200).batches()
    assert sum(map(len, batches)) == 200
    assert all((batch == batch.shape[1]).all() for batch in batches)


def test_text_stays_with_its_sample():
    stream = [(own, [str(int(n)) for n in own]) for own in torch.arange(60).split(7)]
    batches = filled(stream, 9).draw(9).batches()
    assert [len(texts) for _, texts in batches] == [4, 5]  # The stream's batches have 7.
    for numbers, texts in batches:
        assert numbers.tolist() == list(map(int, texts))


def test_notes_follow_their_samples_through_collate_and_a_file():
    batches = [(torch.full((2, n, 1), n + 0.0), torch.tensor([n, n])) for n in (3, 1, 2, 3)]
    options = {"annotate": lambda b: b[0].mean(1), "collate": collate_sequences, "chunk_size": 3}
    reservoir = filled([], 6, **options)
    reservoir.load_state_dict(reloaded(filled(batches, 6, **options).state_dict()))
    draw = reservoir.draw(6)
    assert [len(y) for _, _, y in draw.batches()] == [3, 3]
    assert draw.mean(lambda batch, notes: (notes[:, 0] == batch[1]).float().mean()) == 1


def test_another_capacity_is_refused():
    with pytest.raises(ValueError, match="state has the capacity 3, not 4"):
        filled([], 4).load_state_dict(filled([torch.arange(9)], 3).state_dict())


def test_replay_adds_the_mean_loss_on_earlier_batches_alone():
    model, (first, second, third) = make_model(), make_task(0)
    replay = OnlineReplay(model, sample_size=99, chunk_size=7)
    assert train(replay, [first], 0) == [cross_entropy(model(first[0]), first[1])]
    train(replay, [second])
    x, y = map(torch.cat, zip(first, second, strict=True))
    assert_near(replay.penalty(third), cross_entropy(model(x), y))


def test_der_follows_its_formula():
    model, ((x, y), other, _) = make_model(), make_task(0)
    der = DERPlusPlus(model, alpha=0.3, beta=0.7, chunk_size=5)
    train(der, [(x, y)])
    stored = model(x).detach()
    model[2].bias.data += torch.arange(4)
    expected = 0.3 * mse_loss(model(x), stored) + 0.7 * cross_entropy(model(x), y)
    assert_near(der.penalty(other), expected)


def test_der_takes_two_draws_and_records_the_admitted_samples_alone():
    model, passes = nn.Linear(1, 2), []
    der = DERPlusPlus(model, capacity=50, sample_size=5)
    stream = [(x, torch.zeros(100).long()) for x in torch.rand(20, 100, 1)]
    train(der, stream)
    model.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0]))
    train(der, stream[:1])
    _, first, second, *admitted = passes
    assert (len(first), len(second)) == (5, 5)
    assert set(first.flatten().tolist()) != set(second.flatten().tolist())
    assert sum(map(len, admitted)) < 10


def test_der_compares_the_logits_that_a_sample_had():
    model = nn.Sequential(nn.Linear(1, 2))
    der = DERPlusPlus(model, alpha=1, beta=0)
    train(der, [blank(0)], 0)
    model[0] = grown(model[0], 4)
    train(der, [blank(3)], 0)
    model[0].bias.data += torch.tensor([2, 0, 0, 4])
    assert der.penalty(blank(0)).item() == pytest.approx((4 / 2 + 20 / 4) / 2)


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min])
def test_der_leaves_masked_logits_out(mask):
    model, masked = Bias(0.0, 0.0, 0.0), torch.tensor([False, False, True])
    der = DERPlusPlus(
        model, alpha=1, beta=0, forward=lambda m, b: m(b[0]).masked_fill(masked, mask)
    )
    train(der, [blank(0)], 0)
    model.logits.data += torch.tensor([2, 0, 9])
    penalty = der.penalty(blank(0))
    assert penalty == 2
    assert torch.autograd.grad(penalty, model.logits)[0].tolist() == [2, 0, 0]


@both
def test_end_task_changes_nothing(name):
    model, tasks = make_model(), [make_task(0), make_task(1), make_task(0)]
    expected = learn(ONLINE[name](copy.deepcopy(model)), tasks)
    train(ONLINE[name](model), [batch for task in tasks for batch in task])
    assert same_bits(model, expected)


@both
def test_a_validation_batch_is_never_remembered(name):
    strategy, (first, second, _) = ONLINE[name](make_model()), make_task(0)
    with torch.no_grad():
        strategy.penalty(first)
    train(strategy, [second])
    assert strategy.memory.seen == 16


@both
def test_a_loop_without_after_step_still_remembers(name):
    strategy = ONLINE[name](model := make_model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in make_task(0):
        optimizer.zero_grad()
        (cross_entropy(model(x), y) + strategy.penalty((x, y))).backward()
        optimizer.step()
    assert strategy.memory.seen == 32


@pytest.mark.parametrize(
    "options", [{"capacity": 0}, {"sample_size": 0}, {"alpha": -1}, {"beta": torch.nan}]
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DERPlusPlus(make_model(), **options)


@pytest.mark.parametrize("method", [OnlineReplay, DERPlusPlus])
def test_each_is_written_on_public_names(method):
    module = inspect.getmodule(method)
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fastcl"):
            assert {alias.name for alias in node.names} <= set(strategies.__all__)
        elif isinstance(node, ast.Attribute):
            assert node.attr.endswith("__") or not node.attr.startswith("_")


@pytest.mark.parametrize("calls_after_step", [False, True])
@pytest.mark.parametrize("method", [OnlineReplay, DERPlusPlus])
def test_a_batch_that_spoils_the_loss_is_not_remembered(method, calls_after_step):
    """A loop skips such a step, and a scaler does so but still calls the hooks."""
    strategy, (x, y) = method(nn.Linear(6, 4)), make_task(0)[0]
    strategy.penalty((x.index_fill(0, torch.tensor(3), torch.inf), y))
    if calls_after_step:
        strategy.after_step()
    for _ in range(2):
        assert strategy.step((x, y), torch.optim.SGD(strategy.model.parameters(), 0.1)).isfinite()
    assert strategy.memory.seen == 32


def test_missing_values_that_the_model_fills_in_are_remembered():
    replay = OnlineReplay(nn.Linear(6, 4), forward=lambda model, b: model(b[0].nan_to_num()))
    x, y = make_task(0)[0]
    replay.step((x.log(), y), torch.optim.SGD(replay.model.parameters(), 0.1))
    assert replay.memory.seen == 16


def test_a_fused_step_ends_a_draw_though_the_loop_omits_after_step():
    replay, (batch, *_) = OnlineReplay(nn.Linear(6, 4), sample_size=2), make_task(0)
    optimizer = torch.optim.Adam(replay.model.parameters(), 0.1, fused=True)
    for _ in range(4):
        optimizer.zero_grad(set_to_none=False)
        (replay.compute_loss(replay.run_model(batch), batch) + replay.penalty(batch)).backward()
        replay.before_step()
        optimizer.step()
    assert replay.memory.seen == 48
