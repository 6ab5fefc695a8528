"""Strategies under `fully_shard` against one process. Each set of processes runs all its jobs."""

import contextlib
import functools
import gc

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_cases
from ranks import error_of, results_of, work
from sharded_cases import (
    DEVICE,
    METHODS,
    adam,
    assert_same_weights,
    batch_of,
    learn,
    loader_of,
    make_model,
    make_samples,
    shard,
    share,
    steps_of,
    weights_of,
)
from strategy_cases import TwoPart
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from fastcl._model.sharding import Sharding
from fastcl.metrics import evaluate
from fastcl.strategies import EWC, GEM, Replay, Strategy

pytestmark = [pytest.mark.deep, pytest.mark.xdist_group("sharded")]

EVERY = [(kind, name) for kind in METHODS for name in METHODS[kind]]
MAIN = "gem", "agem", "replay", "der++", "ewc exact", "si", "lwf", "embedding distance"
WITH_WEIGHTS = "gem staggered", "ewc exact", "si", "lwf", "embedding reference"
SAVED = [*(("perceptron", name) for name in (*MAIN, *WITH_WEIGHTS[::4])), ("llama", "generated")]
VARIANTS = [
    *(("perceptron", name, how) for name in MAIN for how in ("accumulated", "bfloat16")),
    *(("perceptron", name, "sharded late") for name in (*MAIN, *WITH_WEIGHTS[::4])),
    *(("perceptron", name, "by columns") for name in ("gem", "ewc exact", "embedding reference")),
    *(("llama", name, "checkpointed") for name in ("gem", "replay", "ewc", "lwf")),
    *(("llama", name, "lora") for name in ("agem", "ewc", "lwf", "generated")),
    *(("llama", name, "wrapped late") for name in ("ewc", "lwf")),
    ("llama", "generated", "bfloat16"),
]


def three_tasks(rank, kind, name):
    """On two ranks the strategy is built before the model is sharded, and on three after."""
    model, is_first = make_model(kind), rank is not None and dist.get_world_size() == 2
    strategy = METHODS[kind][name](model if is_first else shard(model, rank), seed=0)
    shard(model, rank if is_first else None)
    return learn(strategy, kind, rank)


def variant(rank, kind, name, how):
    model, make, first = make_model(kind), METHODS[kind][name], 0
    options = {}
    if how == "bfloat16":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    elif how == "by columns":
        options["shard_placement_fn"] = lambda p: Shard(1) if p.shape[1:] == (6,) else None
    elif how == "checkpointed":
        model.activation_checkpointing_enable({"use_reentrant": name == "replay"})
    if how in ("lora", "wrapped late"):
        model = transformer_cases.with_lora(model)
    if how.endswith("late"):  # Each rank learns the first task alone, on all of its data.
        strategy, first = make(model, seed=0, process_group="alone"), 1
        for batch in steps_of(kind, 0, None):
            strategy.step(batch, torch.optim.SGD(model.parameters(), 0.1))
        strategy.end_task(loader_of(kind, 0, None))
        for layer in model.base_model.model.model.layers if how == "wrapped late" else ():
            layer.self_attn = (
                layer.self_attn if rank is None else checkpoint_wrapper(layer.self_attn)
            )
        shard(model, rank)
    else:
        shard(model, rank, **options)
        if rank is not None and name == "generated":
            register_fsdp_forward_method(model, "generate")
        strategy = make(model, seed=0)
    if how == "accumulated":
        return accumulating(strategy, kind, rank)
    if how == "bfloat16":  # Adam would turn the rounding of small gradients into whole steps.
        return learn(strategy, kind, rank, optimizer=torch.optim.SGD(model.parameters(), 0.05))
    return learn(strategy, kind, rank, range(first, 3))


def accumulating(strategy, kind, rank):
    """With clipping, the penalty ahead of the loss, and no traffic until the last micro-batch."""
    model, optimizer = strategy.model, adam(strategy.model)
    for task in range(3):
        for _ in range(2):
            optimizer.zero_grad()
            for index, batch in enumerate(steps_of(kind, task, rank)):
                if rank is not None:
                    model.set_requires_gradient_sync(index == 1)
                (
                    (strategy.penalty(batch) + cross_entropy(model(batch[0]), batch[1])) / 2
                ).backward()
            strategy.before_step()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            strategy.after_step()
        strategy.end_task(loader_of(kind, task, rank))
    return weights_of(model)


