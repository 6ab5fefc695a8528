"""A model under `fully_shard`, as a strategy sees it: an ordinary one with smaller parameters.

FSDP needs every rank to run the same passes. Ours depend on a rank's own samples, in number and in
shape, and a probe may even fail halfway. So while a `Sharding` is open, FSDP's hooks are off, and
the modules hold this rank's shards as plain parameters. A pass asks the other ranks for each whole
parameter when it reads it, and sends each gradient straight back to its owners.

Torch has no public way to a unit's parameters, hooks or policy. Only this file reads those.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only

from fastcl._precision import widened, without_autocast
from fastcl._ranks import Exchange

Sums = dict[Tensor, Tensor]  # by shard
_Restore = Callable[[], Tensor]


@dataclasses.dataclass(frozen=True)
class _Split:
    """How a parameter is dealt out. It also serves tensors with more dimensions in front."""

    shape: torch.Size
    dim: int  # from the end
    mesh: Any

    def distributed(self, part: Tensor) -> Any:
        from torch.distributed.tensor import DTensor, Shard

        whole = torch.empty(*part.shape[: -len(self.shape)], *self.shape, device="meta")
        placements = [Shard(part.ndim + self.dim)]
        return DTensor.from_local(
            part, self.mesh, placements, shape=whole.shape, stride=whole.stride()
        )

    def summed(self, whole: Tensor) -> Tensor:
        """This rank's part of the sum over the ranks."""
        from torch.distributed.tensor import DTensor, Partial, Shard

        parts = DTensor.from_local(whole.contiguous(), self.mesh, [Partial()])
        return parts.redistribute(self.mesh, [Shard(whole.ndim + self.dim)]).to_local()


def is_shard(parameter: Tensor) -> bool:
    return hasattr(parameter, "_split")


def whole_shape(parameter: Any) -> torch.Size:
    return parameter._split.shape if is_shard(parameter) else parameter.shape


