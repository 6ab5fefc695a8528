import math

import pytest
import torch
from helpers import assert_near
from op_cases import assert_kaf_equals_formula
from torch.nn.functional import elu

from fastcl.nn import KAF
from fastcl.ops._kaf import Basis, kaf, kaf_reference

both = pytest.mark.parametrize("name", ["gaussian", "softplus"])


@both
@pytest.mark.parametrize("points", [2, 20, 45])
@pytest.mark.parametrize(
    ("shape", "dim"), [((70, 19), 1), ((3, 5, 2, 3), 1), ((2, 3, 150, 70), 1), ((2, 9, 33), -1)]
)
def test_equals_the_formula(implementation, dtype, name, points, shape, dim):
    x, alpha = 3 * torch.randn(shape, dtype=dtype), torch.randn(shape[dim], points, dtype=dtype)
    basis = Basis(name, points, 3.0)
    assert_kaf_equals_formula(x.to(implementation), alpha.to(implementation), basis, dim)


@both
def test_far_inputs_and_nan(implementation, name):
    x = torch.tensor([[-1e15, -200, -30, 0, 12, 30, 200, 1e15, math.nan]], device=implementation)
    alpha, basis = torch.rand(9, 20, device=x.device), Basis(name, 20, 3.0)
    expected = kaf_reference(x.double(), alpha.double(), basis).float()
    torch.testing.assert_close(kaf(x, alpha, basis, 1), expected, equal_nan=True)


@both
def test_a_fitted_alpha_whose_entries_cancel(kernel, name):
    layer, x = KAF(4, kernel=name, init=elu).to(kernel), 2 * torch.randn(500, 4, device=kernel)
    expected = kaf_reference(x.double(), layer.alpha.double(), layer._basis())
    plain = kaf_reference(x, layer.alpha, layer._basis())
    assert (layer(x) - expected).norm() < 3 * (plain - expected).norm()


@both
def test_every_kind_of_derivative(backend, name):
    shapes = (2, 3, 2), (3, 5)
    inputs = [torch.randn(own, device=backend).double().requires_grad_() for own in shapes]

    def run(x, alpha):
        return kaf(x, alpha, Basis(name, 5, 2.0), 1)

    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, inputs)
    by_func = torch.func.grad(lambda x: run(x, inputs[1]).sum())(inputs[0])
    assert_near(by_func, torch.autograd.grad(run(*inputs).sum(), inputs[0])[0])


def test_keeps_only_its_input(backend):
    layer, x, kept = KAF(8).to(backend), torch.randn(4, 8, 5, 5, device=backend), []
    with torch.autograd.graph.saved_tensors_hooks(lambda own: kept.append(own.data_ptr()), id):
        layer(x)
    assert kept == [x.data_ptr(), layer.alpha.data_ptr()]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_output_keeps_the_layout_and_may_be_changed_in_place(layout):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=layout).requires_grad_()
    layer = KAF(3)
    assert layer(x).is_contiguous(memory_format=layout)
    changed, fresh = (torch.autograd.grad(y.sum(), x) for y in (layer(x).relu_(), layer(x).relu()))
    torch.testing.assert_close(changed, fresh)


def test_an_empty_batch(backend):
    layer = KAF(3).to(backend)
    layer(torch.ones(0, 3, device=backend)).sum().backward()
    assert not layer.alpha.grad.any()
