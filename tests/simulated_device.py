"""A torch device that computes on the CPU, and refuses what an accelerator refuses.

It refuses tensors and generators of the CPU beside its own, can refuse float64, has its own random
state, and counts each time that the host would wait for it. It has no streams, cuDNN or NCCL, and
its autocast casts nothing. Importing this changes torch for the whole process.
"""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from fastcl.ops import _backend, _library

NAME, KEY = "sim", "PrivateUse1"
POSES = "cuda", "cuda without kernels", "mps"
aten = torch.ops.aten

# The host needs their result, or its size.
_READING = {
    *("_local_scalar_dense", "is_nonzero", "equal", "allclose", "_linalg_check_errors"),
    *("nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FACTORIES = (
    *("empty", "empty_strided", "zeros", "ones", "full", "eye", "scalar_tensor"),
    *("arange", "linspace", "logspace", "rand", "randn", "randint", "randperm"),
)


class _Device(backend_registration._DummyBackendModule):
    """`torch.sim`, which is to this device what `torch.cuda` is to a GPU."""

    def __init__(self):
        self.generator, self.has_float64, self.waits = torch.Generator(), True, None
        self.launches = 0

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed + 12345)  # Its stream is not the CPU's.

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def wait(self, op):
        if self.waits is not None:
            self.waits.append(op)

    def check_dtype(self, dtype):
        if dtype == torch.float64 and not self.has_float64:
            raise TypeError("this device has no float64")

    @contextlib.contextmanager
    def drawing(self):
        """Lends the CPU's generator this device's state."""
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.get_rng_state())
            yield
            self.set_rng_state(torch.get_rng_state())


_device = _Device()
backend_registration._setup_privateuseone_for_python_backend(NAME, _device)
torch.__future__.set_swap_module_params_on_conversion(True)  # `.data` cannot take a subclass.
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device(NAME, 0)


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        _device.check_dtype(values.dtype)
        tensor = Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    # Torch refuses these for a subclass.

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert a tensor on {NAME} to NumPy")
        return self.detach().cpu().numpy()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)  # as if loaded with map_location="cpu"

    def __repr__(self):
        return f"{NAME}:{self.on_host!r}"


def _run(op, args, kwargs):
    name, target = op.overloadpacket.__name__, kwargs.get("device")
    is_leaving = target is not None and torch.device(target).type != NAME
    if name == "_pack_padded_sequence":
        if isinstance(args[1], OnDevice):
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        data, batch_sizes = op(args[0].on_host, *args[1:])
        return OnDevice(data), batch_sizes
    _check(op, args, kwargs, is_leaving)
    _device.launches += not (op.is_view or "empty" in name)

    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
    owners = {id(_unwrapped(tensor)): tensor for tensor in tensors if op._schema.is_mutable}
    options = tree_map(_unwrapped, kwargs) | ({} if target is None else {"device": "cpu"})
    is_random = torch.Tag.nondeterministic_seeded in op.tags and not is_leaving
    with _device.drawing() if is_random else contextlib.nullcontext():
        results = op(*tree_map(_unwrapped, args), **options)
    if is_leaving:
        return results

    def wrapped(value):
        if not isinstance(value, Tensor):
            return value
        return owners[id(value)] if id(value) in owners else OnDevice(value)

    if torch.Tag.inplace_view in op.tags:
        return return_and_correct_aliasing(op, args, kwargs, wrapped(results))
    return tree_map(wrapped, results)


def _unwrapped(value):
    return value.on_host if isinstance(value, OnDevice) else value


def _check(op, args, kwargs, is_leaving):
    """Raises where a GPU would, and counts where it would make the host wait."""
    name, values = op.overloadpacket.__name__, tree_leaves((args, kwargs))
    if any(isinstance(value, torch.Generator) for value in values):
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    on_cpu = [v for v in values if isinstance(v, Tensor) and v.is_cpu and v.ndim]
    if name == "copy_" or (name == "_to_copy" and is_leaving):
        is_copy = name == "copy_"
        if not is_copy or args[0].is_cpu != args[1].is_cpu:
            _device.check_dtype(args[0].dtype if is_copy else kwargs.get("dtype"))
            is_blocking = not (any(args[2:]) or kwargs.get("non_blocking"))
            if is_blocking and args[0].numel():
                _device.wait(name)
    elif name in _INDEXING and not any(v is w for v in on_cpu for w in args[2:3]):
        if args[0].is_cpu:
            raise RuntimeError("indices should be on the CPU, like the indexed tensor")
        if on_cpu or any(index is not None and index.dtype == torch.bool for index in args[1]):
            _device.wait(name)
    elif on_cpu:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    elif name in _READING:
        _device.wait(name)


def _lstm(x, state, weights, has_biases, layers, dropout, train, bidirectional, batch_first):
    """Torch would ask the device for a fused cell. This is one layer in one direction."""
    h, c, outputs = state[0][0], state[1][0], []
    for projected in (x @ weights[0].T + sum(weights[2:])).unbind(int(batch_first)):
        i, f, g, o = torch.addmm(projected, h, weights[1].T).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        outputs.append(h)
    return torch.stack(outputs, int(batch_first)), h[None], c[None]


_aten, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for _packet in (getattr(aten, name) for name in _FACTORIES):
    for _op in (getattr(_packet, overload) for overload in _packet.overloads()):
        if not any("Tensor" in str(a.type) or a.name == "names" for a in _op._schema.arguments):
            _aten.impl(_op, lambda *args, op=_op, **kwargs: _run(op, args, kwargs), KEY)
_aten.impl("_copy_from", lambda s, d, lazy=False: _run(aten.copy_.default, (d, s, lazy), {}), KEY)
_aten.impl("lstm.input", _lstm, f"Autograd{KEY}")
_fallbacks.fallback(torch.library.fallthrough_kernel, f"Autocast{KEY}")


@contextlib.contextmanager
def posing_as(pose):
    """As "cuda", fastcl's ops take kernels, which are the CPU's. Else they take the references."""
    obstacle = "" if pose == "cuda" else "this device has no kernels"
    # An op reaches a kernel through dispatch, which unwraps its tensors. A reference must see them.
    plain = (*_library._PLAIN_TYPES, *([OnDevice] if obstacle else []))
    with (
        mock.patch.object(_device, "has_float64", pose != "mps"),
        mock.patch.object(_backend, "_obstacle", return_value=obstacle),
        mock.patch.object(_library, "_PLAIN_TYPES", plain),
    ):
        yield DEVICE


@contextlib.contextmanager
def counting_waits():
    """Yields a list, which gains the name of each operation that waits."""
    with mock.patch.object(_device, "waits", []) as waits:
        yield waits


def launches_of(call):
    """How many operations `call` runs on the device, but for views and allocations."""
    before = _device.launches
    call()
    return _device.launches - before
