"""The gradient projection of Gradient Episodic Memory."""

import math

import torch
from torch import Tensor

from fastcl._checks import check_tensors, checked_non_negative
from fastcl._devices import has_float64, sent
from fastcl._precision import widened
from fastcl.ops import _extension
from fastcl.ops._backend import use_kernel, with_fallback
from fastcl.ops._dual import solve_dual
from fastcl.ops._guard import MakeInput, trial_of
from fastcl.ops._library import are_plain, define, is_eager

# The reference widens this much to float64 at a time: what stays in a CPU's cache, and on an
# accelerator enough to outweigh the launches.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**18, 2**24


def gem_project(
    grad: Tensor,
    memory_grads: Tensor,
    *,
    margin: float = 0.0,
    ridge: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the vector nearest to `grad` that opposes no row of `memory_grads`.

    With g = `grad` and G = `memory_grads`: if no entry of G g is negative, the result is a copy of
    g. Otherwise it is g + G'v, where v minimises

        v'(G G' + ridge I) v / 2 + (G g)'v   over v >= margin.

    The defaults give the exact projection, whatever the scale and rank of G. The GEM paper's
    runs use `margin=0.5, ridge=1e-3`. The result is detached, and non-finite if an input is.

    Args:
        grad: The gradient of the present task, `[P]`.
        memory_grads: One gradient for each past task, `[K, P]`.
        margin: The least share of each row that is added, once any row is opposed.
        ridge: What is added to the diagonal of G G'.
        out: Where to write the result, `[P]`, which saves a fresh vector. It may be `grad` itself,
            but must otherwise share no memory with the inputs.
    """
    check_tensors(("grad", grad, "P"), ("memory_grads", memory_grads, "KP"))
    margin, ridge = checked_non_negative("margin", margin), checked_non_negative("ridge", ridge)
    if out is not None:
        _check_out(out, grad, memory_grads)
    vector, rows = widened(grad.detach()), widened(memory_grads.detach())
    native = use_kernel("project", grad.device, vector.dtype, rows.shape[0])

    if not has_float64(grad.device):  # The guarantees rest on sums in float64.
        result = gem_project(vector.cpu(), rows.cpu(), margin=margin, ridge=ridge)
    elif native and out is not None and _kernel_can_write(out, vector, rows):
        _project_into(vector, rows, margin, ridge, out)
        torch.autograd.graph.increment_version(out)  # A graph that has saved it must notice.
        return out
    else:
        result = _project(vector, rows, margin, ridge, native)
    return result.to(grad) if out is None else out.copy_(result)


def _check_out(out: Tensor, grad: Tensor, memory_grads: Tensor) -> None:
    check_tensors(("grad", grad, "P"), ("out", out, "P"))
    if out.dtype != grad.dtype:  # Autocast lets the inputs differ, but not this.
        raise TypeError(f"out must be {grad.dtype} like grad, got {out.dtype}")
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out must not require a gradient, since the projection has none")
    if not (is_eager() and are_plain((out, grad, memory_grads))):
        return  # Then the result is complete before it is copied there.
    is_grad = out.data_ptr() == grad.data_ptr() and out.stride() == grad.stride()
    if not is_grad and _overlap(out, grad):
        raise ValueError("out must be grad itself or share no memory with it")
    if _overlap(out, memory_grads) and any(_overlap(out, row) for row in memory_grads):
        raise ValueError("out must share no memory with memory_grads")


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the ranges of their addresses meet."""
    (start, end), (other_start, other_end) = _extent(first), _extent(second)
    return max(start, other_start) < min(end, other_end)


def _extent(tensor: Tensor) -> tuple[int, int]:
    if not tensor.data_ptr() or not tensor.numel():  # Some devices show no addresses.
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _kernel_can_write(out: Tensor, grad: Tensor, rows: Tensor) -> bool:
    is_plain = is_eager() and are_plain((out, grad, rows))
    return is_plain and out.dtype == grad.dtype and out.is_contiguous()


