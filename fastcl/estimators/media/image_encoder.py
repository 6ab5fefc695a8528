"""A vision model of transformers. It sees the whole photo, resized to the shape that it expects."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastcl._errors import needing
from fastcl.data.media.photos import check_photo, read_photo
from fastcl.estimators.export.front_ends import Network
from fastcl.estimators.inputs import plain
from fastcl.estimators.media.encoder import Encoder

with needing("images", "encoding photos"):
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModel

_RESAMPLING = Image.Resampling.BICUBIC


class _Photo(NamedTuple):
    content: Any
    name: str


class ImageEncoder(Encoder):
    def __init__(self, name: str, commit: str | None, device: torch.device) -> None:
        self.lot = 4 if device.type == "cpu" else 64  # A larger batch would leave the CPU's cache.
        super().__init__(name, commit, device)

    def checked(self, X: Any) -> list[_Photo]:
        if isinstance(X, str | os.PathLike | Image.Image):
            X = [X]
        if getattr(X, "ndim", 0) == 3 and X.shape[2] in (3, 4):
            raise ValueError(f"X has the shape of one photo, {[*X.shape]}; put it in a list")
        if hasattr(X, "columns"):
            X = X.squeeze("columns").to_numpy()
        photos = [_Photo(content, f"photo {index}") for index, content in enumerate(X)]
        if not photos:
            raise ValueError("X must hold at least one photo")
        for content, name in photos:
            check_photo(plain(content), name)
        return photos

    def exported(self) -> Network:
        height, width = self._size
        return Network(
            self.network,
            inputs={"pixels": torch.zeros(2, height, width, 3, dtype=torch.uint8)},
            free_axes=("B",),
            facts={"height": height, "width": width, "resample": _RESAMPLING.name.lower()},
        )

    def _opened(self, folder: Path) -> nn.Module:
        safely: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        model, report = AutoModel.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **safely
        )
        if missing := [name for name in report["missing_keys"] if "pooler" not in name]:
            raise ValueError(f"its file lacks weights such as {min(missing)}")

        # Four flat colours show the size that its processor gives, and how that scales a pixel.
        processor = AutoImageProcessor.from_pretrained(folder, **safely)
        colours = [Image.new("RGB", (256, 256), c) for c in ("black", "red", "lime", "blue")]
        values = processor(colours, return_tensors="pt")["pixel_values"].float()
        _, _, height, width = values.shape
        self._size = height, width
        black, primaries = values[:, :, height // 2, width // 2].split([1, 3])
        return _OfPixels(getattr(model, "vision_model", model), (primaries - black) / 255, black)

    def _probe(self) -> _Photo:
        rows, columns = np.indices((64, 64))
        return _Photo(np.dstack([4 * rows, 4 * columns, 255 * (rows // 8 % 2)]), "the probe")

    def _embeddings(self, samples: Sequence[_Photo]) -> Tensor:
        photos = (read_photo(plain(content), name) for content, name in samples)
        pixels = np.stack([np.asarray(p.resize(self._size[::-1], _RESAMPLING)) for p in photos])
        return self.network(torch.from_numpy(pixels).to(self.device))


class _OfPixels(nn.Module):
    """From uint8 [B, H, W, 3] to the model's pooled output, or else its class token."""

    gains: Tensor
    black: Tensor

    def __init__(self, model: Any, gains: Tensor, black: Tensor) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("gains", gains, persistent=False)
        self.register_buffer("black", black, persistent=False)
        if any(
            isinstance(layer, nn.Linear)
            for layer in getattr(model, "pooler", nn.Identity()).modules()
        ):
            model.pooler = None  # Most files lack its weights, so it would be a random layer.

    def forward(self, pixels: Tensor) -> Tensor:
        values = pixels.float() @ self.gains + self.black
        outputs = self.model(pixel_values=values.permute(0, 3, 1, 2))
        pooled = outputs.get("pooler_output")
        return outputs["last_hidden_state"][:, 0] if pooled is None else pooled.flatten(1)
