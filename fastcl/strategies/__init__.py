"""Continual-learning methods that fit into the user's own training loop."""

from fastcl._model.batch_format import BatchFormat
from fastcl.strategies._memory.draw import Draw
from fastcl.strategies._memory.reservoir import Reservoir
from fastcl.strategies.agem import AGEM
from fastcl.strategies.base import Options, Strategy
from fastcl.strategies.der import DERPlusPlus
from fastcl.strategies.embedding import EmbeddingRegularization
from fastcl.strategies.episodic import EpisodicStrategy
from fastcl.strategies.ewc import EWC
from fastcl.strategies.gem import GEM
from fastcl.strategies.generated import GeneratedReplay
from fastcl.strategies.lwf import LwF
from fastcl.strategies.naive import Naive
from fastcl.strategies.online_replay import OnlineReplay
from fastcl.strategies.replay import Replay
from fastcl.strategies.si import SI

__all__ = [
    "AGEM",
    "EWC",
    "GEM",
    "SI",
    "BatchFormat",
    "DERPlusPlus",
    "Draw",
    "EmbeddingRegularization",
    "EpisodicStrategy",
    "GeneratedReplay",
    "LwF",
    "Naive",
    "OnlineReplay",
    "Options",
    "Replay",
    "Reservoir",
    "Strategy",
]
