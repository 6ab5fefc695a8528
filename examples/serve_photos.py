"""Labels photos with an exported `ImageClassifier`. It needs onnxruntime and Pillow, and no torch.

fastcl export model.pt model.onnx
python examples/serve_photos.py model.onnx first.jpg second.png
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

model, *paths = sys.argv[1:]
session = onnxruntime.InferenceSession(model)
facts = {name: json.loads(v) for name, v in session.get_modelmeta().custom_metadata_map.items()}


def pixels_of(path: str) -> np.ndarray:
    """Upright, on white, and resized whole. It is for photos of 8 bits."""
    with Image.open(path) as file:
        photo = ImageOps.exif_transpose(file).convert("RGBA")
    photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo).convert("RGB")
    resampling = Image.Resampling[facts["resample"].upper()]
    return np.asarray(photo.resize((facts["width"], facts["height"]), resampling))


inputs = {"pixels": np.stack([pixels_of(path) for path in paths])}
for probabilities, novelty in zip(*session.run(None, inputs), strict=True):
    print(f"{facts['classes'][probabilities.argmax()]}\t{probabilities.max():.4f}\t{novelty:.4f}")