def weighted_loss(rank, name):
    """Its pieces weigh unequally. That depends on the ranks, so the reference has them too."""

    def loss(logits, batch):
        return cross_entropy(logits, batch[1], logits.new_tensor([1.0, 5, 1, 3]))

    sharded, whole = (make_model("perceptron") for _ in range(2))
    make = functools.partial(METHODS["perceptron"][name], loss=loss, chunk_size=1, seed=0)
    models = shard(sharded, rank), DistributedDataParallel(whole)
    return [[*learn(make(model), "perceptron", rank).values()] for model in models]


def idle_heads(rank, name):
    """Which heads a rank's remembered samples reach is chance."""
    torch.manual_seed(0)
    model = TwoPart()
    for _ in range(3):
        model.heads.add_task(2)
    strategy = METHODS["perceptron"][name](shard(model.to(DEVICE), rank), seed=0)
    for task in range(3):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        batches = [(x, 0 * y + task, y % 2) for x, y in steps_of("perceptron", task, rank)]
        for batch in batches:
            strategy.step(batch, optimizer)
        strategy.end_task(batches)
    return weights_of(model)


def awkward(rank, name):
    """Evaluation leaves whole weights in FSDP's hands, and one remembered sample is infinite."""
    model = shard(make_model("perceptron"), rank, reshard_after_forward=False)
    strategy, optimizer = METHODS["perceptron"][name](model, seed=0), adam(model)
    for task in range(3):
        for batch in steps_of("perceptron", task, rank):
            strategy.step(batch, optimizer)
            evaluate(model, [batch])
            with torch.inference_mode():
                strategy.penalty(batch)
        loader = loader_of("perceptron", task, rank)
        if name == "gem" and task == 0 and loader:
            loader[0][0][0, 0] = torch.inf
        strategy.end_task(loader)
    return weights_of(model)


def fisher(rank, kind, estimate):
    ewc = EWC(shard(make_model(kind), rank), fisher=estimate)
    ewc.end_task(loader_of(kind, 1, rank))
    return ewc.importance


def penalty_value(rank, name):
    strategy = METHODS["perceptron"][name](shard(make_model("perceptron"), rank), seed=0)
    learn(strategy, "perceptron", rank, range(2))
    strategy.step(batch := steps_of("perceptron", 2, rank)[0], adam(strategy.model))
    return strategy.penalty(batch).item()


def state_bytes(rank, name):
    """Those of every tensor that the strategy keeps alive, beyond the model's own."""

    def alive():
        gc.collect()
        tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter)]
        return sum(
            {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
        )

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 4))
    strategy = METHODS["perceptron"][name](shard(model.to(DEVICE), rank), seed=0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for task in range(3):
        batch = batch_of(share(make_samples("perceptron", task), rank))
        strategy.step(batch, optimizer)
        if task < 2:
            strategy.end_task([batch])
    with_state = alive()
    del strategy
    return with_state - alive()


def most_gathered(rank, name):
    """The most whole parameters that are alive at once in the hooks, and the number in all."""
    model, storages, counts = shard(make_model("llama"), rank), [], []
    gather = Sharding._gather

    def counting(*arguments):
        whole = gather(*arguments)
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(whole.untyped_storage()))
        counts.append(sum(not storage.expired() for storage in storages[-200:]))
        return whole

    Sharding._gather = counting
    learn(METHODS["llama"][name](model, chunk_size=1), "llama", rank, range(1, 3))
    Sharding._gather = gather
    return max(counts), len(list(model.parameters()))


def interrupted(rank, kind, name, source=None):
    """Saves in the middle of the third task, or goes on from where `source` has saved."""
    model = shard(make_model(kind), rank)
    strategy, optimizer = METHODS[kind][name](model, seed=0 if source is None else 5), adam(model)
    folder = f"{source or ('one' if rank is None else 'two')}-{kind}-{name}"
    first, second = steps_of(kind, 2, rank)
    if source is None:
        learn(strategy, kind, rank, range(2), optimizer)
        strategy.step(first, optimizer)
        strategy.save_checkpoint(f"{folder}/strategy")
    parts = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if source is None:
        dcp.save(parts, checkpoint_id=folder, no_dist=rank is None)
    else:
        dcp.load(parts, checkpoint_id=folder, no_dist=rank is None)
        set_state_dict(
            model, optimizer, model_state_dict=parts["model"], optim_state_dict=parts["optimizer"]
        )
        strategy.load_checkpoint(f"{folder}/strategy")
    strategy.step(second, optimizer)
    strategy.end_task(loader_of(kind, 2, rank))
    return learn(strategy, kind, rank, [3], optimizer)


