"""Features turn a sample into columns, through random weights that need no data and never learn.

They are drawn from a seed and a shape alone, so any two models with those have the same ones.
"""

from fastcl.analytic.features.base import Columns, Features, Head
from fastcl.analytic.features.embeddings import EmbeddingFeatures
from fastcl.analytic.features.sequences import SequenceFeatures
from fastcl.analytic.features.sounds import SoundFeatures
from fastcl.analytic.features.vectors import VectorFeatures

__all__ = [
    "Columns",
    "EmbeddingFeatures",
    "Features",
    "Head",
    "SequenceFeatures",
    "SoundFeatures",
    "VectorFeatures",
]
