import pytest
import torch
from helpers import assert_near

from fastcl.ops._pull import Term, penalty, pull

SHAPES = (), (0,), (17,), (30, 41, 10, 10), (3, 5)


def make_terms(device, dtype):
    """The last is transposed, and so goes to the reference. Another has its channels last."""
    terms = [[*torch.randn(5, *shape, device=device, dtype=dtype)] for shape in SHAPES]
    terms[-2] = [own.contiguous(memory_format=torch.channels_last) for own in terms[-2]]
    terms[-1] = [own.T for own in terms[-1]]
    return [Term(x, anchor, weight.abs(), *rest) for x, anchor, weight, *rest in terms]


@pytest.mark.parametrize(
    "vary",
    [
        lambda term: term,
        lambda term: term._replace(base=None),
        lambda term: term._replace(result=term.base),
        lambda term: term._replace(result=term.x),
    ],
    ids=["apart", "no base", "onto the base", "onto x"],
)
def test_equals_the_formula(implementation, dtype, vary):
    terms = [*map(vary, make_terms(implementation, dtype))]
    forces = [term.weight.double() * (term.x.double() - term.anchor) for term in terms]
    pairs = [*zip(terms, forces, strict=True)]
    total = sum((force * (term.x - term.anchor)).sum() for term, force in pairs)
    results = [0.3 * force + (0 if term.base is None else term.base) for term, force in pairs]
    assert_near(pull(terms, terms[0].x.new_ones(()), 0.3), 1 + total)
    for term, expected in zip(terms, results, strict=True):
        assert_near(term.result, expected)


@pytest.mark.parametrize("then", [torch.clone, torch.sqrt])
def test_every_kind_of_derivative(backend, then):
    terms = make_terms(backend, torch.float64)[::2]
    xs = [term.x.detach().requires_grad_() for term in terms]

    def run(*xs):
        own = [Term(x, *term[1:3]) for x, term in zip(xs, terms, strict=True)]
        return then(penalty(own, 0.3, xs[0].new_zeros(())))

    # Only the first backward pass takes the gradient that the forward pass wrote.
    value = run(*xs)
    torch.testing.assert_close(*(torch.autograd.grad(value, xs, retain_graph=True) for _ in "ab"))
    assert torch.autograd.gradcheck(run, xs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, xs)