def failures(rank, name):
    """A bad loader on one rank, and then a model that fails there in the middle of a pass."""
    model = shard(make_model("perceptron"), rank)
    strategy = METHODS["perceptron"][name](model, seed=0)
    learn(strategy, "perceptron", rank, [0], optimizer := adam(model))
    good = loader_of("perceptron", 1, rank)
    errors = [error_of(lambda: strategy.end_task([None] if rank == 1 else good))]
    with model[1].register_forward_hook(lambda *_: float("sixth") if rank == 1 else None):
        errors.append(error_of(lambda: strategy.end_task(good)))
    return errors, strategy.tasks_done, learn(strategy, "perceptron", rank, [1, 2], optimizer)


def refusals(rank):
    line, grid = (
        init_device_mesh(DEVICE, shape, mesh_dim_names=("a", "b")[: len(shape)])
        for shape in ((2,), (1, 2))
    )
    batch = steps_of("perceptron", 0, rank)[0]

    def first_step(change, method=Replay):
        strategy = method(model := make_model("perceptron"))
        change(model)
        return error_of(lambda: strategy.step(batch, adam(model)))

    class Own(Strategy):
        def penalty(self, batch):
            return torch.cat([p.flatten() for p in self.named_parameters().values()]).norm()

    policy = MixedPrecisionPolicy(torch.float16)
    gem = GEM(shard(make_model("perceptron"), rank))
    ewc = EWC(shard(make_model("perceptron"), rank))
    ewc.end_task([batch])
    ewc.model[0] = fully_shard(nn.Linear(6, 8, device=DEVICE), mesh=line)
    return {
        "has changed its shape": error_of(lambda: ewc.penalty(batch)),
        "FSDP1": first_step(
            lambda m: FullyShardedDataParallel(m, device_id=batch[0].device, use_orig_params=True)
        ),
        "around the strategy's": first_step(lambda m: fully_shard(nn.Sequential(m), mesh=line)),
        "tensor parallelism": first_step(
            lambda m: parallelize_module(m, line, {"0": ColwiseParallel()})
        ),
        "HSDP": first_step(lambda m: fully_shard(m, mesh=grid)),
        "Linear.weight, which fully_shard has left out": first_step(
            lambda m: fully_shard(m[0], mesh=line)
        ),
        "CPUOffloadPolicy": first_step(
            lambda m: shard(m, rank, offload_policy=CPUOffloadPolicy(False))
        ),
        "float16": first_step(lambda m: shard(m, rank, mp_policy=policy)),
        "DeepSpeed": first_step(lambda m: setattr(m[0].weight, "ds_id", 0)),
        "is_shardable": first_step(lambda m: shard(m, rank), Own),
        "use save_checkpoint": error_of(gem.state_dict),
        "move it with save_checkpoint": error_of(lambda: setattr(gem, "model", nn.Linear(1, 1))),
        "is not from save_checkpoint": error_of(lambda: gem.load_checkpoint("nowhere")),
    }


def jobs_for(size):
    sizes = [(state_bytes, name) for name in WITH_WEIGHTS]
    if size in (1, 4):
        return sizes
    jobs = [
        *((three_tasks, *case) for case in EVERY),
        *((fisher, kind, estimate) for kind, estimate in FISHERS),
        *((failures, name) for name in FAILING),
    ]
    if size == 3:
        return jobs + [(interrupted, *case, "two") for case in SAVED]
    return [
        *sizes,
        *jobs,
        *((variant, *case) for case in VARIANTS),
        *((weighted_loss, name) for name in ("gem", "replay")),
        *((awkward, name) for name in ("gem", "lwf", "si")),
        *((idle_heads, name) for name in MAIN),
        *((penalty_value, name) for name in ("ewc exact", "si")),
        *((most_gathered, name) for name in ("gem", "replay")),
        *((interrupted, *case) for case in SAVED),
        *((interrupted, "perceptron", name, by) for name in WITH_WEIGHTS for by in ("one", "two")),
        (refusals,),
    ]


FISHERS = ("perceptron", "exact"), ("perceptron", "empirical"), ("llama", "predicted")
FAILING = "ewc exact", "lwf", "embedding distance"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def on(folder):
    """`on(size)(job, *arguments)` gives each rank's result."""

    @functools.cache
    def results(size):
        if size == 2:
            for name in WITH_WEIGHTS:
                alone_in(folder, "perceptron", name)
        if size == 3:
            results(2)  # It goes on from their checkpoints.
        return results_of(__file__, size, folder, DEVICE == "cuda")

    return results


