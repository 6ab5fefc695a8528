"""Stored classifiers of texts, photos and sounds answer as they did. No file here may change."""

import json
import pickle
from pathlib import Path

import numpy as np

from fastcl.estimators import load

STORED = Path(__file__).parents[2] / "stored/classifier-4"
ENCODERS = {"text": STORED / "text-encoder", "images": STORED / "image-encoder"}
TIME = np.arange(6000) / 16000
INPUTS = {
    "text": ["card pin", "a loan", "hotel abroad?", "stolen luggage"],
    "images": [np.arange(60 * n).reshape(-1, 10, 3) ** 2 % 251 for n in range(1, 5)],
    "sound": [np.sin(4000 * n * TIME**2) + np.sin(9e6 * TIME**2) / 9 for n in range(1, 5)],
}


def test_it_answers_as_it_did_and_learns_on(medium):
    expected, X = json.loads((STORED / "expected-media.json").read_text())[medium], INPUTS[medium]
    moved = {"encoder": ENCODERS[medium]} if medium in ENCODERS else {}
    pickled = pickle.loads((STORED / f"{medium}.pickle").read_bytes()).set_params(**moved)
    for classifier in load(STORED / f"{medium}.pt", **moved), pickled:
        np.testing.assert_allclose(np.c_[classifier.answers(X)], expected, atol=1e-3)
        assert classifier.partial_fit(X[3:], ["d"]).predict(X).tolist() == [*"abcd"]
