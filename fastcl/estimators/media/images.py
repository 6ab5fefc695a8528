"""The classifier of photos."""

from typing import Any

import torch

from fastcl.estimators.media.encoder import Encoder
from fastcl.estimators.media.encoding import FEATURES, EncodingClassifier, Location


class ImageClassifier(EncodingClassifier):
    """Classifies photos through an encoder, and goes on learning. It needs the extra `images`.

    `X` is a list of paths, Pillow images or arrays. An array is `[H, W]`, or has 1, 3 or 4 channels
    last or first. Its white is 1 for floats, 65,535 for uint16, and 255 for other integers.

    Args:
        encoder: A vision model for transformers: a folder, or a name on the Hugging Face Hub with
            an optional `@revision`.
        device: Where the encoder runs. By default that is a GPU, if there is one.
        features: The random waves of each embedding. The model grows with their square.
        max_novelty: Above this `novelty`, a sample is of no known class. `save` keeps it.
        random_state: Seeds the waves.
        verbose: Whether to show a progress bar, once encoding has taken two seconds.

    Attributes:
        encoder_: The `name`, `commit` and `digest` of the encoder that it has learned with.

    Example:
        >>> from sklearn.datasets import load_sample_images
        >>> temple, flower = load_sample_images().images
        >>> clf = ImageClassifier(random_state=0).partial_fit([temple], ["temple"])
        >>> clf.partial_fit([flower], ["flower"]).predict([temple[:, :400]]).tolist()
        ['temple']
    """

    method = "images"
    _stored_as = "ImageClassifier"

    def __init__(
        self,
        encoder: Location = "facebook/dinov2-small",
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
        from fastcl.estimators.media.image_encoder import ImageEncoder

        return ImageEncoder(name, commit, device)