def part_of(whole: Tensor, parameter: Any) -> Tensor:
    """The entries of `whole` that this rank holds of `parameter`."""
    if not is_shard(parameter):
        return whole
    dim, mesh = parameter._split.dim, parameter._split.mesh
    start = mesh.get_local_rank() * -(-whole.shape[dim] // mesh.size())
    return whole.narrow(dim, min(start, whole.shape[dim]), parameter.shape[dim])


def distributed(part: Tensor, parameter: Any) -> Tensor:
    """`part` as a `DTensor` that is sharded like `parameter`, with the same storage."""
    return parameter._split.distributed(part) if is_shard(parameter) else part


def may_be_sharded() -> bool:
    return dist.is_available() and dist.is_initialized()


def sharding_of(model: nn.Module) -> "Sharding | None":
    """None for a whole model. It refuses every other way of splitting one."""
    if not may_be_sharded():
        return None
    modules: list[Any] = list(model.modules())
    units = {m: m._get_fsdp_state() for m in modules if hasattr(type(m), "_get_fsdp_state")}
    entries = [
        entry
        for state in dict.fromkeys(units.values())
        for group in _groups_of(state)
        for entry in group.fsdp_params
    ]
    if kind := next(_unsupported(modules, entries), None):
        raise TypeError(
            f"{kind} is not supported; use DistributedDataParallel, or fully_shard on the "
            "strategy's whole model, over a mesh of one dimension"
        )
    return Sharding(units, entries) if entries else None


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # in earlier torches


def _places_of(entry: Any) -> list[tuple[nn.Module, str]]:
    """A tied parameter has several."""
    info = entry._module_info
    shared = zip(info.shared_modules, info.shared_param_names, strict=True)
    return [(info.module, info.param_name), *shared]


def _unsupported(modules: list[Any], entries: list[Any]) -> Iterator[str]:
    managed = {place for entry in entries for place in _places_of(entry)}
    for module in modules:
        if not entries and vars(module).get("_is_fsdp_managed_module"):
            yield "FullyShardedDataParallel (FSDP1), or fully_shard around the strategy's model,"
        for name, parameter in module._parameters.items():
            if parameter is None or (module, name) in managed:
                continue
            if hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping"):
                yield "DeepSpeed"
            if hasattr(parameter, "device_mesh"):
                yield "tensor parallelism (DTensor)"
            if entries and parameter.requires_grad:
                yield f"training {type(module).__name__}.{name}, which fully_shard has left out,"
    for entry in entries:
        parameter, device = entry.sharded_param, entry.device.type
        if entry.is_dtensor:
            yield "tensor parallelism (DTensor)"
        if entry.offload_to_cpu:
            yield "CPUOffloadPolicy"
        if hasattr(parameter._local_tensor, "fsdp_pre_all_gather"):
            yield "sharding of quantized weights"
        # A penalty's gradient is taken before any scaler could guard it against underflow.
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        if torch.float16 in (entry.mp_policy.param_dtype, autocast):
            yield "float16 on a sharded model, unlike bfloat16,"
    meshes = [mesh.mesh for mesh in {entry.sharded_param.device_mesh for entry in entries}]
    if any(ranks.ndim > 1 for ranks in meshes):
        yield "hybrid sharding (HSDP)"
    if any(not torch.equal(ranks, meshes[0]) for ranks in meshes):
        yield "sharding over several sets of ranks"


class Sharding:
    """`units` has the state of each module that `fully_shard` was called on.

    `entries` are FSDP's records of their parameters. A request to the other ranks is twice an
    entry's index for its values, and one more to take its gradient.
    """

    def __init__(self, units: dict[nn.Module, Any], entries: list[Any]) -> None:
        self._units, self._entries = units, entries
        group = entries[0].sharded_param.device_mesh.get_group()
        self.ranks = Exchange(group, entries[0].device, self._serve, self._forget)
        self._shards: list[Any] = []
        self._running: list[contextlib.ExitStack] = []  # one for each unit that a pass is inside
        self._sums: Sums | None = None
        self._squares = False
        self._latest: dict[int, Tensor] = {}
        self._sinks: dict[int, Tensor] = {}
        self._gathered: dict[Any, tuple[int, torch.dtype]] = {}  # by storage

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Collective. If one rank fails meanwhile, all raise."""
        with contextlib.ExitStack() as undo:
            with torch.inference_mode(False), torch.no_grad():
                self._shards = [_shard_of(entry) for entry in self._entries]
            undo.callback(self._return_gradients, [shard.grad for shard in self._shards])
            self._put_shards_in(undo)
            for module, state in self._units.items():
                self._stand_in_for(module, state, undo)
            with self.ranks.session():
                yield

    @contextlib.contextmanager
    def collecting(self, sums: Sums, squares: bool = False) -> Iterator[None]:
        """Collective. Backward passes give no gradient meanwhile, but add theirs to `sums`.

        That gets this rank's shard of the sum over all ranks' passes, or of their squares.
        """
        self.ranks.meet()
        self._sums, self._squares = sums, squares
        yield
        self.ranks.meet()
        self._sums, self._squares = None, False

    def with_gradient_taken(self, penalty: Tensor) -> Tensor:
        """The same value. Its backward pass needs no other rank, so it can share one with FSDP."""
        if not torch.is_grad_enabled():
            return penalty
        learning, grads = [shard for shard in self._shards if shard.requires_grad], Sums()
        direct: Any = ()
        with self.collecting(grads), without_autocast(penalty.device):
            if penalty.requires_grad and learning:
                direct = torch.autograd.grad(penalty, learning, allow_unused=True)
        for grad in grads.values():
            grad /= self.ranks.size  # FSDP also takes the mean over the ranks.
        for shard, grad in zip(learning, direct, strict=False):
            if grad is not None:
                grads[shard] = grads[shard] + grad if shard in grads else grad
        if not grads:
            return penalty.detach()
        pairs = zip(self._entries, self._shards, strict=True)
        found = [(entry, shard, grads[shard]) for entry, shard in pairs if shard in grads]
        leaf = penalty.detach().requires_grad_()
        leaf.register_hook(lambda factor: _after_backward(partial(_add_gradients, found, factor)))
        return leaf.clone()

    # Taking FSDP's place.

    def _put_shards_in(self, undo: contextlib.ExitStack) -> None:
        for index, entry in enumerate(self._entries):
            for module, name in _places_of(entry):
                if not isinstance(held := module._parameters, _Parameters):
                    _replace(module, "_parameters", held := _Parameters(held, self._read), undo)
                held[name], held.indices[name] = self._shards[index], index

    def _stand_in_for(self, module: nn.Module, state: Any, undo: contextlib.ExitStack) -> None:
        handles = state._pre_forward_hook_handle, state._post_forward_hook_handle
        ids = {one.id for handle in handles for one in getattr(handle, "handles", [handle])}
        for kind in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = vars(module)[kind]
            _replace(module, kind, type(hooks)(h for h in hooks.items() if h[0] not in ids), undo)
        enter, leave = (
            partial(self._enter, state._mp_policy),
            partial(self._leave, state._mp_policy),
        )
        undo.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
        undo.enter_context(module.register_forward_hook(leave, always_call=True))
        # A method that was registered as a forward, such as `generate`, calls these two itself.
        _replace(state, "_pre_forward", enter, undo)
        _replace(state, "_post_forward", leave, undo)
        undo.callback(self._leave_all)

    def _enter(self, policy: Any, _: nn.Module, *inputs: Any) -> Any:
        self._running.append(stack := contextlib.ExitStack())
        # Any hooks already there, such as a checkpoint's, keep all but the parameters.
        outer = torch._C._autograd._top_saved_tensors_default_hooks(True)
        pack = partial(self._saved, *(outer or (Tensor.detach, lambda tensor: tensor)))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept()))
        return _cast(inputs, policy.cast_forward_inputs and policy.param_dtype)

    def _leave(self, policy: Any, _: nn.Module, __: Any, output: Any) -> Any:
        self._running.pop().close()
        return _cast(output, policy.output_dtype)

    def _leave_all(self) -> None:
        while self._running:
            self._running.pop().close()

    def _return_gradients(self, given: list[Tensor | None]) -> None:
        for entry, shard, before in zip(self._entries, self._shards, given, strict=True):
            grad, shard.grad = shard.grad, None
            if grad is not before:
                entry.sharded_param.grad = None if grad is None else distributed(grad, shard)

    # A pass.

    def _read(self, index: int, held: Tensor) -> Tensor:
        """What a module gets for its parameter: in a pass, or the rerun of one, the whole."""
        if not self._running and torch._C._current_graph_task_id() < 0:
            return held
        values = self._whole(index)
        if not torch.is_grad_enabled():
            return values
        self._gathered[StorageWeakRef(values.untyped_storage())] = index, values.dtype
        if not held.requires_grad:
            return values
        # Before it is squared, a gradient must be whole: that of all the uses of a tied weight.
        sinks = self._sinks if self._squares else {}
        if index not in sinks:
            sinks[index] = _Sink.apply(held, values.shape, partial(self._send, index))
        return _Filled.apply(sinks[index], values)

    def _saved(self, pack: Any, unpack: Any, tensor: Tensor) -> _Restore:
        """A graph must not keep whole parameters. Its backward pass asks for them again."""
        has_storage = tensor.layout is torch.strided and torch._C._has_storage(tensor)
        key = StorageWeakRef(tensor.untyped_storage()) if has_storage else None
        index, dtype = self._gathered.get(key, (0, None))
        if dtype != tensor.dtype:
            return partial(unpack, pack(tensor))
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: self._whole(index).as_strided(*view)

    def _whole(self, index: int) -> Tensor:
        if index not in self._latest:
            self.ranks.ask(2 * index)
            self._latest = {index: self._gather(index)}
        return self._latest[index]

    def _send(self, index: int, grad: Tensor) -> None:
        if self._sums is None:
            raise RuntimeError("on a sharded model, only a penalty can give a pass its gradient")
        self._sinks.pop(index, None)
        self.ranks.ask(2 * index + 1)
        grad = widened(grad.to_dense())
        self._reduce(index, grad.square() if self._squares else grad)

    def _serve(self, request: int) -> None:
        index, takes_gradient = divmod(request, 2)
        if takes_gradient:
            shard = self._shards[index]
            self._reduce(index, widened(shard.new_zeros(whole_shape(shard))))
        else:
            self._gather(index)

    @torch.no_grad()
    def _gather(self, index: int) -> Tensor:
        entry = self._entries[index]
        module, name = _places_of(entry)[0]
        held = dict.get(module._parameters, name)  # A frozen model's tensor may stand in.
        part = _cast(held, entry.mp_policy.param_dtype)
        return self._shards[index]._split.distributed(part.detach()).full_tensor().contiguous()

    @torch.no_grad()
    def _reduce(self, index: int, whole: Tensor) -> None:
        shard, sums = self._shards[index], self._sums
        part = shard._split.summed(whole)
        if sums is not None:
            sums[shard] = sums[shard].add_(part) if shard in sums else part.clone()

    def _forget(self) -> None:
        """Once the ranks have met, the weights may change."""
        self._latest, self._sinks, self._gathered = {}, {}, {}


class _Parameters(dict[str, Any]):
    """A module's own. Listing them gives the shards, and reading one goes through `read`."""

    def __init__(self, held: dict[str, Any], read: Callable[[int, Tensor], Tensor]) -> None:
        super().__init__(held)
        self._read, self.indices = read, dict[str, int]()

    def __getitem__(self, name: str) -> Any:
        held = super().__getitem__(name)
        return self._read(self.indices[name], held) if name in self.indices else held


class _Sink(torch.autograd.Function):
    """Receives a whole parameter's gradient. It has that shape, and takes no memory."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, shape: torch.Size, send: Any) -> Tensor:
        ctx.send = send
        return shard.new_empty(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.send(grad)
        return None, None, None


class _Filled(torch.autograd.Function):
    """`values`, whose gradient goes to `sink`."""

    @staticmethod
    def forward(ctx: Any, sink: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def _shard_of(entry: Any) -> Any:
    """A plain parameter on the storage of this rank's shard. It is the same one at every call."""
    module, name = _places_of(entry)[0]
    if (
        entry.sharded_state.name == "SHARDED"
        and module._parameters[name] is not entry.sharded_param
    ):
        entry.reset_sharded_param()  # A loader has replaced it, and FSDP has yet to run.
    sharded = entry.sharded_param
    local, shard = sharded.to_local(), getattr(entry, "_fastcl_shard", None)
    if shard is None or shard.device != local.device:
        shard = entry._fastcl_shard = nn.Parameter(local.detach(), False)
        dim = sharded.placements[0].dim - sharded.ndim
        vars(shard)["_split"] = _Split(sharded.shape, dim, sharded.device_mesh)
    if vars(shard).setdefault("_seen_version", sharded._version) != sharded._version:
        torch.autograd.graph.increment_version(shard)
    vars(shard)["_seen_version"], shard.data = sharded._version, local
    shard.requires_grad_(sharded.requires_grad)
    if sharded.grad is None and _holds_gradient_back(entry):
        sharded.grad = torch.zeros_like(sharded)
    shard.grad = None if sharded.grad is None else sharded.grad.to_local()
    return shard


def _holds_gradient_back(entry: Any) -> bool:
    """As it does between micro-batches, after `set_requires_gradient_sync(False)`."""
    grad = getattr(getattr(entry, "_unsharded_param", None), "grad", None)
    return grad is not None or entry.unsharded_accumulated_grad is not None


def _after_backward(call: Callable[[], None]) -> None:
    """FSDP adds up gradients on a stream of its own, until a callback that must come first."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(call))


@torch.no_grad()
def _add_gradients(found: list[tuple[Any, Tensor, Tensor]], factor: Tensor) -> None:
    for entry, shard, grad in found:
        if entry.sharded_param.grad is None:
            entry.sharded_param.grad = distributed(torch.zeros_like(shard), shard)
        entry.sharded_param.grad.to_local().add_(grad * factor)


def _cast(nest: Any, dtype: Any) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return tree_map_only(Tensor, cast, nest) if dtype else nest


def _replace(owner: Any, name: str, value: Any, undo: contextlib.ExitStack) -> None:
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = value
