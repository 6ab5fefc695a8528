import copy
import io

import pytest
import torch
from helpers import assert_same_weights
from strategy_cases import METHODS, STRATEGIES, learn, make_model, make_task, train
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fastcl._model.batches import leaves, map_leaves
from fastcl._model.gradients import FlatLayout
from fastcl.metrics import evaluate
from fastcl.nn import TaskMask
from fastcl.strategies import EWC, SI, BatchFormat

LOOSE = 1e-3


def to(device, value):
    return map_leaves(lambda v: v.to(device) if isinstance(v, torch.Tensor) else v, value)


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def twins(name, device, model=None, **options):
    """One strategy on the CPU, and its like on the device."""
    model = model or make_model()
    models = model, copy.deepcopy(model).to(device)
    return [STRATEGIES[name](own, seed=0, **options) for own in models]


def own_loss(logits, batch):
    counts = batch[-1] >= 0
    return (cross_entropy(logits, batch[-1], reduction="none") * counts).sum() / counts.sum()


@pytest.mark.parametrize("name", STRATEGIES)
def test_equals_the_cpu_across_a_checkpoint(device, name):
    """The memory is first on the device, then on the CPU, where the checkpoint opens."""
    expected, strategy = twins(name, device)
    tasks = [make_task(index % 2, 32) for index in range(4)]
    learn(expected, tasks)
    learn(strategy, to(device, tasks[:2]))
    resumed = STRATEGIES[name](strategy.model)
    resumed.load_state_dict(saved(strategy.state_dict()))
    for task in tasks[2:]:
        train(resumed, to(device, task))
        resumed.end_task(task)
    assert_same_weights(resumed.model, expected.model, LOOSE)


@pytest.mark.parametrize("name", STRATEGIES)
def test_under_a_default_device(request, device, name):
    tasks = [make_task(index % 2, 16) for index in range(3)]
    expected, strategy = twins(name, device)
    learn(expected, tasks)
    request.getfixturevalue("as_default")
    strategy = STRATEGIES[name](strategy.model, seed=0)
    learn(strategy, to(device, tasks))
    strategy.load_state_dict(strategy.state_dict())
    assert_same_weights(strategy.model, expected.model, LOOSE)


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames, self.head = nn.Linear(3, 8), nn.Linear(8, 4)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        states = packed._replace(data=self.frames(packed.data).tanh())
        return self.head(pad_packed_sequence(states, batch_first=True)[0].sum(1))


@pytest.mark.parametrize("is_loader_on_cpu", [False, True])
@pytest.mark.parametrize(
    "name", ["replay", "gem", "ewc empirical", "lwf", "embedding reference", "der++"]
)
def test_lengths_stay_on_the_cpu(device, name, is_loader_on_cpu):
    expected, strategy = twins(name, device, Packing())
    for _ in range(2):
        x, lengths, y = torch.randn(6, 5, 3), torch.randint(1, 6, (6,)), torch.randint(4, (6,))
        placed = x.to(device), lengths, y.to(device)
        learn(expected, [[(x, lengths, y)] * 2])
        train(strategy, [placed] * 2)
        strategy.end_task([(x, lengths, y) if is_loader_on_cpu else placed] * 2)
    assert_same_weights(strategy.model, expected.model, LOOSE)
    assert evaluate(strategy.model, [(x, lengths, y)]) == evaluate(
        expected.model, [(x, lengths, y)]
    )


@pytest.mark.parametrize("on_cpu", [None, [1]])
def test_lengths_beside_time_major_sequences(device, on_cpu):
    def forward(model, batch):
        return model(batch[0].transpose(0, 1), batch[1])

    options = {"forward": forward, "batch_format": BatchFormat(on_cpu=on_cpu)}
    strategy = STRATEGIES["replay"](Packing().to(device), **options)
    strategy.end_task([(torch.randn(5, 6, 3), torch.randint(1, 6, (6,)), torch.randint(4, (6,)))])
    assert strategy.batch_format == BatchFormat({0: 1, 1: 0, 2: 0}, on_cpu=[1])


@pytest.mark.parametrize("loss", [None, own_loss])
@pytest.mark.parametrize("name", ["replay", "gem", "agem"])
def test_a_memory_with_no_label_adds_nothing(device, name, loss):
    expected, strategy = twins(name, device, loss=loss)
    unlabelled, task = [(torch.randn(8, 6), torch.full((8,), -100))], make_task(1, 16)
    strategy.end_task(to(device, unlabelled))
    train(strategy, to(device, task))
    train(expected, task)
    assert_same_weights(strategy.model, expected.model, LOOSE)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 5), nn.Linear(5, 4)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.embedding(input_ids).tanh())
        return {"logits": logits, "loss": cross_entropy(logits.mT, labels)}


