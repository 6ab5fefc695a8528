"""Every strategy on every awkward model: it equals a brute force, or it names its cause."""

import copy
from functools import partial

import pytest
import torch
from awkward_cases import CASES, SIZE, GraphBatch, rows_of
from helpers import assert_near, reloaded
from strategy_cases import same_bits
from torch.nn.functional import cosine_similarity

from fastcl.strategies import (
    AGEM,
    EWC,
    GEM,
    SI,
    DERPlusPlus,
    EmbeddingRegularization,
    GeneratedReplay,
    LwF,
    Naive,
    OnlineReplay,
    Replay,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
every_case = pytest.mark.parametrize("name", CASES)
UNCUT = "detector", "graphs", "graph object", "contrastive", "ctc", "packed sequence"
NO_SINGLES = dict.fromkeys(UNCUT, "needs single samples")
NO_LOGITS = {"detector": "needs forward to return logits"}
REFUSALS = {
    "ewc": NO_SINGLES,
    "embedding": NO_SINGLES | {"torchscript": "TorchScript"},
    "lwf": NO_LOGITS,
    "der++": NO_LOGITS,
}


class Problem:
    """A model, two old batches and a new one. Every brute force works on copies."""

    def __init__(self, name):
        torch.manual_seed(0)
        self.name, self.case = name, CASES[name]
        self.model = self.case.make_model().train()
        *self.old, self.new = (self.case.make_batch() for _ in range(3))
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]

    def strategy(self, method, **options):
        return method(self.model, seed=0, **self.case.options, **options)

    def apart(self, function, batch):
        """`function(model, batch)`, with no trace on either."""
        state = vars(self.model).get("state")
        result = function(self.model, copy.deepcopy(batch))
        if "state" in vars(self.model):
            self.model.state = state
        return result

    def old_loss(self):
        return sum(self.apart(self.case.loss, batch) for batch in self.old) / len(self.old)

    def logits(self, batch):
        return self.apart(self.case.logits, batch)

    def gradient(self, loss):
        return flat(torch.autograd.grad(loss, self.weights, materialize_grads=True))

    @torch.no_grad()
    def disturb(self):
        for weight in self.weights:
            weight += 0.1 * torch.randn_like(weight)

    def is_refused(self, method, call):
        if (cause := REFUSALS[method].get(self.name)) is None:
            call()
            return False
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
        return True


def flat(tensors):
    real = (torch.view_as_real(v.resolve_conj()) if v.is_complex() else v for v in tensors)
    return torch.cat([values.detach().flatten() for values in real])


@every_case
def test_naive_is_plain_training(name):
    def trained(with_strategy):
        problem, passes = Problem(name), []
        model, naive = problem.model, problem.strategy(Naive)
        if name != "torchscript":  # It takes no hook.
            model.register_forward_pre_hook(lambda *_: passes.append(1))
        optimizer = torch.optim.AdamW(problem.weights, 0.01)
        for batch in [*problem.old, problem.new]:
            if with_strategy:
                naive.step(batch, optimizer)
                naive.end_task([batch])
            else:
                optimizer.zero_grad()
                problem.case.loss(model, batch).backward()
                optimizer.step()
        return model.state_dict(), len(passes)

    assert same_bits(trained(True), trained(False))


@every_case
def test_replay(name):
    problem = Problem(name)
    replay, resumed = (problem.strategy(Replay, chunk_size=3) for _ in range(2))
    replay.end_task(problem.old)
    assert replay.memory_counts == [2 * SIZE]
    assert (replay.batch_format.sample_dims == "none") == problem.case.is_kept_whole
    with torch.serialization.safe_globals([GraphBatch]):
        resumed.load_state_dict(reloaded(replay.state_dict()))
    for strategy in (replay, replay, resumed):
        penalty = strategy.penalty(problem.new)
        assert_near(problem.gradient(penalty), problem.gradient(problem.old_loss()), 1e-4)


@every_case
@pytest.mark.parametrize("method", [partial(GEM, margin=0), AGEM], ids=["gem", "agem"])
def test_projection(name, method):
    problem = Problem(name)
    strategy = problem.strategy(method)
    strategy.end_task(problem.old)
    row = problem.gradient(problem.old_loss())
    for _ in range(2):
        problem.model.zero_grad()
        (0.1 * problem.apart(problem.case.loss, problem.new) - problem.old_loss()).backward()
        grad = flat(torch.zeros_like(w) if w.grad is None else w.grad for w in problem.weights)
        assert grad @ row < 0
        strategy.before_step()
        found = flat(torch.zeros_like(w) if w.grad is None else w.grad for w in problem.weights)
        assert_near(found, grad - (grad @ row) / (row @ row) * row, 1e-3)
        strategy.after_step()


def streamed(problem, strategy):
    """Returns what the model gave for each batch as it entered the memory."""
    outputs = []
    for batch in problem.old:
        strategy.step(copy.deepcopy(batch), torch.optim.SGD(problem.weights, 0))
        outputs.append(problem.logits(batch))
        vars(problem.model).pop("state", None)
    return outputs


@every_case
def test_online_replay(name):
    problem = Problem(name)
    streamed(problem, online := problem.strategy(OnlineReplay))
    assert len(online.memory) == 2 * SIZE
    penalty = online.penalty(problem.new)
    assert_near(problem.gradient(penalty), problem.gradient(problem.old_loss()), 1e-4)


@every_case
def test_dark_replay(name):
    problem = Problem(name)
    der = problem.strategy(DERPlusPlus, alpha=1, beta=1)
    entered = []
    if problem.is_refused("der++", lambda: entered.extend(streamed(problem, der))):
        return
    then = torch.stack(entered).detach()
    problem.disturb()
    now = torch.stack([problem.logits(batch) for batch in problem.old])
    assert_near(der.penalty(problem.new), (now - then).square().mean() + problem.old_loss(), 1e-4)


