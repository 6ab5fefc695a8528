"""The modules under torch's own machinery: checkpoints, forward mode and the meta device."""

import pickle

import pytest
import torch
from helpers import assert_near, ragged
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fastcl
from fastcl.nn import GIM, KAF, LMN, LSTM, LSTMAutoencoder, TaskMask
from fastcl.ops import _extension

LAYERS = pytest.mark.parametrize("kind", [LSTM, LMN, LSTMAutoencoder])


def gradients(loss, model):
    return torch.autograd.grad(loss, [*model.parameters()])


def assert_all_near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("kind", [LSTM, LMN, LSTMAutoencoder, lambda *_: KAF(6)])
@pytest.mark.parametrize(("first", "later"), [("torch", "native"), ("native", "torch")])
def test_a_checkpoint_runs_again_on_the_backend_of_its_first_run(kind, first, later):
    layer, x = kind(4, 5), torch.randn(3, 6, 4)
    expected = gradients(layer(x)[0].sum(), layer)
    with fastcl.backend(first):
        loss = checkpoint(layer, x, use_reentrant=False)[0].sum()
    launches = _extension.launch_count
    with fastcl.backend(later):
        assert_all_near(gradients(loss, layer), expected)
    assert (_extension.launch_count > launches) == (first == "native")


def test_so_do_nested_ones_that_choose_backends_inside():
    layers, x = torch.nn.ModuleList(LSTM(4, 4) for _ in range(3)), torch.randn(3, 6, 4)

    def stack(x, wrap=lambda layer, x, **_: layer(x)):
        with fastcl.backend("native"):
            x = layers[0](x)[0]
        x = wrap(layers[1], x, use_reentrant=False)[0]
        return layers[2](x)[0].sum()

    with fastcl.backend("torch"):
        loss = checkpoint(stack, x, checkpoint, use_reentrant=False)
    with fastcl.backend("native"):
        assert_all_near(gradients(loss, layers), gradients(stack(x), layers))


@LAYERS
@pytest.mark.parametrize("is_ragged", [False, True])
@fastcl.backend("auto")
def test_forward_mode_gives_the_jacobian(kind, is_ragged):
    layer, x = kind(4, 5), torch.randn(3, 6, 4)
    lengths = ragged(x)[1] if is_ragged else None

    def run(x):
        return layer(x, lengths)[1]

    assert_near(torch.func.jacfwd(run)(x), torch.func.jacrev(run)(x))


@LAYERS
@fastcl.backend("auto")
def test_a_tangent_survives_inference(kind):
    layer, (x, tangent) = kind(4, 5).double(), torch.randn(2, 3, 6, 4, dtype=torch.float64)
    with torch.no_grad():
        expected = (layer(x + 1e-6 * tangent)[0] - layer(x - 1e-6 * tangent)[0]) / 2e-6
        with forward_ad.dual_level():
            output = layer(forward_ad.make_dual(x, tangent))[0]
            assert_near(forward_ad.unpack_dual(output).tangent, expected, 1e-6)


@LAYERS
@fastcl.backend("native")
def test_native_names_the_way_to_forward_mode(kind):
    with pytest.raises(RuntimeError, match=r'no forward-mode derivative; use backend\("auto"\)'):
        torch.func.jacfwd(kind(4, 5))(torch.randn(3, 6, 4))


def grown_gim():
    gim = GIM(4, 5)
    gim.add_task([7, 3])
    gim.add_task([5, 1, 2])
    return gim


def reset(module):
    torch.manual_seed(1)
    return module.apply(lambda part: getattr(part, "reset_parameters", lambda: None)())


def tensors(module):
    return dict(module.named_parameters()) | dict(module.named_buffers())


@pytest.mark.parametrize(
    "make",
    [
        lambda: LMN(4, 5, stable_memory=True),
        lambda: LSTM(4, 5),
        lambda: LSTMAutoencoder(4, 5),
        lambda: KAF(4, init=torch.tanh),
        lambda: TaskMask([[0, 2], [1]]),
        grown_gim,
    ],
)
def test_reset_parameters_restores_a_module_built_on_meta(make):
    with torch.device("meta"):
        module = make()
    for tensor in tensors(module.to_empty(device="cpu")).values():
        tensor.data.fill_(99)  # Fresh memory may hold anything.
    torch.testing.assert_close(tensors(reset(module)), tensors(reset(make())))
    torch.testing.assert_close(dict(module.named_buffers()), dict(make().named_buffers()))


def test_a_mask_that_was_pickled_without_its_classes_can_be_reset():
    mask = TaskMask([[0, 2], [1]])
    del mask._task_classes
    assert torch.equal(reset(pickle.loads(pickle.dumps(mask))).allowed, mask.allowed)
