"""CLINC150 and Banking77 as MiniLM's embeddings, from a folder of their CSV files."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CACHE = Path(__file__).parents[1] / "build/bench"


@torch.no_grad()
def embedded(texts):
    """The mean over each text's tokens, at unit length."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)
    vectors = torch.empty(len(texts), model.config.hidden_size)
    for rows in torch.tensor([*map(len, texts)]).argsort().split(256):
        batch = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
        states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        vectors[rows] = torch.nn.functional.normalize(states.sum(1))
    return vectors.numpy()


def read(folder, name):
    """The embeddings of a file's first column, and its second column."""
    table, cached = pd.read_csv(folder / f"{name}.csv"), CACHE / f"{name}.npy"
    if not cached.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(cached, embedded(table.iloc[:, 0].tolist()))
    return np.load(cached), table.iloc[:, 1].to_numpy(str)


def splits(folder, name):
    """For training, validation and testing. Banking77 gives every fifth of its training samples."""
    train, test = read(folder, f"{name}-train"), read(folder, f"{name}-test")
    if name == "clinc150":
        return train, read(folder, "clinc150-val"), test
    is_held_out = np.arange(len(train[1])) % 5 == 0
    return [part[~is_held_out] for part in train], [part[is_held_out] for part in train], test
