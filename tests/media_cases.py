"""Small texts, photos and sounds, and encoders of random weights that need no download."""

from pathlib import Path

import numpy as np
import soundfile
import torch
from PIL import Image
from scipy.signal import chirp

from fastcl.estimators import ImageClassifier, SoundClassifier, TextClassifier

WORDS = {
    "cards": ["card", "pin", "blocked", "chip", "stolen"],
    "loans": ["loan", "rate", "mortgage", "interest", "borrow"],
    "trips": ["flight", "hotel", "abroad", "luggage", "visa"],
}
COLOURS = {"cards": (200, 40, 40), "loans": (40, 200, 40), "trips": (40, 40, 200)}
SWEEPS = {"cards": (300, 1200), "loans": (1200, 300), "trips": (2000, 2400)}  # Hz
LABELS = [*WORDS]
MOST_TOKENS = 24


def text_encoder(folder, seed=0, pooling="mean", **prompts):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
    from transformers import BertConfig, BertModel, BertTokenizer

    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *'.,;:?!"=+<>/']
    tokens += [f"##{letter}" for letter in letters] + [w for own in WORDS.values() for w in own]
    torch.manual_seed(seed)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(tokens), num_hidden_layers=1, **shape)
    BertModel(config).save_pretrained(folder)
    BertTokenizer({token: n for n, token in enumerate(tokens)}).save_pretrained(folder)
    modules = [Transformer(str(folder), max_seq_length=MOST_TOKENS), Pooling(32, pooling)]
    model = SentenceTransformer(modules=modules, device="cpu", **prompts)
    model.save(str(folder), create_model_card=False)
    return str(folder)


def image_encoder(folder, seed=0):
    """As it is published for ImageNet: with a head, and with no pooler."""
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessorPil

    torch.manual_seed(seed)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = ViTConfig(image_size=16, patch_size=8, num_hidden_layers=1, **shape)
    config.initializer_range = 0.2
    ViTForImageClassification(config).save_pretrained(folder)
    ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return str(folder)


def text(label, random):
    return " ".join(random.choice(WORDS[label], random.integers(4, 10)))


def photo(label, random):
    noise = random.integers(-30, 30, (*random.integers(12, 30, 2), 3))
    return (noise + COLOURS[label]).astype(np.uint8)


def sound(label, random, rate=16000):
    t = np.arange(int(random.uniform(0.3, 0.5) * rate)) / rate
    start, end = np.multiply(SWEEPS[label], random.uniform(0.95, 1.05))
    return (0.3 * chirp(t, start, t[-1], end) + random.normal(0, 0.003, len(t))).astype(np.float32)


def samples(medium, labels=LABELS, count=8, seed=0):
    random, make = np.random.default_rng(seed), {"text": text, "images": photo, "sound": sound}
    y = [label for label in labels for _ in range(count)]
    return [make[medium](label, random) for label in y], y


def untaught(medium, encoders, **arguments):
    arguments = {"random_state": 0, "features": 200} | arguments
    if medium == "sound":
        return SoundClassifier(**arguments)
    cls = TextClassifier if medium == "text" else ImageClassifier
    return cls(**{"encoder": encoders[medium]} | arguments)


def write_folder(folder, medium, X, y):
    paths = []
    for index, (sample, label) in enumerate(zip(X, y, strict=True)):
        suffix = {"text": "txt", "images": "PNG", "sound": "wav"}[medium]
        paths.append(path := Path(folder, label, f"{index:02}.{suffix}"))
        path.parent.mkdir(parents=True, exist_ok=True)
        if medium == "text":
            path.write_text(sample + "\n")
        elif medium == "images":
            Image.fromarray(sample).save(path)
        else:
            soundfile.write(path, sample, 16000, "FLOAT")
    return paths
