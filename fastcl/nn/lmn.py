"""The Linear Memory Network."""

from typing import Any

import torch
from torch import Tensor, nn

from fastcl._checks import checked_count
from fastcl._precision import widened, without_autocast
from fastcl.nn._attributes import attributes
from fastcl.nn._contraction import Contraction
from fastcl.ops import lmn
from fastcl.ops._lmn import continue_lmn
from fastcl.ops._recurrence import rounding_of_memory


class LMN(nn.Module):
    """A tanh layer beside a linear memory; `fastcl.ops.lmn` has the equations.

    The memory matrix `w_mm` starts orthogonal.

    From "Linear Memory Networks" (Bacciu, Carta and Sperduti, 2019).

    Args:
        input_size: Features per step.
        hidden_size: Units of the tanh layer.
        memory_size: Units of the memory; `hidden_size` by default.
        stable_memory: Keeps the memory from exploding, whatever an optimizer does to `w_mm`. The
            equations then take `weights()`. A loaded state brings the form in which it was saved.

    Example:
        >>> memory, last = LMN(3, 8, 5)(torch.randn(2, 10, 3), lengths=torch.tensor([10, 4]))
        >>> memory.shape, last.shape
        (torch.Size([2, 10, 5]), torch.Size([2, 5]))
    """

    # A factor on each column of `w_xh`, and then of `w_mh`. Only the stable form has them, so their
    # presence tells a state's form.
    scales: Tensor | None

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        memory_size: int | None = None,
        *,
        stable_memory: bool = False,
    ) -> None:
        super().__init__()
        self.input_size = D = checked_count("input_size", input_size)
        self.hidden_size = H = checked_count("hidden_size", hidden_size)
        self.memory_size = M = (
            H if memory_size is None else checked_count("memory_size", memory_size)
        )
        self.w_xh = nn.Parameter(torch.empty(H, D))
        self.w_mh = nn.Parameter(torch.empty(H, M))
        self.w_hm = nn.Parameter(torch.empty(M, H))
        self.w_mm = nn.Parameter(torch.empty(M, M))
        self.b_h = nn.Parameter(torch.empty(H))
        self.b_m = nn.Parameter(torch.empty(M))
        self.register_buffer("scales", torch.ones(D + M) if stable_memory else None)
        self._contraction = Contraction()
        self.reset_parameters()

    @property
    def stable_memory(self) -> bool:
        """Whether it has the stable form."""
        return self.scales is not None

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for weight in (self.w_xh, self.w_mh, self.w_hm):
            bound = weight.shape[1] ** -0.5
            weight.uniform_(-bound, bound)
        self.w_hm.mul_(0.3)  # The memory forgets nothing yet, so small writes delay saturation.
        self.w_mm.copy_(nn.init.orthogonal_(widened(self.w_mm)))  # QR has no half precision.
        self.b_h.zero_()
        self.b_m.zero_()
        if self.scales is not None:
            self.scales.fill_(1)

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, m0: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Gives the memory at each step, `[B, T, M]`, and at each sequence's end, `[B, M]`.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
            m0: The memory before the first step, `[B, M]`. By default it is zero.
        """
        memory, _, last = self.states(x, lengths, m0)
        return memory, last

    def advance(
        self, x: Tensor, state: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Goes on from an earlier call, so that a sequence can come in parts.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
            state: What the last call returned, or None at the start of a sequence.

        Returns:
            The memory at each step, `[B, T, M]`, and the new state. That is the last memory,
            `[B, M]`, in at least float32, and gradients flow through it.

        Example:
            >>> layer, x = LMN(3, 8), torch.randn(2, 10, 3)
            >>> _, state = layer.advance(x[:, :4])
            >>> later, state = layer.advance(x[:, 4:], state)
            >>> torch.allclose(later, layer(x)[0][:, 4:], atol=1e-5)
            True
        """
        memory, _, state = continue_lmn(x, self.weights(), state, lengths, "state")
        return memory, state

    def states(
        self, x: Tensor, lengths: Tensor | None = None, m0: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gives `memory`, `hidden` and `last`, as `fastcl.ops.lmn` returns them.

        Args:
            x, lengths, m0: As for `forward`.
        """
        return lmn(x, *self.weights(), m0=m0, lengths=lengths)

    def weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Gives the six that `fastcl.ops.lmn` takes, which in the paper's form are parameters."""
        weights = attributes(self, "w_xh", "w_mh", "w_hm", "w_mm", "b_h", "b_m")
        scales = self.scales
        if scales is None:
            return weights
        w_xh, w_mh, w_hm, w_mm, b_h, b_m = weights
        if torch.is_grad_enabled():
            scales = scales.clone()  # DistributedDataParallel rewrites buffers that a graph needs.
        on_input, on_memory = scales.split_with_sizes([self.input_size, self.memory_size])
        w_mm = self._contraction(w_mm, rounding_of_memory(w_mm, self.hidden_size))
        return w_xh * on_input, w_mh * on_memory, w_hm, w_mm, b_h, b_m

    @torch.no_grad()
    def _take_paper_form(self) -> None:
        """Makes `weights()` the parameters, for a layer that will learn no more."""
        w_xh, w_mh, _, w_mm, _, _ = self.weights()
        self.w_xh.copy_(w_xh)
        self.w_mh.copy_(w_mh)
        self.w_mm.copy_(w_mm)
        self.scales, self._contraction = None, Contraction()

    def orthogonality_penalty(self) -> Tensor:
        """Gives the squared Frobenius norm of `w_mm w_mm' - I`.

        On its copy task, the GIM paper weights that by 0.1.
        """
        w_mm = widened(self.w_mm)
        with without_autocast(w_mm.device):
            identity = torch.eye(self.memory_size, dtype=w_mm.dtype, device=w_mm.device)
            return (w_mm @ w_mm.T - identity).square().sum()

    def extra_repr(self) -> str:
        form = ", stable_memory=True" if self.stable_memory else ""
        return f"{self.input_size}, {self.hidden_size}, memory_size={self.memory_size}{form}"

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        if (
            f"{prefix}w_mm" in state_dict
            and (f"{prefix}scales" in state_dict) != self.stable_memory
        ):
            width = self.input_size + self.memory_size
            self.scales = None if self.stable_memory else self.w_mm.new_ones(width)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_contraction": Contraction()} | state)
        self._buffers.setdefault("scales", None)  # Earlier releases pickled the paper's form.
