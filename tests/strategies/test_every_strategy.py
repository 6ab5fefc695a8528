"""What must hold for each strategy: it works, resumes, and fails without harm."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import reloaded
from strategy_cases import (
    METHODS,
    ONLINE,
    PENALTIES,
    STRATEGIES,
    learn,
    make_model,
    make_task,
    same_bits,
    train,
)
from torch import nn

from fastcl.metrics import evaluate
from fastcl.strategies import EWC, GEM, SI, EmbeddingRegularization, LwF, Naive


def noisy_model():
    return nn.Sequential(
        nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 4)
    )


def test_naive_step_is_plain_training():
    model, (x, y) = make_model(), make_task(0)[0]
    plain = copy.deepcopy(model)
    (loss,) = train(Naive(model), [(x, y)])
    expected = nn.functional.cross_entropy(plain(x), y)
    expected.backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    assert (loss, loss.requires_grad, loss.ndim) == (expected, False, 0)
    assert same_bits(model, plain)


def accuracies_after_two_tasks(make):
    """Ten classes of noisy prototypes, then the same with permuted features."""
    torch.manual_seed(0)
    y = torch.randint(10, (600,))
    x = torch.randn(10, 24)[y] + torch.randn(600, 24)
    views = (x, x[:, torch.randperm(24)])
    tasks = [list(zip(view[:400].split(20), y[:400].split(20), strict=True)) for view in views]
    model = nn.Sequential(nn.Linear(24, 48), nn.ReLU(), nn.Linear(48, 10))
    strategy = make(model)
    for task in tasks:
        train(strategy, 10 * task, 0.1)
        strategy.end_task(task)
    return [evaluate(model, [(view[400:], y[400:])]) for view in views]


@pytest.mark.parametrize("name", METHODS)
def test_forgets_less_than_naive_and_still_learns(name):
    strength = {"embedding": {"strength": 10}, "ewc": {"strength": 100}}.get(name.split()[0], {})
    old, new = accuracies_after_two_tasks(lambda model: METHODS[name](model, **strength))
    naive_old, naive_new = accuracies_after_two_tasks(Naive)
    assert old >= naive_old + 0.05
    assert old + new > naive_old + naive_new


@pytest.mark.parametrize("name", PENALTIES)
def test_strength_zero_is_plain_training(name):
    def result(make):
        torch.manual_seed(0)
        return learn(make(noisy_model()), [make_task(0), make_task(1)])

    plain = result(Naive)
    assert same_bits(result(lambda model: PENALTIES[name](model, strength=0)), plain)
    assert not same_bits(result(lambda model: PENALTIES[name](model, strength=1)), plain)


@pytest.mark.parametrize("name", [name for name in STRATEGIES if "two-step" not in name])
def test_own_loop_equals_step(name):
    tasks, model = [make_task(0), make_task(1)], make_model()
    expected = learn(STRATEGIES[name](copy.deepcopy(model)), tasks)
    strategy, optimizer = STRATEGIES[name](model), torch.optim.SGD(model.parameters(), 0.1)
    for task in tasks:
        for x, y in task:
            optimizer.zero_grad()
            loss, penalty = nn.functional.cross_entropy(model(x), y), strategy.penalty((x, y))
            assert penalty.ndim == 0
            (loss + penalty).backward()
            strategy.before_step()
            optimizer.step()
            strategy.after_step()
        strategy.end_task(task)
    assert same_bits(model, expected)


@pytest.mark.parametrize("name", STRATEGIES)
def test_hooks_move_no_statistic_mode_or_gradient(name):
    model, task = noisy_model(), make_task(0)
    strategy = STRATEGIES[name](model)
    train(strategy, task)
    model[3].eval()
    buffers, grads = copy.deepcopy([list(model.buffers()), [p.grad for p in model.parameters()]])
    strategy.end_task(task)
    strategy.penalty(task[0])
    assert same_bits([p.grad for p in model.parameters()], grads)
    strategy.before_step()
    assert same_bits(list(model.buffers()), buffers)
    assert [module.training for module in model] == [True, True, True, False, True]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model)


@pytest.mark.parametrize("name", STRATEGIES)
def test_overflow_skips_the_step_and_leaves_the_state_sound(name):
    def result(scale, overflows):
        torch.manual_seed(0)
        model, task = make_model(), make_task(1)
        strategy, optimizer = STRATEGIES[name](model), torch.optim.SGD(model.parameters(), 0.1)
        learn(strategy, [make_task(0)])
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        for index, (x, y) in enumerate(task):
            optimizer.zero_grad()
            before = copy.deepcopy(model)
            scaler.scale(
                nn.functional.cross_entropy(model(x), y) + strategy.penalty((x, y))
            ).backward()
            if overflows and index == 1:
                model[0].weight.grad[0, 0] = torch.inf
            scaler.unscale_(optimizer)
            strategy.before_step()
            scaler.step(optimizer)
            scaler.update()
            strategy.after_step()
            assert same_bits(model, before) == (overflows and index == 1)
        strategy.end_task(task)
        return learn(strategy, [make_task(0)])

    assert same_bits(result(65536.0, False), result(1.0, False))
    assert all(parameter.isfinite().all() for parameter in result(65536.0, True).parameters())


def finish(strategy, tasks):
    """From the middle of the second task to the end of a third."""
    torch.manual_seed(5)
    train(strategy, tasks[1][1:])
    strategy.end_task(tasks[1])
    return learn(strategy, tasks[:1]).state_dict(), strategy.state_dict()


def resume_all(folder):
    folder, results = Path(folder), {}
    for name, (model_state, state, tasks) in torch.load(
        folder / "in.pt", weights_only=True
    ).items():
        strategy = STRATEGIES[name](noisy_model(), seed=99)
        strategy.model.load_state_dict(model_state)
        strategy.load_state_dict(state)
        results[name] = finish(strategy, tasks)
    torch.save(results, folder / "out.pt")


def test_resumes_mid_task_in_a_new_process_to_the_same_bits(tmp_path):
    saved, unbroken, tasks = {}, {}, [make_task(0), make_task(1)]
    for name, make in STRATEGIES.items():
        strategy = make(noisy_model())
        learn(strategy, tasks[:1])
        train(strategy, tasks[1][:1])
        # Written only after training has gone on, which must not have reached into the state.
        saved[name] = copy.deepcopy(strategy.model.state_dict()), strategy.state_dict(), tasks
        unbroken[name] = finish(strategy, tasks)
    torch.save(saved, tmp_path / "in.pt")

    code = "import runpy, sys; runpy.run_path(sys.argv[1])['resume_all'](sys.argv[2])"
    command = [sys.executable, "-c", code, __file__, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    resumed = torch.load(tmp_path / "out.pt", weights_only=True)
    assert [name for name in STRATEGIES if not same_bits(resumed[name], unbroken[name])] == []


def broken_loader():
    raise OSError("the disk is gone")
    yield


@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("si", *ONLINE)])
def test_failed_end_task_changes_nothing(name):
    strategy, task = STRATEGIES[name](make_model()), make_task(1)
    learn(strategy, [make_task(0)])
    before = reloaded(strategy.state_dict())
    with pytest.raises(ValueError, match="loader yielded no samples; pass the task's data"):
        strategy.end_task([])
    with pytest.raises(OSError, match="disk"):
        strategy.end_task(broken_loader())
    if name != "lwf":  # It reads one batch.
        with pytest.raises(TypeError, match="a batch must be"):
            strategy.end_task([*task, None])
    assert same_bits(strategy.state_dict(), before)


@pytest.mark.parametrize("name", STRATEGIES)
def test_failed_load_changes_nothing(name):
    strategy, other = STRATEGIES[name](make_model()), STRATEGIES[name](make_model())
    learn(strategy, [make_task(0)])
    learn(other, [make_task(0), make_task(1)])
    before, state = reloaded(strategy.state_dict()), other.state_dict()
    refusals = [
        (STRATEGIES[name](nn.Linear(2, 2)).state_dict(), "another model: weight"),
        ((GEM if name == "naive" else Naive)(make_model()).state_dict(), "state is from .*, not"),
        (state | {"format": 99}, "format 99"),
        (make_model().state_dict(), "must come from a strategy"),
        *(({k: v for k, v in state.items() if k != key}, "state") for key in state),
        *((state | {key: "damaged"}, "state") for key in state),
    ]
    for bad, message in refusals:
        with pytest.raises(ValueError, match=message):
            strategy.load_state_dict(bad)
        assert same_bits(strategy.state_dict(), before)


@pytest.mark.parametrize("name", ["gem", "agem", "si"])
def test_step_without_gradients_says_what_to_do(name):
    strategy = STRATEGIES[name](make_model())
    learn(strategy, [make_task(0)]).zero_grad()
    with pytest.raises(RuntimeError, match=r"call backward\(\) before"):
        strategy.before_step()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda _: Naive(None), "model must be an nn.Module"),
        (lambda model: GEM(model, memory_size=0), "memory_size must be at least 1"),
        (lambda model: GEM(model, margin=-1), "margin must be finite and at least 0"),
        (lambda model: EWC(model, fisher="true"), "fisher must be one of exact"),
        (lambda model: EWC(model, decay=2), r"decay must be in 0\.\.1"),
        (lambda model: SI(model, damping=0), "damping must be above 0"),
        (lambda model: LwF(model, strength=-1), "strength must be finite and at least 0"),
        (lambda model: EmbeddingRegularization(model, sampling="x"), "sampling must be one of"),
        (lambda model: train(Naive(model), [{"x": 1}]), "pass forward="),
        (lambda model: train(Naive(model, loss=lambda out, _: out), make_task(0)), "mean"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        misuse(make_model())
