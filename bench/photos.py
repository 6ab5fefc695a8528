"""`fastcl learn` on folders of CIFAR-100, ten classes a call, beside heads on the same embeddings.

    python bench/photos.py CIFAR100.npz            # accuracy; it encodes each photo once
    python bench/photos.py CIFAR100.npz --costs    # time beside the encoder alone, and memory

Logistic regression sees all classes at once, and its penalty is chosen on a fifth of the training
photos. The fine-tuned head sees each call's photos alone, as we do.
"""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize
from vectors import logistic_regression

from fastcl import cli
from fastcl.estimators import ImageClassifier, load
from fastcl.estimators.media.image_encoder import ImageEncoder

CLASSES_IN_CALL, TIMED_PHOTOS, ROUNDS = 10, 100, 3
PEAK = """
import resource, sys
from fastcl.cli import main
main(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""


def written(folder, photos, labels):
    paths = [folder / str(label) / f"{index}.png" for index, label in enumerate(labels)]
    for path, photo in zip(paths, photos, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo).save(path)
    return paths


@contextlib.contextmanager
def recorded_embeddings():
    """By path. The rivals get these, so that nothing is encoded twice."""
    seen, encode = {}, ImageEncoder.embeddings

    def recording(self, photos):
        embeddings = encode(self, photos)
        for photo, embedding in zip(photos, embeddings.numpy(), strict=True):
            seen[str(photo.content)] = embedding
        return embeddings

    with mock.patch.object(ImageEncoder, "embeddings", recording):
        yield seen


def fine_tuned_head(x, y):
    x, y = torch.tensor(x), torch.tensor(y).long()
    head = torch.nn.Linear(x.shape[1], int(y.max()) + 1)
    optimizer = torch.optim.Adam(head.parameters(), 1e-2)
    for call in (y // CLASSES_IN_CALL).unique():
        rows = (y // CLASSES_IN_CALL == call).nonzero()[:, 0]
        for _ in range(10):
            for batch in rows[torch.randperm(len(rows))].split(32):
                logits = head(x[batch])[:, : (call + 1) * CLASSES_IN_CALL]
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(logits, y[batch]).backward()
                optimizer.step()
    return head.requires_grad_(False)


def accuracy(data, folder):
    model, paths, labels = folder / "model.pt", [], []
    with recorded_embeddings() as seen:
        for call in np.unique(data["y_train"] // CLASSES_IN_CALL):
            rows = data["y_train"] // CLASSES_IN_CALL == call
            paths += written(folder / f"call-{call}", data["x_train"][rows], data["y_train"][rows])
            labels += data["y_train"][rows].tolist()
            assert cli.main(["learn", str(model), str(folder / f"call-{call}")]) == 0
        held_out = written(folder / "held-out", data["x_test"], data["y_test"])
        ours = load(model).score(held_out, data["y_test"])

    labels = [label for path, label in zip(paths, labels, strict=True) if str(path) in seen]
    paths = [path for path in paths if str(path) in seen]  # A copy of a photo is not learned.
    x, x_test = (normalize([seen[str(path)] for path in each]) for each in (paths, held_out))
    x, x_test = x.astype(np.float32), x_test.astype(np.float32)
    y, y_test = np.array(labels), data["y_test"]
    is_held = np.arange(len(y)) % 5 == 0
    C = max(
        (1, 3, 10, 30, 100, 1000),
        key=lambda C: logistic_regression(x[~is_held], y[~is_held], C).score(
            x[is_held], y[is_held]
        ),
    )
    tuned = fine_tuned_head(x, y)(torch.tensor(x_test)).argmax(1).numpy()
    print(f"fastcl learn: {ours:.2%}, in a file of {model.stat().st_size / 1e6:.0f} MB")
    print(f"Joint logistic regression: {logistic_regression(x, y, C).score(x_test, y_test):.2%}")
    print(f"Nearest mean: {NearestCentroid().fit(x, y).score(x_test, y_test):.2%}")
    print(f"A fine-tuned head: {np.mean(tuned == y_test):.2%}")


def times(data, folder):
    """The encoder alone is transformers' own processor and model, at its best batch size."""
    from transformers import AutoImageProcessor, AutoModel

    rows = np.flatnonzero(data["y_train"] < CLASSES_IN_CALL)[:TIMED_PHOTOS]
    paths = written(folder / "timed", data["x_train"][rows], data["y_train"][rows])
    classifier = ImageClassifier(verbose=False).fit(paths[:1], [0])
    processor = AutoImageProcessor.from_pretrained(classifier.encoder)
    network = AutoModel.from_pretrained(classifier.encoder)

    def learn():
        classifier.fit(paths, data["y_train"][rows]).predict(paths[:1])  # That solves the model.

    @torch.inference_mode()
    def encode(size):
        for start in range(0, len(paths), size):
            photos = [Image.open(path).convert("RGB") for path in paths[start : start + size]]
            network(**processor(photos, return_tensors="pt"))

    rivals = {"learning": learn, "alone by 4": lambda: encode(4), "alone by 32": lambda: encode(32)}
    seconds = {name: [] for name in rivals}
    for _ in range(ROUNDS):
        for name, rival in rivals.items():
            start = time.perf_counter()
            rival()
            seconds[name].append(time.perf_counter() - start)
    ours, *theirs = map(np.median, seconds.values())
    print({name: np.round(each, 1).tolist() for name, each in seconds.items()})
    print(f"Learning takes {ours / min(theirs):.2f} times as long as the encoder alone.")


def memory(data, folder):
    """With a narrow encoder of random weights, since a photo's memory does not depend on those."""
    from transformers import ViTConfig, ViTImageProcessorPil, ViTModel

    shape = {"hidden_size": 384, "intermediate_size": 64, "num_hidden_layers": 1, "patch_size": 56}
    with contextlib.redirect_stderr(io.StringIO()):
        ViTModel(ViTConfig(**shape)).save_pretrained(folder / "encoder")
    ViTImageProcessorPil().save_pretrained(folder / "encoder")
    for count in 2500, 5000, 10_000:
        photos = folder / f"first-{count}"
        written(photos, data["x_train"][:count], data["y_train"][:count] % CLASSES_IN_CALL)
        command = ["learn", folder / f"{count}.pt", photos, "--encoder", folder / "encoder"]
        output = subprocess.check_output([sys.executable, "-c", PEAK, *command], text=True)
        print(f"{count:,} photos: a peak of {output.split()[-1]} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--costs", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with np.load(arguments.file) as content, tempfile.TemporaryDirectory() as folder:
        data = dict(content)
        for measure in (memory, times) if arguments.costs else (accuracy,):
            measure(data, Path(folder))


if __name__ == "__main__":
    main()