def alone_in(folder, *arguments):
    with contextlib.chdir(folder), pytest.warns(UserWarning, match="single process"):
        return interrupted(None, *arguments)


@pytest.mark.parametrize(("kind", "name"), EVERY)
@pytest.mark.parametrize("size", [2, 3])
def test_three_tasks_under_adam_equal_one_process(on, size, kind, name):
    alone, plain = (three_tasks(None, kind, method) for method in (name, "naive"))
    assert_same_weights(on(size)(three_tasks, kind, name), alone)
    assert name == "naive" or max((alone[k] - plain[k]).abs().max() for k in alone) > 1e-4


@pytest.mark.parametrize(("kind", "name", "how"), VARIANTS)
def test_variants_equal_one_process(on, kind, name, how):
    tolerance = 2**-9 if how == "bfloat16" else 1e-5  # That type rounds the weights by as much.
    assert_same_weights(on(2)(variant, kind, name, how), variant(None, kind, name, how), tolerance)


@pytest.mark.parametrize("name", ["gem", "replay"])
def test_a_weighted_loss_gives_the_result_of_whole_models(on, name):
    for sharded, whole in on(2)(weighted_loss, name):
        assert_same_weights([sharded], whole)


@pytest.mark.filterwarnings("ignore:a gradient on the memory is not finite")
@pytest.mark.parametrize("name", ["gem", "lwf", "si"])
def test_evaluation_and_overflow_between_steps(on, name):
    assert_same_weights(on(2)(awkward, name), awkward(None, name))


@pytest.mark.parametrize("name", MAIN)
def test_ranks_may_reach_different_heads(on, name):
    assert_same_weights(on(2)(idle_heads, name), idle_heads(None, name))


@pytest.mark.parametrize(("kind", "estimate"), FISHERS)
@pytest.mark.parametrize("size", [2, 3])
def test_the_fisher_is_the_same_sum_of_squares(on, size, kind, estimate):
    parts = on(size)(fisher, kind, estimate)
    whole = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    torch.testing.assert_close(
        whole, fisher(None, kind, estimate), rtol=1e-4, atol=1e-9, check_device=False
    )


@pytest.mark.parametrize("name", ["ewc exact", "si"])
def test_every_rank_reports_the_whole_penalty(on, name):
    assert on(2)(penalty_value, name) == 2 * [pytest.approx(penalty_value(None, name), rel=1e-3)]


@pytest.mark.parametrize("name", WITH_WEIGHTS)
@pytest.mark.parametrize("size", [2, 4])
def test_the_state_on_each_rank_falls_with_their_number(on, size, name):
    (whole,) = on(1)(state_bytes, name)
    assert whole > 4 * 256 * 256
    assert on(size)(state_bytes, name) == size * [pytest.approx(whole / size, rel=0.1)]


@pytest.mark.parametrize("name", ["gem", "replay"])
def test_a_pass_holds_few_whole_parameters(on, name):
    for most, count in on(2)(most_gathered, name):
        assert most <= 3 < count / 5


@pytest.mark.parametrize(("kind", "name"), SAVED)
def test_a_checkpoint_from_two_ranks_goes_on_alike_on_three_and_alone(on, folder, kind, name):
    expected = on(2)(interrupted, kind, name)[0]
    assert_same_weights([alone_in(folder, kind, name, "two")], expected)
    assert_same_weights(on(3)(interrupted, kind, name, "two"), expected)


@pytest.mark.parametrize("name", WITH_WEIGHTS)
def test_two_ranks_go_on_from_one_process_and_exactly_from_themselves(on, name):
    expected = on(2)(interrupted, "perceptron", name)[0]
    assert_same_weights(on(2)(interrupted, "perceptron", name, "one"), expected)
    assert_same_weights(on(2)(interrupted, "perceptron", name, "two"), expected, 0)


@pytest.mark.parametrize("name", FAILING)
@pytest.mark.parametrize("size", [2, 3])
def test_a_failure_on_one_rank_is_raised_on_all_and_changes_nothing(on, size, name):
    for rank, ((loader, model), tasks_done, weights) in enumerate(on(size)(failures, name)):
        assert "a batch must be" in loader
        assert loader.startswith("rank 1 failed") == (rank != 1)
        assert "sixth" in model
        assert tasks_done == 1
        assert_same_weights([weights], three_tasks(None, "perceptron", name))


def test_what_is_unsupported_is_refused_by_name(on):
    for errors in on(2)(refusals):
        assert {cause: error for cause, error in errors.items() if cause not in error} == {}


if __name__ == "__main__":
    work(jobs_for)
