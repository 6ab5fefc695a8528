"""The sequence autoencoder by which GIM recognises a task."""

from typing import Self

import torch
from torch import Tensor, nn

from fastcl._checks import check_sequences, checked_count
from fastcl._precision import cast, widened
from fastcl.nn._attributes import attributes
from fastcl.nn._by_length import by_length
from fastcl.nn.lstm import as_matrix, check_torch_lstm, initialise_lstm
from fastcl.ops._lengths import checked_lengths, real_steps
from fastcl.ops._scoring import mean_squared_error, reconstruct


class LSTMAutoencoder(nn.Module):
    """Encodes a sequence into an LSTM's final h and c, and unrolls it again from there.

    The decoder receives no input. `encoder` and `decoder` have the layout of `LSTM.weight`, and
    `readout` is [H + 1, D] with its bias last, so that the scoring kernel reads them directly.

    Args:
        input_size: Features per step.
        hidden_size: Units of the encoder, and of the decoder.

    Example:
        >>> LSTMAutoencoder(3, 8)(torch.randn(2, 10, 3)).shape
        torch.Size([2, 10, 3])
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_size = D = checked_count("input_size", input_size)
        self.hidden_size = H = checked_count("hidden_size", hidden_size)
        self.encoder = nn.Parameter(torch.empty(D + H + 1, 4 * H))
        self.decoder = nn.Parameter(torch.empty(H + 1, 4 * H))
        self.readout = nn.Parameter(torch.empty(H + 1, D))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise_lstm(self.encoder)
        initialise_lstm(self.decoder)
        nn.init.uniform_(self.readout, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    @classmethod
    def from_torch(cls, encoder: nn.LSTM, decoder: nn.LSTM, readout: nn.Linear) -> Self:
        """Makes an autoencoder from copies of torch's modules.

        Args:
            encoder: An `nn.LSTM` of one layer and one direction.
            decoder: Another, as wide. Its input weights only meet zeros, and are dropped.
            readout: An `nn.Linear` from the decoder's output to the features.
        """
        _check_torch_modules(encoder, decoder, readout)
        with torch.device("meta"):  # Draws no random numbers.
            copy = cls(encoder.input_size, encoder.hidden_size)
        with torch.no_grad():
            bias = torch.zeros_like(readout.weight[:, 0]) if readout.bias is None else readout.bias
            copy.encoder = nn.Parameter(as_matrix(encoder))
            copy.decoder = nn.Parameter(as_matrix(decoder)[decoder.input_size :].clone())
            copy.readout = nn.Parameter(torch.cat([readout.weight.T, bias[None]]))
        return copy

    def weights(self) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the parameters `encoder`, `decoder` and `readout`."""
        return attributes(self, "encoder", "decoder", "readout")

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Gives the reconstruction `[B, T, D]`, which is zero past each sequence's end.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
        """
        output, lengths = self._reconstruct(x, lengths)
        if lengths is not None:
            output = torch.where(real_steps(lengths, x.shape[1]), output, 0)
        return cast(output, self.encoder.dtype)

    def loss(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Gives the batch's mean of each sample's mean squared error, for training.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
        """
        check_sequences(x, self.input_size, self.weights()[0])
        return by_length(self._errors, x, lengths).mean()

    def _errors(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        output, lengths = self._reconstruct(x, lengths)
        return mean_squared_error(output, widened(x), lengths)

    def _reconstruct(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        encoder, decoder, readout = self.weights()
        check_sequences(x, self.input_size, encoder)
        lengths = checked_lengths(lengths, x)
        return reconstruct(x, encoder, decoder, readout, lengths), lengths

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


def _check_torch_modules(encoder: nn.LSTM, decoder: nn.LSTM, readout: nn.Linear) -> None:
    check_torch_lstm("encoder", encoder)
    check_torch_lstm("decoder", decoder)
    if not isinstance(readout, nn.Linear):
        raise TypeError(f"readout must be an nn.Linear, got {type(readout).__name__}")
    D, H = encoder.input_size, encoder.hidden_size
    if decoder.hidden_size != H:
        raise ValueError(f"decoder must have the encoder's {H} units, got {decoder.hidden_size}")
    if (readout.in_features, readout.out_features) != (H, D):
        raise ValueError(f"readout must map {H} units to {D} features, got {readout}")
