"""Two gloo processes on loopback against one. A single pair of processes runs every job."""

from functools import partial

import pytest
import torch
from helpers import assert_near, ragged, reloaded
from ranks import error_of, results_of, work
from strategy_cases import (
    METHODS,
    ONLINE,
    STRATEGIES,
    TwoPart,
    learn,
    make_model,
    make_task,
    same_bits,
    train,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fastcl.metrics import evaluate
from fastcl.nn import GIM
from fastcl.strategies import EWC, GEM, Naive, Replay

pytestmark = [pytest.mark.deep, pytest.mark.xdist_group("two processes")]

# Each gives the rows of a finished task that a rank passes to end_task.
SHARDS = {
    "even": lambda rank: slice(rank, None, 2),
    "uneven": lambda rank: slice(5, None) if rank else slice(5),
    "empty": lambda rank: slice(None) if rank else slice(0),
}
# Its labels are drawn per rank, so it agrees only in distribution.
DETERMINED = [name for name in STRATEGIES if name != "ewc sampled"]
WHOLE = {"gem": GEM, "replay": partial(Replay, sample_size=20)}
WITH_IDLE_HEADS = ["gem", "replay", "ewc exact", "si", "embedding distance", *ONLINE]


def wrapped(model, rank, **options):
    return model if rank is None else DistributedDataParallel(model, **options)


def share(batch, rank):
    return batch if rank is None else [part[rank::2] for part in batch]


def three_tasks(rank, name, shard, size=32):
    torch.manual_seed(0)
    model, tasks = make_model(), [make_task(index % 2, size) for index in range(3)]
    strategy = STRATEGIES[name](wrapped(model, rank), seed=rank or 0)
    for task in tasks:
        train(strategy, [share(batch, rank) for batch in task])
        rows = slice(None) if rank is None else SHARDS[shard](rank)
        strategy.end_task([[torch.cat(parts)[rows] for parts in zip(*task, strict=True)]])
        strategy.load_state_dict(reloaded(strategy.state_dict()))
    return model.state_dict(), strategy.state_dict()


def idle_heads(rank, name):
    torch.manual_seed(0)
    model = TwoPart()
    strategy = METHODS[name](model)
    for index in range(3):
        model.heads.add_task(2)
        strategy.model = wrapped(model, rank, static_graph=True)
        task = [share((x, 0 * y + index, y % 2), rank) for x, y in make_task(index % 2, 32)]
        train(strategy, 2 * task)
        strategy.end_task(task)
    return model.state_dict()


def gim_training(rank, cell):
    torch.manual_seed(0)
    gim = GIM(2, 4, cell)
    for classes in ([0, 1], [2, 3]):
        gim.add_task(classes)
        model, optimizer = wrapped(gim, rank), torch.optim.SGD(gim.parameters(), 0.1)
        for _ in range(3):
            x, lengths, y = share(
                (*ragged(torch.randn(8, 3, 2)), torch.tensor(classes).repeat_interleave(4)), rank
            )
            optimizer.zero_grad()
            model(x, y, lengths).backward()
            optimizer.step()
    return gim.state_dict()


def analytic_gate(rank, shard):
    torch.manual_seed(rank or 0)  # Each rank draws its own weights, and the first rank's count.
    gim = GIM(2, 4, gate="analytic", gate_size=8, gate_features=30)
    torch.manual_seed(5)
    for classes in ([0, 1], [2, 3]):
        gim.add_task(classes)
        x, lengths, y = *ragged(torch.randn(40, 3, 2)), torch.tensor(classes).repeat(20)
        wrapped(gim, rank)(x, y, lengths).backward()
        rows = slice(None) if rank is None else SHARDS[shard](rank)
        gim.end_task([(x[rows], lengths[rows], y[rows])])
    return {"scores": gim.gate.scores(x, lengths), "novelty": gim.novelty(x, lengths)}


def average_then_project(rank):
    model = nn.Linear(2, 1, bias=False)
    gem = GEM(wrapped(model, rank), forward=lambda m, x: m(x), loss=lambda out, _: out.mean())
    gem.end_task([torch.tensor([[1.0, -1.0 if rank else 1.0]])])
    train(gem, [torch.tensor([[-1.0, 0.0]])])
    return model.weight.grad


def opposite_labels(rank):
    gim = GIM(2, 3)
    gim.add_task([0, 1])
    for parameter in gim.experts.heads.parameters():
        parameter.data.zero_()
    model = wrapped(gim, rank)
    model(torch.ones(1, 2, 2), torch.tensor([rank])).backward()
    return gim.experts.heads[0].bias.grad


def ignored_labels(rank, name):
    """Nearly all the labels of one rank's memory are ignored."""
    torch.manual_seed(0)
    model, (old,), new = make_model(), make_task(0, 16), make_task(1, 32)
    old[1][2::2] = -100
    strategy = METHODS[name](wrapped(model, rank))
    for task in range(2):
        strategy.end_task([share((old[0] + task, old[1]), rank)])
    train(strategy, [share(batch, rank) for batch in new])
    return model.state_dict()


def growing_batches(rank):
    """Each rank meets its largest batch at another step."""
    torch.manual_seed(0)
    model, (old,), new = make_model(), make_task(0, 16), make_task(1, 48)
    gem = GEM(wrapped(model, rank))
    gem.model.module[1] = nn.Hardswish()  # so that it is no plain perceptron
    gem.end_task([share(old, rank)])
    sizes = (2, 4, 4) if rank else (2, 2, 4)
    train(gem, [[part[:size] for part in batch] for size, batch in zip(sizes, new, strict=True)])
    return model.state_dict()


def moved_to_one_process(rank, name):
    """The weights after one more task on both ranks, and in one process from their checkpoint."""
    torch.manual_seed(0)
    tasks = [make_task(index % 2, 32) for index in range(3)]
    both, alone = (
        STRATEGIES[name](wrapped(make_model(), rank)),
        STRATEGIES[name](make_model(), process_group="alone"),
    )
    learn(both, [[share(batch, rank) for batch in task] for task in tasks[:2]])
    both.save_checkpoint(name)
    alone.model.load_state_dict(both.model.module.state_dict())
    alone.load_checkpoint(name)
    train(both, [share(batch, rank) for batch in tasks[2]])
    train(alone, tasks[2])
    return both.model.module.state_dict(), alone.model.state_dict()


def scored(rank, shard):
    torch.manual_seed(0)
    model, batch = make_model(), [torch.cat(parts) for parts in zip(*make_task(0), strict=True)]
    rows = slice(None) if rank is None else SHARDS[shard](rank)
    group = None if rank is None else torch.distributed.group.WORLD
    return evaluate(
        wrapped(model, rank), [[part[rows] for part in batch]], metric=log_loss, process_group=group
    )


def log_loss(logits, labels):
    return nn.functional.cross_entropy(logits, labels, reduction="none")


def whole_batches(rank, name):
    """One rank has two of the first task's batches, and the other has one."""
    torch.manual_seed(0)
    model, tasks = make_model(), [make_task(0, 40), make_task(1, 32)]
    strategy = WHOLE[name](wrapped(model, rank), batch_dim="none", seed=0)
    strategy.end_task(tasks[0] if rank is None else tasks[0][rank::2])
    strategy.load_state_dict(reloaded(strategy.state_dict()))
    train(strategy, [share(batch, rank) for batch in tasks[1]])
    return model.state_dict()


def misuse(rank):
    replay, ewc = (method(wrapped(make_model(), rank)) for method in (Replay, EWC))
    loader, other_rank = [None] if rank else make_task(0), {"rank": [1 - rank, 2]}
    gim = GIM(1, 1, gate="analytic", gate_size=2, gate_features=2)
    gim.add_task([0])
    sequences = [None] if rank else [(torch.ones(1, 1, 1), torch.tensor([0]))]
    return {
        "gate fails": error_of(lambda: gim.end_task(sequences)),
        "one fails": [error_of(lambda s=s: s.end_task(loader)) for s in (replay, ewc)],
        "all empty": [error_of(lambda s=s: s.end_task([])) for s in (replay, ewc, gim)],
        "tasks done": [replay.tasks_done, ewc.tasks_done],
        "other rank": error_of(lambda: replay.load_state_dict(replay.state_dict() | other_rank)),
        "bare": [
            error_of(lambda: train(GEM(make_model()), make_task(0))),
            error_of(lambda: EWC(make_model()).end_task(make_task(0))),
        ],
        "shard": error_of(lambda: evaluate(replay.model, make_task(0))),
        "alone": error_of(
            lambda: rank or evaluate(replay.model, make_task(0), process_group="alone")
        ),
        "plain": error_of(lambda: learn(Naive(make_model()), [make_task(0)])),
        "part": error_of(lambda: GEM(nn.Sequential(replay.model))),
    }


JOBS = [
    *((three_tasks, name, shard) for name in STRATEGIES for shard in SHARDS),
    (three_tasks, "gem", "uneven", 96),
    *((idle_heads, name) for name in WITH_IDLE_HEADS),
    (gim_training, "lmn"),
    (gim_training, "lstm"),
    *((analytic_gate, shard) for shard in SHARDS),
    *((ignored_labels, name) for name in ("gem", "agem", "replay")),
    (average_then_project,),
    (opposite_labels,),
    (growing_batches,),
    *((moved_to_one_process, name) for name in WITH_IDLE_HEADS),
    *((scored, shard) for shard in SHARDS),
    *((whole_batches, name) for name in WHOLE),
    (misuse,),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return results_of(__file__, 2, tmp_path_factory.mktemp("ranks"))


def assert_equal_one_process(first, second, alone):
    assert same_bits(first, second)
    for name, value in alone.items():
        assert_near(first[name], value, 1e-4)


@pytest.mark.parametrize("shard", SHARDS)
@pytest.mark.parametrize("name", STRATEGIES)
def test_two_processes_equal_one(results, name, shard):
    (first, state), (second, _) = results(three_tasks, name, shard)
    assert list(state["shapes"]) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert_equal_one_process(
        first, second, three_tasks(None, name, shard)[0] if name in DETERMINED else {}
    )


def test_memory_size_is_over_all_ranks_and_uniform(results):
    (first, few), (second, many) = results(three_tasks, "gem", "uneven", 96)
    assert same_bits(first, second)
    assert few["counts"] == many["counts"] == [32, 32, 32]
    held = [
        [sum(g["size"] for g in m["groups"]) for m in state["memories"]] for state in (few, many)
    ]
    assert [a + b for a, b in zip(*held, strict=True)] == [32, 32, 32]
    assert 0 < sum(held[0]) < 15  # It had 15 of the 288 samples.


@pytest.mark.parametrize("name", WITH_IDLE_HEADS)
def test_idle_heads_with_a_static_graph(results, name):
    assert_equal_one_process(*results(idle_heads, name), idle_heads(None, name))


@pytest.mark.parametrize("name", ["gem", "agem", "replay"])
def test_ranks_are_weighted_by_their_labels(results, name):
    assert_equal_one_process(*results(ignored_labels, name), ignored_labels(None, name))


@pytest.mark.parametrize("cell", ["lmn", "lstm"])
def test_gim_equals_one_process(results, cell):
    assert_equal_one_process(*results(gim_training, cell), gim_training(None, cell))


@pytest.mark.parametrize("shard", SHARDS)
def test_analytic_gate_equals_one_process(results, shard):
    assert_equal_one_process(*results(analytic_gate, shard), analytic_gate(None, shard))


@pytest.mark.parametrize("job", [average_then_project, opposite_labels])
def test_gradients_cancel_on_both_ranks(results, job):
    for grad in results(job):
        assert grad.flatten().tolist() == pytest.approx([0, 0], abs=1e-7)


def test_ranks_may_differ_in_their_batch_sizes(results):
    assert same_bits(*results(growing_batches))


@pytest.mark.parametrize("name", WITH_IDLE_HEADS)
def test_a_checkpoint_opens_in_one_process(results, name):
    (first, alone), (second, _) = results(moved_to_one_process, name)
    assert_equal_one_process(first, second, alone)


@pytest.mark.parametrize("shard", SHARDS)
def test_evaluate_scores_the_shards_of_all_ranks(results, shard):
    assert results(scored, shard) == pytest.approx(2 * [scored(None, shard)])


@pytest.mark.parametrize("name", WHOLE)
def test_whole_batches_on_two_ranks_equal_one(results, name):
    assert_equal_one_process(*results(whole_batches, name), whole_batches(None, name))


def test_misuse_is_named_on_every_rank(results):
    healthy, failed = results(misuse)
    assert all("rank 1 failed: TypeError" in message for message in healthy["one fails"])
    assert all(message.startswith("a batch must be") for message in failed["one fails"])
    assert "rank 1 failed: TypeError" in healthy["gate fails"]
    for errors in (healthy, failed):
        assert all("loader yielded no samples" in message for message in errors["all empty"])
        assert errors["tasks done"] == [0, 0]
        assert "save and load one state per rank" in errors["other rank"]
        assert all("has a bare module" in message for message in errors["bare"])
        assert "cannot tell whether its loader is one rank's shard" in errors["shard"]
        assert not errors["plain"] + errors["alone"]
        assert "must wrap the whole model" in errors["part"]


if __name__ == "__main__":
    work(lambda _: JOBS)
