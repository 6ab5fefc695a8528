"""An LSTM layer with the interface of `LMN`."""

import torch
from torch import Tensor, nn

from fastcl._checks import check_sequences, checked_count
from fastcl._precision import cast, without_autocast
from fastcl.ops._lengths import checked_lengths
from fastcl.ops._lstm import lstm


class LSTM(nn.Module):
    """One LSTM layer that takes padded batches and their lengths.

    `weight` is [D + H + 1, 4H]: input weights, recurrent weights, then the bias, over the input,
    forget, cell and output gates.

    Args:
        input_size: Features per step.
        hidden_size: Units of the layer.

    Example:
        >>> outputs, _ = LSTM(3, 8)(torch.randn(2, 10, 3), torch.tensor([10, 4]))
        >>> outputs.shape
        torch.Size([2, 10, 8])
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_size = D = checked_count("input_size", input_size)
        self.hidden_size = H = checked_count("hidden_size", hidden_size)
        self.weight = nn.Parameter(torch.empty(D + H + 1, 4 * H))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise_lstm(self.weight)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output at each step [B, T, H], and at each sequence's end [B, H]."""
        weight = self.weight
        check_sequences(x, self.input_size, weight)
        with without_autocast(x.device):
            outputs, (last, _) = lstm(x, weight, checked_lengths(lengths, x))
        return cast(outputs, weight.dtype), cast(last, weight.dtype)

    def states(self, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """What the next expert reads at each step, and then the final state, as in `LMN`."""
        return self(x, lengths)

    def orthogonality_penalty(self) -> Tensor:
        """Zero, since an LSTM has no linear memory."""
        return self.weight.new_zeros(())

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


@torch.no_grad()
def initialise_lstm(weight: Tensor) -> None:
    """As torch does, but with the forget gate biased open, which learns long sequences sooner."""
    H = weight.shape[1] // 4
    weight.uniform_(-(H**-0.5), H**-0.5)
    weight[-1, H : 2 * H] += 1