@pytest.mark.parametrize("name", ["replay", "gem", "ewc sampled", "lwf", "embedding reference"])
def test_ragged_mappings(device, name):
    expected, strategy = twins(name, device, Tagger())
    for _ in range(2):
        tokens = [torch.randint(9, (3, length)) for length in (2, 5)]
        task = [{"input_ids": ids, "attention_mask": ids >= 0, "labels": ids % 4} for ids in tokens]
        learn(expected, [task])
        train(strategy, to(device, task))
        strategy.end_task(task)
    assert_same_weights(strategy.model, expected.model, LOOSE)


class Masked(nn.Module):
    """With layers that never run, and so have no gradient."""

    def __init__(self):
        super().__init__()
        self.idle, self.body, self.mask = make_model(), make_model(), TaskMask([[0, 1], [2, 3]])

    def forward(self, x, task):
        return self.mask(self.body(x), task)


@pytest.mark.parametrize("kind", ["plain", "memory on the cpu", "own loss", "idle layers"])
@pytest.mark.parametrize("name", STRATEGIES)
def test_a_step_waits_at_most_once(device, waits, name, kind):
    tasks = [make_task(index % 2, 16) for index in range(4)]
    if kind == "idle layers":
        tasks = [[(x, y // 2, y) for x, y in task] for task in tasks]
    model = (Masked() if kind == "idle layers" else make_model()).to(device)
    strategy = STRATEGIES[name](model, loss=own_loss if kind == "own loss" else None)
    for task in tasks[:-1]:
        train(strategy, to(device, task))
        strategy.end_task(task if kind == "memory on the cpu" else to(device, task))
    (batch,) = to(device, tasks[-1])
    if kind == "own loss":  # Weighing several pieces takes waits, so the batch must hold a draw.
        batch = [torch.cat([part, part]) for part in batch]
    train(strategy, [batch])
    with waits() as places:
        train(strategy, [batch] * 3)
    assert len(places) <= 3, places


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["ewc", "si", "gem's copies"])
def test_launches_do_not_grow_with_the_parameters(request, name, dtype):
    if not request.config.getoption("simulate"):
        pytest.skip("only the simulated device counts launches")
    from simulated_device import launches_of, posing_as

    def count(layers, device):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))).to(device, dtype)
        batch, parameters = (
            (torch.randn(8, 4).to(device, dtype), torch.arange(8).to(device) % 4),
            [*model.parameters()],
        )
        strategy = (EWC if name == "ewc" else SI)(model)
        learn(strategy, [[batch]])
        train(strategy, [batch])
        layout = FlatLayout(parameters)
        calls = {
            "ewc": lambda: torch.autograd.grad(
                strategy.penalty(batch), parameters, allow_unused=True
            ),
            "si": lambda: (strategy.penalty(batch), strategy.before_step(), strategy.after_step()),
            "gem's copies": lambda: layout.assign(layout.current()),
        }
        return launches_of(calls[name])

    with posing_as("cuda without kernels") as device:
        assert 0 < count(2, device) == count(8, device)


@pytest.mark.parametrize("name", METHODS)
def test_end_task_leaves_the_devices_random_state(device, name):
    def shuffled():
        x, y = to(device, make_task(0, 16)[0])
        order = torch.randperm(16, device=device)
        yield x[order], y[order]

    strategy, module = twins(name, device)[1], torch.get_device_module(device)
    train(strategy, list(shuffled()))
    before = module.get_rng_state(device)
    strategy.end_task(shuffled())
    assert torch.equal(module.get_rng_state(device), before)


def test_a_lightning_checkpoint_gathers_no_tensor_of_the_device(device):
    pytest.importorskip("lightning")
    from fastcl.lightning import StrategyCallback

    strategy = twins("embedding distance", device)[1]
    learn(strategy, to(device, [make_task(0, 16)]))
    for state, is_on_cpu in ((strategy, False), (StrategyCallback(strategy), True)):
        tensors = [leaf for _, leaf in leaves(state.state_dict()) if torch.is_tensor(leaf)]
        assert all(tensor.is_cpu for tensor in tensors) == is_on_cpu
