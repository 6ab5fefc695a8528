"""A strategy's own passes agree with the user's, whatever the model and the loop do."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.utils.checkpoint
from helpers import assert_same_weights, reloaded
from strategy_cases import (
    METHODS,
    STRATEGIES,
    grown,
    learn,
    make_model,
    make_task,
    same_bits,
    train,
)
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from fastcl._model.passes import extra_pass
from fastcl.strategies import (
    GEM,
    SI,
    DERPlusPlus,
    EmbeddingRegularization,
    LwF,
    OnlineReplay,
    Replay,
)

every_method = pytest.mark.parametrize("name", METHODS)


@every_method
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_changes_no_weight(name, is_reentrant):
    def result(forward):
        torch.manual_seed(0)
        # With this momentum, the user's own recomputation leaves the statistics as they were.
        block = nn.Linear(6, 8), nn.BatchNorm1d(8, momentum=1), nn.Dropout(0.3), nn.Tanh()
        model = nn.Sequential(nn.Sequential(*block), nn.Linear(8, 4))
        block[0].bias = None  # Before BatchNorm it has no gradient but rounding.
        return learn(METHODS[name](model, forward=forward), [make_task(0), make_task(1)])

    def checkpointed(model, batch):
        x = batch[0].clone().requires_grad_()
        return model[1](checkpoint(model[0], x, use_reentrant=is_reentrant))

    assert_same_weights(result(checkpointed), result(lambda model, batch: model(batch[0])))


@pytest.mark.parametrize(
    "name", ["replay", "gem", "ewc exact", "lwf", "der++", "embedding uniform"]
)
@pytest.mark.parametrize("options", [None, {"use_reentrant": True}])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`:FutureWarning")
def test_hugging_face_checkpointing(name, options):
    from transformers import BertConfig, BertForSequenceClassification

    def result(is_checkpointed):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
        model = BertForSequenceClassification(
            BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
        )
        if is_checkpointed:
            model.gradient_checkpointing_enable(options)
        tasks = [2 * [(torch.randint(9, (4, 5)), torch.full((4,), label))] for label in (0, 1)]
        learn(METHODS[name](model, forward=lambda m, b: m(b[0]).logits), tasks)
        return torch.nn.utils.parameters_to_vector(model.parameters())

    torch.testing.assert_close(result(True), result(False))


def test_another_threads_checkpoints_are_left_alone():
    def own_node():
        x = torch.ones(1, requires_grad=True)
        return type(checkpoint(torch.sin, x, use_reentrant=True).grad_fn).__name__

    with extra_pass(make_model()), ThreadPoolExecutor() as pool:
        assert (own_node(), pool.submit(own_node).result()) == (
            "SinBackward0",
            "CheckpointFunctionBackward",
        )
    assert own_node() == "CheckpointFunctionBackward"


@pytest.mark.parametrize("method", [LwF, EmbeddingRegularization])
def test_a_transformers_fast_path_gives_no_penalty_at_unchanged_weights(method):
    def forward(model, batch):
        return model[2](model[1](model[0](batch[0]), src_key_padding_mask=batch[0] == 0)).mT

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    tokens = torch.tensor([[3, 1, 2, 2], [1, 0, 0, 0]])
    strategy = method(nn.Sequential(nn.Embedding(4, 4), encoder, nn.Linear(4, 4)), forward=forward)
    strategy.end_task([(tokens, tokens)])
    assert strategy.penalty((tokens, tokens)).abs() < 1e-6
    assert torch.backends.mha.get_fastpath_enabled()


@every_method
def test_a_tied_embedding_that_rescales_its_rows(name):
    model = nn.Sequential(nn.EmbeddingBag(6, 4, max_norm=0.5), nn.Linear(4, 6))
    model[1].weight = weight = model[0].weight
    strategy, tokens = METHODS[name](model), torch.arange(6).view(3, 2)
    learn(strategy, [[(tokens, torch.tensor(y))] for y in ([0, 1, 2], [3, 4, 5])])
    weight.data *= 9
    before = weight.clone()
    strategy.penalty((tokens, torch.arange(3)))
    assert model[0].weight is model[1].weight is weight
    assert torch.equal(weight, before)


@every_method
def test_inference_mode_spoils_no_later_step(name):
    def result(context):
        torch.manual_seed(0)
        strategy = METHODS[name](make_model())
        for task in (make_task(0), make_task(1)):
            train(strategy, task)
            with context():
                strategy.end_task([(x + 0, y + 0) for x, y in task])
                strategy.load_state_dict(reloaded(strategy.state_dict()))
                strategy.penalty(task[0])
        return learn(strategy, [make_task(0)])

    assert same_bits(result(torch.inference_mode), result(torch.no_grad))


@pytest.mark.parametrize("name", STRATEGIES)
def test_lbfgs_lowers_the_loss(name):
    model, (x, y) = make_model(), make_task(1)[0]
    strategy = STRATEGIES[name](model)
    learn(strategy, [make_task(0)])
    before = cross_entropy(model(x), y)
    strategy.step((x, y), torch.optim.LBFGS(model.parameters(), 0.5, max_iter=5))
    assert cross_entropy(model(x), y) < before


class Lookahead(torch.optim.SGD):
    """As sharpness-aware methods do, it takes its gradient somewhere else."""

    def step(self, closure=None):
        assert closure is not None, "this optimizer requires a closure"
        start = [p.detach().clone() for p in self.param_groups[0]["params"]]
        super().step()
        closure()
        for parameter, value in zip(self.param_groups[0]["params"], start, strict=True):
            parameter.data = value
        super().step()


def test_a_closure_repeats_the_same_step():
    model, task, passes = make_model(), make_task(0), []
    replay, online, si = Replay(model, sample_size=3), OnlineReplay(model), SI(model)
    replay.end_task(task)
    hook = model.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0]))
    replay.step(task[0], Lookahead(model.parameters(), 0.1))
    assert same_bits(passes[:2], passes[2:])
    hook.remove()
    online.step(task[0], Lookahead(model.parameters(), 0.1))
    assert online.memory.seen == 16

    start = copy.deepcopy(model)
    cross_entropy(start(task[0][0]), task[0][1]).backward(
        inputs=[bias := start[2].bias.requires_grad_()]
    )
    si.step(task[0], Lookahead(model.parameters(), 0.1))
    torch.testing.assert_close(
        si.state_dict()["path"]["2.bias"], bias.grad * (bias - model[2].bias)
    )


class HalvesOnly(nn.Linear):
    """As FlashAttention does, it refuses float32."""

    def forward(self, x):
        output = super().forward(x)
        assert output.dtype != torch.float32
        return output


@every_method
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_pass_has_the_precision_of_training(name, dtype):
    def result(kind, context):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), kind(16, 4))
        strategy, optimizer = METHODS[name](model), torch.optim.SGD(model.parameters(), 0.1)
        for task in (make_task(0), make_task(1)):
            for x, y in task:
                optimizer.zero_grad()
                with context():
                    loss = strategy.penalty((x, y)) + cross_entropy(model(x), y)
                loss.backward()
                assert all(parameter.grad.any() for parameter in model.parameters())
                strategy.before_step()
                optimizer.step()
                strategy.after_step()
            strategy.load_state_dict(reloaded(strategy.state_dict()))
            strategy.end_task(task)
        return model

    halved = result(HalvesOnly, lambda: torch.autocast("cpu", dtype))
    assert_same_weights(halved, result(nn.Linear, contextlib.nullcontext), 0.03)


def test_a_small_gradient_on_the_memory_survives_float16():
    model, (x, y) = make_model(), make_task(0)[0]
    gem = GEM(model, margin=0, loss=lambda output, batch: 1e-6 * cross_entropy(output, batch[1]))
    with torch.autocast("cpu", torch.float16):
        gem.end_task([(x, y)])
        gem.penalty((x, y))
    (-cross_entropy(model(x), y)).backward()
    before = model[0].weight.grad.norm()
    gem.before_step()
    assert model[0].weight.grad.norm() < 0.02 * before


def test_whatever_forward_changes_is_put_back():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(6, 4)
            self.calls, self.history, self.total = 0, [], torch.zeros(())
            self.register_buffer("last", torch.zeros(()), persistent=False)

        def forward(self, x):
            self.calls += 1
            self.history.append(1)
            self.total += 1
            self.last.fill_(1)
            self.cache = x
            return super().forward(x)

    (replay := Replay(model := Counting(), chunk_size=5)).end_task(make_task(0))
    replay.penalty(None).backward()
    assert (model.calls, model.history, model.total, model.last) == (0, [], 0, 0)
    assert not hasattr(model, "cache")


def test_a_lone_sample_of_a_model_that_squeezes_enters_a_reservoir():
    options = {
        "forward": lambda m, b: m(b[0]).squeeze(),
        "loss": lambda y, b: (y - b[1]).square().mean(),
    }
    der = DERPlusPlus(model := nn.Linear(3, 1), capacity=7, beta=0, **options)
    for _ in range(20):
        der.step((torch.randn(6, 3), torch.randn(6)), torch.optim.SGD(model.parameters(), 0))
    model.bias.data += 2
    assert der.penalty((torch.randn(6, 3), torch.randn(6))).item() == pytest.approx(0.5 * 4)


def test_soft_labels_follow_a_head_that_grows():
    model, x, shares = make_model(), torch.randn(6, 6), torch.randn(6, 4).softmax(1)
    (replay := Replay(model)).end_task([(x, shares)])
    model[2] = grown(model[2], 6)
    expected = -(model(x).log_softmax(1)[:, :4] * shares).sum(1).mean()
    torch.testing.assert_close(replay.penalty(None), expected)
