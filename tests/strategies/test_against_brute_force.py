"""Strategies, crossed with layouts, losses and wrappers, against sums over single tokens."""

import copy
import dataclasses
from functools import partial

import pytest
import torch
from helpers import assert_near
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, prune
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from fastcl.strategies import EWC, GEM, DERPlusPlus, EmbeddingRegularization, LwF, Replay

C, WEIGHTS = 3, torch.tensor([1.0, 4.0, 0.5]).double()
DISTRIBUTIONS = {
    "softmax": lambda z: Categorical(logits=z),
    "weighted softmax": lambda z: Categorical(logits=z),
    "sigmoid": lambda z: Bernoulli(logits=z),
    "squares": lambda z: Normal(z, 1),
}


class Tagger(nn.Module):
    """Causal, so that padding at the end changes no real token's output."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 4), nn.Tanh())
        self.head = nn.Linear(4, C)

    def embed(self, x, run=lambda part, x: part(x)):
        return run(self.body, x.cumsum(-2))

    def forward(self, x, *run):
        return self.head(self.embed(x, *run))


@dataclasses.dataclass
class Case:
    loss_name: str
    is_time_major: bool
    is_mapping: bool
    has_classes_first: bool
    reentrant: bool | None
    is_pruned: bool
    padding: int
    batch_size: int
    chunk_size: int
    lengths: list[int]

    def samples(self):
        def targets(n):
            if "softmax" in self.loss_name:
                return torch.randint(C, (n,))
            return (
                (torch.rand(n, C) > 0.5).double()
                if self.loss_name == "sigmoid"
                else torch.randn(n, C).double()
            )

        return [(torch.randn(n, 2).double(), targets(n)) for n in self.lengths]

    def batch(self, samples):
        def padded(rows, value):
            longer = pad_sequence(rows, True, value)
            longer = F.pad(longer.movedim(1, -1), (0, self.padding), value=value).movedim(-1, 1)
            return longer.transpose(0, 1) if self.is_time_major else longer

        x, y = (
            padded(list(rows), value)
            for rows, value in zip(zip(*samples, strict=True), (7, -100), strict=True)
        )
        return {"x": x, "y": y} if self.is_mapping else (x, y)

    def forward(self, model, batch):
        x = batch["x" if self.is_mapping else 0]
        x = (x.transpose(0, 1) if self.is_time_major else x).clone().requires_grad_()
        run = [] if self.reentrant is None else [partial(checkpoint, use_reentrant=self.reentrant)]
        output = model(x, *run)
        return (
            output.transpose(0, 1)
            if self.is_time_major
            else output.mT
            if self.is_flipped
            else output
        )

    @property
    def is_flipped(self):
        return self.has_classes_first and "softmax" in self.loss_name and not self.is_time_major

    def loss(self, output, batch):
        y = batch["y" if self.is_mapping else 1]
        output = output.mT if self.is_flipped else output
        return self.token_loss(output.flatten(0, 1), y.flatten(0, 1))

    def token_loss(self, z, y):
        if "softmax" in self.loss_name:
            return F.cross_entropy(z, y, WEIGHTS if "weighted" in self.loss_name else None)
        real = y[:, 0] != -100
        return (F.mse_loss if self.loss_name == "squares" else F.binary_cross_entropy_with_logits)(
            z[real], y[real]
        )


def tokens(function, samples):
    return torch.cat([function(x) for x, _ in samples])


def replayed_loss(case, old, new, samples):
    return case.token_loss(tokens(new, samples), torch.cat([y for _, y in samples]))


def distillation(case, old, new, samples):
    teacher, student = (DISTRIBUTIONS[case.loss_name](tokens(m, samples) / 2) for m in (old, new))
    return 4 * kl_divergence(teacher, student).sum() / sum(case.lengths)


def fisher_penalty(case, old, new, samples):
    fisher = 0
    for z in tokens(old.requires_grad_(), samples):
        if "softmax" in case.loss_name:
            values, weights = z.log_softmax(0), z.softmax(0)
        else:
            values, weights = (
                z,
                z.sigmoid() * (-z).sigmoid() if case.loss_name == "sigmoid" else 1 + 0 * z,
            )
        for value, weight in zip(values, weights.detach(), strict=True):
            grads = torch.autograd.grad(value, list(old.parameters()), retain_graph=True)
            fisher = fisher + weight * parameters_to_vector(grads).square() / len(samples)
    change = (
        parameters_to_vector(new.parameters()) - parameters_to_vector(old.parameters()).detach()
    )
    return 10 / 2 * (fisher * change.square()).sum()


def logit_drift(case, old, new, samples):
    return torch.stack([F.mse_loss(new(x), old(x)) for x, _ in samples]).mean()


def embedding_drift(case, old, new, samples):
    pairs = [(old.embed(x).flatten(), new.embed(x).flatten()) for x, _ in samples]
    return torch.stack([1 - F.cosine_similarity(*pair, dim=0) for pair in pairs]).mean()


# How to build each, given a chunk size; its brute force; and how near a random draw must come.
METHODS = {
    "replay": (lambda size: partial(Replay, chunk_size=size), replayed_loss, 1e-5),
    "gem": (lambda size: partial(GEM, chunk_size=size), replayed_loss, 1e-5),
    "lwf": (lambda _: LwF, distillation, 1e-9),
    "ewc": (lambda _: EWC, fisher_penalty, 1e-9),
    "der": (lambda size: partial(DERPlusPlus, alpha=1, beta=0, chunk_size=size), logit_drift, 1e-9),
    "embedding": (
        lambda size: partial(
            EmbeddingRegularization, sampling="uniform", sample_size=100_000, chunk_size=size
        ),
        embedding_drift,
        0.03,
    ),
}
CASES = st.builds(
    Case,
    st.sampled_from(list(DISTRIBUTIONS)),
    *(st.booleans() for _ in range(3)),
    st.sampled_from([None, False, True]),
    st.booleans(),
    st.integers(0, 2),
    st.integers(2, 4),
    st.integers(1, 5),
    st.lists(st.integers(2, 4), min_size=3, max_size=6),
)


@pytest.mark.parametrize("name", METHODS)
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(case=CASES)
def test_the_gradient_is_that_of_the_definition(name, case):
    torch.manual_seed(0)
    make, brute_force, tolerance = METHODS[name]
    model, samples = Tagger().double(), case.samples()
    starts = range(0, len(samples), case.batch_size)
    loader, whole = (
        [case.batch(samples[i : i + case.batch_size]) for i in starts],
        case.batch(samples),
    )
    strategy = make(case.chunk_size)(model, forward=case.forward, loss=case.loss)
    for batch in loader:
        strategy.step(batch, torch.optim.SGD(model.parameters(), 0))
    strategy.end_task(loader)

    old, parameters = copy.deepcopy(model).requires_grad_(False), list(model.parameters())
    if brute_force is not replayed_loss:
        with torch.no_grad():
            assert abs(strategy.penalty(whole)) < 1e-12
    for parameter in parameters:
        parameter.data += 0.3 * torch.randn_like(parameter)
    new = copy.deepcopy(model)
    if case.is_pruned:
        prune.identity(model.body[0], "weight")

    expected = brute_force(case, old, new, samples)
    assert expected > 0
    grads = torch.autograd.grad(expected, list(new.parameters()), materialize_grads=True)
    if name == "gem":  # A gradient that is exactly opposed is projected to nothing.
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = -grad
        strategy.before_step()
        assert parameters_to_vector(p.grad for p in parameters).norm() < tolerance
    else:
        penalty = strategy.penalty(whole)
        assert_near(penalty, expected, tolerance)
        actual = torch.autograd.grad(penalty, parameters, materialize_grads=True)
        assert_near(parameters_to_vector(actual), parameters_to_vector(grads), tolerance)
