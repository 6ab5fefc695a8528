"""Recurrent modules, Gated Incremental Memories, task heads and the kernel activation function."""

from fastcl.nn.analytic import AnalyticGate
from fastcl.nn.autoencoder import LSTMAutoencoder
from fastcl.nn.gate import AutoencoderGate
from fastcl.nn.gim import GIM
from fastcl.nn.heads import MultiHeadClassifier, TaskMask
from fastcl.nn.kaf import KAF
from fastcl.nn.lmn import LMN
from fastcl.nn.lstm import LSTM
from fastcl.nn.progressive import ProgressiveRNN
from fastcl.nn.ridge import RidgeHead

__all__ = [
    "GIM",
    "KAF",
    "LMN",
    "LSTM",
    "AnalyticGate",
    "AutoencoderGate",
    "LSTMAutoencoder",
    "MultiHeadClassifier",
    "ProgressiveRNN",
    "RidgeHead",
    "TaskMask",
]
