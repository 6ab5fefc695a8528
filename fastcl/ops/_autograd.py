"""What the autograd functions of the recurrent kernels share."""

from collections.abc import Callable
from typing import Any

import torch


def eager_form(function: Any) -> Any:
    """`function` without `setup_context`, for which torch inspects a signature on every call."""

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = function.forward(*inputs)
        function.setup_context(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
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
