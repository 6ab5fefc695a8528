"""The classifier of texts."""

from typing import Any

import torch

from fastcl.estimators.media.encoder import Encoder
from fastcl.estimators.media.encoding import FEATURES, EncodingClassifier, Location


class TextClassifier(EncodingClassifier):
    """Classifies texts through a frozen encoder, and goes on learning. It needs the extra `text`.

    `X` is a list or a column of strings.

    Args:
        encoder: A model for sentence-transformers: a folder, or a name on the Hugging Face Hub with
            an optional `@revision`. The default reads English.
        device: Where the encoder runs. By default that is a GPU, if there is one.
        features: The random waves of each embedding. The model grows with their square.
        max_novelty: Above this `novelty`, a sample is of no known class. `save` keeps it.
        random_state: Seeds the waves.
        verbose: Whether to show a progress bar, once encoding has taken two seconds.

    Attributes:
        encoder_: The `name`, `commit` and `digest` of the encoder that it has learned with.

    Example:
        >>> clf = TextClassifier(random_state=0)
        >>> _ = clf.partial_fit(["I lost my card", "Where is my parcel?"], ["card", "delivery"])
        >>> _ = clf.partial_fit(["I want my money back"], ["refund"])
        >>> clf.predict(["The package has not arrived", "Please refund me"]).tolist()
        ['delivery', 'refund']
    """

    method = "text"
    _stored_as = "TextClassifier"

    def __init__(
        self,
        encoder: Location = "sentence-transformers/all-mpnet-base-v2",
        *,
        device: str | torch.device | None = None,
        features: int = FEATURES,
        max_novelty: float | None = None,
        random_state: Any = None,
        verbose: bool = True,
    ) -> None:
        self.encoder, self.device, self.features = encoder, device, features
        self.max_novelty, self.random_state, self.verbose = max_novelty, random_state, verbose

    def _new_encoder(self, name: str, commit: str | None, device: torch.device) -> Encoder:
        from fastcl.estimators.media.text_encoder import TextEncoder

        return TextEncoder(name, commit, device)
