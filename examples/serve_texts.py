"""Labels texts with an exported `TextClassifier`. It needs only onnxruntime and tokenizers.

fastcl export model.pt model.onnx
python examples/serve_texts.py model.onnx "Where is my card?" "Close my account"
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

model, *texts = sys.argv[1:]
session = onnxruntime.InferenceSession(model)
metadata = session.get_modelmeta().custom_metadata_map
classes, prompt = json.loads(metadata["classes"]), json.loads(metadata["prompt"])

tokenizer = Tokenizer.from_file(
    str(Path(model).with_suffix(".tokenizer.json"))
)  # It pads and cuts.
encodings = tokenizer.encode_batch([prompt + text for text in texts])
inputs = {
    "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
    "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
}

for probabilities, novelty in zip(*session.run(None, inputs), strict=True):
    print(f"{classes[probabilities.argmax()]}\t{probabilities.max():.4f}\t{novelty:.4f}")
