"""A model keeps to the encoder that it has learned with."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from commands import run
from media_cases import image_encoder, samples, text_encoder, untaught

from fastcl.estimators import TextClassifier, load
from fastcl.estimators.media.encoder import Encoder

MAKERS = {"text": text_encoder, "images": image_encoder}
COMMIT = 40 * "a"


@pytest.mark.parametrize("medium", MAKERS)
def test_other_weights_of_the_same_width_are_refused(medium, encoders):
    X, y = samples(medium)
    shutil.copytree(encoders[medium], "mine")
    classifier = untaught(medium, encoders, encoder="mine").fit(X, y)
    classifier.save("model.pt")
    other = untaught(medium, encoders, encoder=MAKERS[medium](Path("other"), seed=1)).fit(X, y)
    assert not classifier.has_features_of(other)

    for call in (
        lambda: load("model.pt", encoder="other"),
        lambda: classifier.merge(other),
        lambda: load("model.pt").set_params(encoder="other").partial_fit(X, y),
        lambda: load("model.pt").blank().set_params(encoder="other").fit(X, y),
        lambda: MAKERS[medium](Path("mine"), seed=1) and load("model.pt"),
    ):
        with pytest.raises(ValueError, match="other weights"):
            call()
    copy = load("model.pt", encoder=encoders[medium])
    np.testing.assert_array_equal(copy.predict_proba(X), classifier.predict_proba(X))
    assert classifier.set_params(encoder="other").fit(X, y).has_features_of(other)


def test_the_same_weights_with_another_pooling_or_prompt_are_refused(encoders):
    untaught("text", encoders).fit(*samples("text")).save("model.pt")
    text_encoder(Path("first-token"), pooling="cls")
    text_encoder(Path("prompted"), prompts={"Classification": "visa visa: "})
    for folder in "first-token", "prompted":
        with pytest.raises(ValueError, match="the same weights, but"):
            load("model.pt", encoder=folder)


def test_the_embeddings_are_the_librarys_own():
    from sentence_transformers import SentenceTransformer

    folder = text_encoder(Path("e"), pooling="max", prompts={"q": "hi: "}, default_prompt_name="q")
    X, _ = samples("text")
    ours = TextClassifier(folder)._read(X, None).in_memory().frames
    np.testing.assert_allclose(ours, SentenceTransformer(folder).encode(X), atol=1e-6)


@pytest.fixture
def hub(encoders, monkeypatch):
    """A cache with one model of the Hub, on a machine that is offline."""
    repository = Path("cache/models--acme--tiny").absolute()
    shutil.copytree(encoders["text"], repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    for revision in "main", "v1":
        (repository / "refs" / revision).write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return repository


@pytest.mark.parametrize("name", ["acme/tiny", "acme/tiny@v1"])
def test_a_model_keeps_its_commit_when_the_hub_moves_on(name, hub, encoders):
    X, y = samples("text")
    untaught("text", encoders, encoder=name).fit(X, y).save("model.pt")
    text_encoder(hub / "snapshots" / (40 * "b"), seed=1)
    for revision in "main", "v1":
        (hub / "refs" / revision).write_text(40 * "b")
    assert load("model.pt").score(X, y) == 1
    assert f"Encoder: {name} (commit {COMMIT}" in load("model.pt").summary()


def test_offline_the_error_says_what_to_fetch(hub, encoders, capsys):
    X, y = samples("text")
    untaught("text", encoders, encoder="acme/tiny").fit(X, y).save("model.pt")
    shutil.rmtree(hub)
    Path("new.txt").write_text(X[0])
    error = run(capsys, "predict model.pt new.txt", 1).err
    assert f"hf download acme/tiny --revision {COMMIT} --local-dir FOLDER" in error
    assert "cards" in run(capsys, "inspect model.pt").out
    assert "cards" in run(capsys, f"predict model.pt new.txt --encoder {encoders['text']}").out
    run(capsys, f"learn model.pt new.txt --class cards --encoder {encoders['text']}")
    assert load("model.pt", lazily=True).encoder == "acme/tiny"


@pytest.mark.parametrize(
    ("medium", "file"),
    [("text", "modules.json"), ("text", "config.json"), ("images", "config.json")],
)
def test_code_in_an_encoders_folder_is_never_run(medium, file, encoders):
    folder = Path(shutil.copytree(encoders[medium], "custom"))
    (folder / "custom.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w').close()")
    content = json.loads((folder / file).read_text())
    if file == "modules.json":
        content[1]["type"] = "custom.Pooling"
    else:
        content["model_type"] = "custom"
        content["auto_map"] = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(ValueError, match="which fastcl never runs"):
        untaught(medium, encoders, encoder=folder).fit(*samples(medium))
    assert not Path("ran").exists()


@pytest.mark.parametrize("medium", MAKERS)
def test_an_encoder_of_the_other_kind_is_refused(medium, encoders):
    (other,) = {*MAKERS} - {medium}
    with pytest.raises(ValueError, match="cannot be used"):
        untaught(medium, encoders, encoder=encoders[other]).fit(*samples(medium))


def test_photos_are_encoded_a_lot_at_a_time_and_once(encoders, monkeypatch):
    sizes, encode = [], Encoder.embeddings
    classifier = untaught("images", encoders).fit(*samples("images"))
    monkeypatch.setattr(Encoder, "embeddings", lambda s, x: sizes.append(len(x)) or encode(s, x))
    classifier.partial_fit(*samples("images", count=100))
    assert (sum(sizes), max(sizes) <= 64) == (300, True)
