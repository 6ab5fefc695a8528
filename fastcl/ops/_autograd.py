"""What the autograd functions of the recurrent kernels share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fastcl._precision import without_autocast
from fastcl.ops._choice import backend, current_backend


def records_graph(inputs: Iterable[Tensor | None]) -> bool:
    """If not, a call can skip its autograd function, which costs more than a short sequence."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)


def input_gradient(delta: Tensor, weight: Tensor, in_bfloat16: bool) -> Tensor:
    with without_autocast(delta.device):
        if in_bfloat16:
            return (delta.bfloat16() @ weight.bfloat16()).float()
        return delta @ weight


def eager_form(function: Any) -> Any:
    """`function` without `setup_context`, for which torch inspects a signature on every call."""

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = function.forward(*inputs)
        function.setup_context(ctx, inputs, output)
        ctx.backend = current_backend()
        return output

    def backward(ctx: Any, *grads: Any) -> Any:
        with backend(ctx.backend):  # It decides what follows a refused launch.
            return function.backward(ctx, *grads)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(function.__name__, (torch.autograd.Function,), methods)


def differentiate_operator(name: str, function: Any) -> None:
    """Gives an operator the gradient of `function`, since torch.export keeps just the former."""
    torch.library.register_autograd(
        f"fastcl::{name}", function.backward, setup_context=function.setup_context
    )


def first_order_only(kernel: Callable[..., Any], name: str) -> Any:
    """A backward kernel for use inside a graph, where it must not pass for a constant."""

    class FirstOrderOnly(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*inputs: Any) -> Any:
            return kernel(*inputs)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            pass

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            raise RuntimeError(
                f"the native {name} has no second derivative; "
                'run its forward pass under fastcl.backend("torch")'
            )

    return FirstOrderOnly
