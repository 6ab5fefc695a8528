"""An exported classifier answers as it does in Python, by the examples that users copy."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from commands import run
from helpers import run_python
from media_cases import MOST_TOKENS, samples, text_encoder, untaught, write_folder

ROOT = Path(__file__).parents[3]
EXAMPLES = {"text": "serve_texts.py", "images": "serve_photos.py", "sound": "serve_sounds.py"}


def assert_served_alike(classifier, medium, X, capsys):
    classifier.save("model.pt")
    run(capsys, "export model.pt model.onnx")
    result = run_python(
        f"import runpy, sys; sys.argv[1:] = {['model.onnx', *map(str, X)]}\n"
        f"runpy.run_path({str(ROOT / 'examples' / EXAMPLES[medium])!r})\n"
        "assert {*sys.modules}.isdisjoint({'torch', 'fastcl', 'transformers'})"
    )
    assert result.returncode == 0, result.stderr
    labels, *numbers = zip(*map(str.split, result.stdout.splitlines()), strict=True)
    probabilities, novelty = classifier.answers(X)
    assert [*labels] == classifier.predict(X).tolist()
    np.testing.assert_allclose(np.array(numbers, float), [probabilities.max(1), novelty], atol=1e-3)
    assert str(ROOT).encode() not in Path("model.onnx").read_bytes()


def muddled(medium, encoders):
    """Its probabilities are far from 0 and 1, so that a difference shows."""
    X, y = samples(medium)
    return untaught(medium, encoders).fit(X, np.random.default_rng(0).permutation(y))


@pytest.mark.filterwarnings("ignore:.* texts were cut")
def test_texts_are_served_with_their_prompt(capsys):
    folder = text_encoder(Path("encoder"), prompts={"q": "visa: "}, default_prompt_name="q")
    X = [*samples("text", count=1, seed=1)[0], "Pin", MOST_TOKENS * "loan rate ", "hotel?"]
    assert_served_alike(muddled("text", {"text": folder}), "text", X, capsys)


@pytest.mark.parametrize("medium", ["images", "sound"])
def test_files_are_served(medium, encoders, capsys):
    paths = write_folder("new", medium, *samples(medium, count=1, seed=1))
    assert_served_alike(muddled(medium, encoders), medium, paths, capsys)


def test_a_batch_of_sounds_may_have_any_padding():
    classifier, (X, _) = muddled("sound", {}), samples("sound", count=1, seed=1)
    X = [X[0], np.pad(X[1], (3000, 777)), X[2][:480], np.zeros(2000, np.float32)]
    X.append(np.sin(np.pi / 20 * np.arange(8000)).astype(np.float32))  # Each frame is the same.
    classifier.export_onnx("model.onnx")
    padded = np.stack([np.pad(x, (0, 16000 - len(x)), constant_values=9) for x in X])
    inputs = {"samples": padded, "lengths": np.array([*map(len, X)])}
    served = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
    np.testing.assert_allclose(np.c_[tuple(served)], np.c_[classifier.answers(X)], atol=1e-3)


@pytest.mark.deep
@pytest.mark.parametrize("medium", ["text", "images"])
def test_the_default_encoders_are_served(medium, capsys):
    (X, y), new = samples(medium), samples(medium, count=1, seed=1)
    default = type(untaught(medium, {medium: ""}))(random_state=0)
    new = new[0] if medium == "text" else write_folder("new", medium, *new)
    assert_served_alike(default.fit(X, np.roll(y, 4)), medium, new, capsys)
