"""What a strategy written outside the package can count on."""

import copy

import pytest
import torch
from helpers import assert_near, reloaded
from outside_methods import Balanced, Buffered
from strategy_cases import learn, make_model, make_task, same_bits, train
from torch.nn.functional import cross_entropy

from fastcl.strategies import EWC, Replay, Strategy


class Other(Buffered):
    pass


class Logged(EWC):
    pass


def trained(method):
    strategy = method(make_model())
    learn(strategy, [make_task(0)])
    return strategy


def test_it_resumes_to_the_same_bits():
    strategy, tasks = trained(Buffered), [make_task(1), make_task(0)]
    train(strategy, tasks[0])
    resumed, state = Buffered(copy.deepcopy(strategy.model), seed=7), strategy.state_dict()
    resumed.generator.manual_seed(1)
    expected = learn(strategy, tasks)  # This must not reach into the state.
    resumed.load_state_dict(reloaded(state))
    assert state["strategy"] == "Buffered"
    assert same_bits(learn(resumed, tasks), expected)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (Buffered, Other),
        (Other, Buffered),
        (Buffered, Strategy),
        (Strategy, Buffered),
        (Balanced, Replay),
    ],
)
def test_state_of_another_class_is_refused(source, target):
    with pytest.raises(ValueError, match=f"state is from {source.__name__}"):
        target(make_model()).load_state_dict(trained(source).state_dict())


@pytest.mark.parametrize(("source", "target"), [(EWC, Logged), (Logged, EWC)])
def test_a_plain_subclass_shares_state_with_its_base(source, target):
    first, second = trained(source), target(make_model())
    second.load_state_dict(first.state_dict())
    assert same_bits(second.importance, first.importance)


@pytest.mark.parametrize("base", [Strategy, EWC])
def test_a_buffer_that_nothing_saves_is_named(base):
    class Forgetful(base):
        def end_task(self, loader):
            super().end_task(loader)
            self.buffer, self.rate, self.head = list(loader), 0.1, self.model[2]

    with pytest.warns(RuntimeWarning, match="Forgetful leaves out buffer, so a resumed run"):
        state = trained(Forgetful).state_dict()
    with pytest.warns(RuntimeWarning, match="leaves out buffer"):
        Forgetful(make_model()).load_state_dict(reloaded(state))


def test_a_failed_task_or_load_changes_nothing():
    class Fussy(Buffered, EWC):
        def remember_task(self, loader):
            super().remember_task(loader)
            if self.tasks_done:
                raise OSError("the disk is gone")

    strategy = Fussy(make_model())
    strategy.end_task(iter(make_task(0)))
    before = strategy.state_dict()
    assert len(strategy.buffer) == 3
    with pytest.raises(OSError, match="disk"):
        strategy.end_task(make_task(1))
    with pytest.raises(ValueError, match="damaged"):
        strategy.load_state_dict(before | {"extra": {"buffer": []}, "anchor": None})
    assert same_bits(strategy.state_dict(), before)


def test_state_that_could_not_be_loaded_is_refused_when_saved():
    strategy = Buffered(make_model())
    strategy.buffer = [object()]
    with pytest.raises(TypeError, match=r"get_extra_state must give tensors.*got object"):
        strategy.state_dict()


def test_an_episodic_memory_draws_from_one_task_or_all():
    strategy, tasks = Balanced(make_model()), [make_task(0, 5), make_task(1, 9)]
    for task in tasks:
        strategy.end_task(task)
    x, y = map(torch.cat, zip(*tasks[0], *tasks[1], strict=True))
    assert_near(strategy.draw(99).mean_loss(), cross_entropy(strategy.model(x), y))
    assert_near(strategy.draw(99, 1).mean_loss(), cross_entropy(strategy.model(x[5:]), y[5:]))
    with pytest.raises(ValueError, match=r"task must be in 0\.\.1"):
        strategy.draw(1, 2)
