"""Labels sounds with an exported `SoundClassifier`. It needs onnxruntime, soundfile and SciPy.

fastcl export model.pt model.onnx
python examples/serve_sounds.py model.onnx first.wav second.mp3
"""

import json
import sys

import numpy as np
import onnxruntime
import soundfile
from scipy.signal import resample_poly

model, *paths = sys.argv[1:]
session = onnxruntime.InferenceSession(model)
metadata = session.get_modelmeta().custom_metadata_map
classes, rate = json.loads(metadata["classes"]), json.loads(metadata["rate"])

for path in paths:
    channels, file_rate = soundfile.read(path, dtype="float32", always_2d=True)
    samples = resample_poly(channels.mean(1), rate, file_rate)
    inputs = {"samples": samples[None], "lengths": np.array([len(samples)], np.int64)}
    (probabilities,), (novelty,) = session.run(None, inputs)
    print(f"{classes[probabilities.argmax()]}\t{probabilities.max():.4f}\t{novelty:.4f}")