@every_case
def test_ewc(name):
    problem = Problem(name)
    ewc = problem.strategy(EWC, strength=2, fisher="empirical")
    if problem.is_refused("ewc", lambda: ewc.end_task(problem.old)):
        return
    singles = [row for batch in problem.old for row in rows_of(batch)]
    grads = [problem.gradient(problem.apart(problem.case.loss, row)) for row in singles]
    fisher, anchor = torch.stack(grads).square().mean(0), flat(problem.weights)
    problem.disturb()
    pull = problem.gradient(ewc.penalty(problem.new))
    assert_near(pull, 2 * fisher * (flat(problem.weights) - anchor), 1e-3)


@every_case
def test_si(name):
    problem = Problem(name)
    si, start = problem.strategy(SI), flat(problem.weights)
    grad = problem.gradient(problem.apart(problem.case.loss, problem.new))
    si.step(problem.new, torch.optim.SGD(problem.weights, 0.01))
    si.end_task([])
    anchor = flat(problem.weights)
    importance = -grad * (anchor - start) / ((anchor - start) ** 2 + 0.1)
    problem.disturb()
    assert_near(si.penalty(None), importance @ (flat(problem.weights) - anchor).square(), 1e-3)


@every_case
def test_lwf(name):
    problem = Problem(name)
    lwf = problem.strategy(LwF, temperature=1)
    if problem.is_refused("lwf", lambda: lwf.end_task(problem.old)):
        return
    then = problem.logits(problem.new).detach().log_softmax(-1)
    problem.disturb()
    now = problem.logits(problem.new).log_softmax(-1)
    assert_near(lwf.penalty(problem.new), (then.exp() * (then - now)).sum(-1).mean(), 1e-3)


@every_case
def test_embedding_regularization(name):
    problem = Problem(name)
    strategy = problem.strategy(EmbeddingRegularization, sample_size=10**6)
    if problem.is_refused("embedding", lambda: strategy.end_task(problem.old)):
        return
    seen = []
    for layer in problem.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))

    def embeddings():
        return torch.cat([(problem.logits(batch), seen[-1])[1] for batch in problem.old]).flatten(1)

    then = embeddings()
    problem.disturb()
    assert_near(strategy.penalty(None), 1 - cosine_similarity(embeddings(), then).mean(), 1e-2)


@every_case
def test_generated_replay_needs_a_language_model(name):
    with pytest.raises(TypeError, match="needs a Hugging Face model that generates text"):
        GeneratedReplay(Problem(name).model)


@pytest.mark.parametrize("method", [Replay, GEM, LwF, OnlineReplay, DERPlusPlus])
def test_a_carried_state_is_that_of_the_users_own_passes(method):
    problem = Problem("carried state")
    strategy, x = problem.strategy(method), problem.new[0]
    streamed(problem, strategy)
    strategy.end_task(problem.old)
    assert problem.model.state is None
    for _ in range(2):
        strategy.step(problem.new, torch.optim.SGD(problem.weights, 0))
    assert_near(problem.model.state, problem.model.rnn(torch.cat([x, x], 1))[1])


@pytest.mark.parametrize("method", [Replay, LwF])
def test_packed_weights_are_never_copied(method):
    problem, seen = Problem("packed weights"), set()
    layer = problem.model[0]
    layer.register_forward_pre_hook(lambda *_: seen.add(layer.qweight.data_ptr()))
    (strategy := problem.strategy(method)).end_task(problem.old)
    strategy.penalty(problem.new)
    assert seen == {layer.qweight.data_ptr()}


def test_a_model_that_rescales_its_input_is_distilled_on_the_batch_as_it_came():
    problem = Problem("input in place")
    (lwf := problem.strategy(LwF)).end_task(problem.old)
    problem.disturb()
    expected = problem.apart(problem.case.loss, problem.new) + lwf.penalty(problem.new)
    assert_near(lwf.step(problem.new, torch.optim.SGD(problem.weights, 0)), expected)


def test_whole_batches_count_for_their_samples():
    problem = Problem("graphs")
    batches = [problem.case.make_batch() for _ in range(20)]
    replay = problem.strategy(Replay, memory_size=22)
    replay.end_task(batches)
    assert (replay.memory_counts, replay.draw(5).size) == ([20], 8)
    tiny = problem.strategy(Replay, memory_size=1)
    tiny.end_task(batches)
    assert tiny.memory_counts == [SIZE]
    online = problem.strategy(OnlineReplay, capacity=22)
    for batch in batches:
        online.step(batch, torch.optim.SGD(problem.weights, 0))
    assert (len(online.memory), online.memory.seen, online.memory.draw(5).size) == (20, 80, 8)


def test_a_state_that_holds_an_object_says_how_to_open_it():
    problem = Problem("graph object")
    (replay := problem.strategy(Replay)).end_task(problem.old)
    with pytest.warns(RuntimeWarning, match=r"GraphBatch.*add_safe_globals"):
        replay.state_dict()


def test_whole_batches_can_be_asked_for():
    problem, sizes = Problem("complex"), []
    problem.model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    (replay := problem.strategy(Replay, batch_dim="none", chunk_size=1)).end_task(problem.old)
    replay.penalty(None)
    assert sizes == [SIZE, SIZE]
    with pytest.raises(ValueError, match=r'EWC needs single samples.*batch_dim is "none"'):
        problem.strategy(EWC, batch_dim="none").end_task(problem.old)
    with pytest.raises(ValueError, match="collate= joins single samples"):
        problem.strategy(Replay, batch_dim="none", collate=list).end_task(problem.old)
