"""Registers a function as a torch operator, so that `compile` and `vmap` can pass through it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

_Function = TypeVar("_Function", bound=Callable[..., Any])
_library = torch.library.Library("fastcl", "DEF")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def define(
    schema: str, body: Callable[..., Any], fake: Callable[..., Any], per_sample: Sequence[int] = ()
) -> Callable[..., Any]:
    """Defines `torch.ops.fastcl.<name>`, and returns the cheapest correct way to call it.

    `per_sample` gives the positions of the arguments that, like every result, lead with B.
    """
    name = _library.define(schema)
    _library.impl(name, body, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fastcl, name).default
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_vmap(op, partial(_vmap, op, per_sample), lib=_library)

    def call(*arguments: Any) -> Any:
        # The dispatcher costs as much as a small kernel, and plain eager calls don't need it.
        return body(*arguments) if is_eager() and are_plain(arguments) else op(*arguments)

    return call


def untraced(function: _Function) -> _Function:
    """This is torch.compiler.assume_constant_result, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_eager() -> bool:
    """Whether nothing is tracing or transforming the current call."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def are_plain(arguments: Sequence[Any]) -> bool:
    for value in arguments:
        if type(value) in _PLAIN_TYPES:
            if not torch._C._has_storage(value):
                return False
        elif isinstance(value, Tensor) or (type(value) is list and not are_plain(value)):
            return False
    return True


def _vmap(op: Any, per_sample: Sequence[int], info: Any, dims: Any, *arguments: Any) -> Any:
    count = info.batch_size
    shared = [dim for i, dim in enumerate(dims) if i not in per_sample]
    if per_sample and not any(map(_is_mapped, shared)):
        # Samples are independent, so the mapped dimension can join the batch.
        merged = [
            _merge(value, dims[i], count) if i in per_sample else value
            for i, value in enumerate(arguments)
        ]
        results = tree_map(lambda result: result.unflatten(0, (count, -1)), op(*merged))
    else:
        calls = [op(*tree_map(partial(_select, i), arguments, tuple(dims))) for i in range(count)]
        results = tree_map(lambda *parts: torch.stack(parts), *calls)
    return results, tree_map(lambda _: 0, results)


def _is_mapped(dim: Any) -> bool:
    return any(map(_is_mapped, dim)) if isinstance(dim, list) else dim is not None


def _select(index: int, value: Any, dim: int | None) -> Any:
    return value if dim is None else value.select(dim, index)


def _merge(value: Tensor | None, dim: int | None, count: int) -> Tensor | None:
    if value is None:
        return None
    mapped = value.expand(count, *value.shape) if dim is None else value.movedim(dim, 0)
    return mapped.flatten(0, 1)
