"""The gradient projection of Gradient Episodic Memory."""

import math

import torch
from torch import Tensor

from fastcl._checks import check_tensors, checked_non_negative
from fastcl._devices import has_float64, sent
from fastcl._precision import cast, widened
from fastcl.ops import _extension
from fastcl.ops._backend import use_kernel
from fastcl.ops._dual import solve_dual
from fastcl.ops._guard import MakeInput, trial_of
from fastcl.ops._library import define

# The reference widens this much to float64 at a time: what stays in a CPU's cache, and on an
# accelerator enough to outweigh the launches.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**18, 2**24


def gem_project(
    grad: Tensor, memory_grads: Tensor, *, margin: float = 0.0, ridge: float = 0.0
) -> Tensor:
    """Returns the vector nearest to `grad` that opposes no row of `memory_grads`.

    With g = `grad` [P] and G = `memory_grads` [K, P]: if no entry of G g is negative, the result
    is a copy of g. Otherwise it is g + G'v, where v minimises

        v'(G G' + ridge I) v / 2 + (G g)'v   over v >= margin.

    The defaults give the exact projection, whatever the scale and rank of G. The GEM paper's
    runs use `margin=0.5, ridge=1e-3`. The result is detached, and non-finite if an input is.
    """
    check_tensors(("grad", grad, "P"), ("memory_grads", memory_grads, "KP"))
    margin, ridge = checked_non_negative("margin", margin), checked_non_negative("ridge", ridge)
    inputs = widened(grad.detach()), widened(memory_grads.detach())
    native = use_kernel("project", grad.device, inputs[0].dtype, memory_grads.shape[0])
    if not has_float64(grad.device):  # The guarantees rest on sums in float64.
        on_cpu = gem_project(grad.cpu(), memory_grads.cpu(), margin=margin, ridge=ridge)
        return on_cpu.to(grad.device)
    return cast(_project(*inputs, margin, ridge, native), grad.dtype)


def gram_of(grad: Tensor, rows: Tensor) -> Tensor:
    """The float64 Gram matrix of the rows and, last, the gradient. It adds up over columns."""
    if not len(grad) or not use_kernel("project", grad.device, grad.dtype, len(rows)):
        return _gram_reference(grad, rows)
    lower = grad.new_zeros(len(rows) + 1, len(rows) + 1, dtype=torch.float64)
    _launch(grad, rows, 0, 0, None, lower)
    return lower + lower.tril(-1).T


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


def project_reference(grad: Tensor, rows: Tensor, margin: float, ridge: float) -> Tensor:
    return project_by_gram(grad, rows, _gram_reference(grad, rows), margin, ridge)


def _gram_reference(grad: Tensor, rows: Tensor) -> Tensor:
    gram = grad.new_zeros(len(rows) + 1, len(rows) + 1, dtype=torch.float64)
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
    _launch(grad, rows, margin, ridge, result := grad.new_empty(grad.shape), None)
    return result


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


_project = define(
    "project(Tensor grad, Tensor rows, float margin, float ridge, bool native) -> Tensor",
    _project_body,
    lambda grad, *_: grad.new_empty(grad.shape),
)