def gram_of(grad: Tensor, rows: Tensor) -> Tensor:
    """The float64 Gram matrix of the rows and, last, the gradient. It adds up over columns."""
    if not len(grad) or not use_kernel("project", grad.device, grad.dtype, len(rows)):
        return _gram_reference(grad, rows)
    return _gram(grad, rows)


def project_by_gram(
    grad: Tensor, rows: Tensor, gram: Tensor, margin: float, ridge: float
) -> Tensor:
    """The projection in plain PyTorch. `gram` may cover more columns than these."""
    gram = gram.cpu()
    if not gram.isfinite().all():
        return grad.new_full(grad.shape, math.nan)
    if not (gram[-1, :-1] < 0).any():
        return grad.clone(memory_format=torch.contiguous_format)

    weights = sent(solve_dual(gram, margin, ridge, grad.dtype), grad.device)
    result = grad.new_empty(grad.shape)
    for columns in _chunks(grad, rows):
        result[columns] = torch.addmv(grad[columns].double(), rows[:, columns].double().T, weights)
    return result


def project_reference(
    grad: Tensor, rows: Tensor, margin: float, ridge: float, *_: object
) -> Tensor:
    return project_by_gram(grad, rows, _gram_reference(grad, rows), margin, ridge)


def _zero_gram(grad: Tensor, rows: Tensor) -> Tensor:
    return grad.new_zeros(len(rows) + 1, len(rows) + 1, dtype=torch.float64)


def _gram_reference(grad: Tensor, rows: Tensor) -> Tensor:
    gram = _zero_gram(grad, rows)
    for columns in _chunks(grad, rows):
        both = torch.cat([rows[:, columns], grad[None, columns]]).double()
        gram += both @ both.T
    return gram


def _chunks(grad: Tensor, rows: Tensor) -> list[slice]:
    width = max(1024, (_CPU_CHUNK if grad.is_cpu else _ACCELERATOR_CHUNK) // (len(rows) + 1))
    return [slice(first, first + width) for first in range(0, len(grad), width)]


@trial_of("project")
def _trial(make: MakeInput) -> list[Tensor]:
    rows = make(3, 70)
    return [gem_project(make(70) - rows.sum(0), rows)]


def _project_body(grad: Tensor, rows: Tensor, margin: float, ridge: float, native: bool) -> Tensor:
    if not native:
        return project_reference(grad, rows, margin, ridge)
    return _project_into(grad, rows, margin, ridge, grad.new_empty(grad.shape))


def _launch_projection(
    grad: Tensor, rows: Tensor, margin: float, ridge: float, out: Tensor
) -> Tensor:
    _launch(grad, rows, margin, ridge, out, None)
    return out


def _launch_gram(grad: Tensor, rows: Tensor) -> Tensor:
    lower = _zero_gram(grad, rows)
    _launch(grad, rows, 0, 0, None, lower)
    return lower + lower.tril(-1).T


def _launch(
    grad: Tensor,
    rows: Tensor,
    margin: float,
    ridge: float,
    result: Tensor | None,
    gram: Tensor | None,
) -> None:
    grad, workspace = grad.contiguous(), None
    if _extension.is_cuda(grad.device):
        with _extension.cuda_target(grad.device) as (index, _):
            size = _extension.cuda.project_workspace_bytes(index, *rows.shape)
        workspace = grad.new_empty(size, dtype=torch.uint8)
    arrays = _extension.addresses(grad, rows, result, workspace, gram)
    _extension.launch("project", grad, *rows.shape, *rows.stride(), margin, ridge, *arrays)


_gram = with_fallback("project", _launch_gram, _gram_reference, _zero_gram)
_project_into = with_fallback(
    "project", _launch_projection, project_reference, lambda *arguments: arguments[-1]
)
_project = define(
    "project(Tensor grad, Tensor rows, float margin, float ridge, bool native) -> Tensor",
    _project_body,
    lambda grad, *_: grad.new_empty(grad.shape),
)
