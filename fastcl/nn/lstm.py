"""An LSTM layer with the interface of `LMN`."""

from typing import Self

import torch
from torch import Tensor, nn

from fastcl._checks import check_sequences, check_state, checked_count
from fastcl._precision import cast
from fastcl.nn._attributes import attributes
from fastcl.ops._direct import try_directly
from fastcl.ops._lengths import checked_lengths
from fastcl.ops._lstm import lstm

State = tuple[Tensor, Tensor]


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

    @classmethod
    def from_torch(cls, lstm: nn.LSTM) -> Self:
        """Makes a layer from a copy of torch's, with its dtype and device.

        The copy always takes the batch first. It has one bias, which is the sum of torch's two.

        Args:
            lstm: An `nn.LSTM` of one layer and one direction, with no projection.
        """
        check_torch_lstm("lstm", lstm)
        with torch.device("meta"):  # Draws no random numbers.
            copy = cls(lstm.input_size, lstm.hidden_size)
        is_learning = any(parameter.requires_grad for parameter in lstm.parameters())
        copy.weight = nn.Parameter(as_matrix(lstm), is_learning)
        return copy.train(lstm.training)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Gives the output at each step, `[B, T, H]`, and at each sequence's end, `[B, H]`.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
        """
        outputs, (last, _) = self.advance(x, lengths=lengths)
        return outputs, cast(last, outputs.dtype)

    def advance(
        self, x: Tensor, state: State | None = None, *, lengths: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Goes on from an earlier call, so that a sequence can come in parts.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
            state: What the last call returned, or None at the start of a sequence.

        Returns:
            The outputs, `[B, T, H]`, and the new state `(h, c)`. Each of those is `[B, H]`, in at
            least float32, and gradients flow through them.

        Example:
            >>> layer, x = LSTM(3, 8), torch.randn(2, 10, 3)
            >>> _, state = layer.advance(x[:, :4])
            >>> later, state = layer.advance(x[:, 4:], state)
            >>> torch.allclose(later, layer(x)[0][:, 4:], atol=1e-6)
            True
        """
        (weight,) = attributes(self, "weight")
        D, H = self.input_size, self.hidden_size
        if results := try_directly("lstm", x, lengths, weight, state, D, H):
            return results
        check_sequences(x, D, weight)
        if state is not None:
            _check_state(state, (x.shape[0], H), weight)
        outputs, state = lstm(x, weight, checked_lengths(lengths, x), state)
        return cast(outputs, weight.dtype), state

    def states(self, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """What the next expert reads at each step, and then the final state, as in `LMN`."""
        return self(x, lengths)

    def orthogonality_penalty(self) -> Tensor:
        """Zero, since an LSTM has no linear memory."""
        return self.weight.new_zeros(())

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


def _check_state(state: State, shape: tuple[int, int], weight: Tensor) -> None:
    if not isinstance(state, (tuple, list)) or len(state) != 2:
        found = f"{len(state)} items" if isinstance(state, (tuple, list)) else type(state).__name__
        raise TypeError(f"state must be the pair (h, c) that advance returned, got {found}")
    check_state("the state's h", state[0], shape, weight)
    check_state("the state's c", state[1], shape, weight)


def check_torch_lstm(name: str, lstm: nn.LSTM) -> None:
    if not isinstance(lstm, nn.LSTM):
        raise TypeError(f"{name} must be an nn.LSTM, got {type(lstm).__name__}")
    if lstm.num_layers != 1 or lstm.bidirectional or lstm.proj_size:
        raise ValueError(f"{name} must have one layer, one direction, no projection; got {lstm}")


@torch.no_grad()
def as_matrix(lstm: nn.LSTM) -> Tensor:
    """A copy of its weights, in the layout of `LSTM.weight`."""
    w_input, w_hidden, *biases = (weight for layer in lstm.all_weights for weight in layer)
    bias = sum(biases, torch.zeros_like(w_hidden[:, 0]))
    return torch.cat([w_input.T, w_hidden.T, bias[None]])


@torch.no_grad()
def initialise_lstm(weight: Tensor) -> None:
    """As torch does, but with the forget gate biased open, which learns long sequences sooner."""
    H = weight.shape[1] // 4
    weight.uniform_(-(H**-0.5), H**-0.5)
    weight[-1, H : 2 * H] += 1
