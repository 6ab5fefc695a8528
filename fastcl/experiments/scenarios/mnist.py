"""MNIST, permuted or split."""

from functools import partial
from pathlib import Path

from fastcl.data import Images, LabelledData, read_image_npz, read_mnist
from fastcl.data.downloads import fetch, locate
from fastcl.data.idx import find_idx
from fastcl.experiments.recipe import IMAGES
from fastcl.experiments.scenarios.images import permuted_images, split_images
from fastcl.experiments.scenarios.scenario import EMBEDDING_PAPER, Scenario, marked

_SHORT = {"train_samples": 2000, "test_samples": 500}

# The paper names no initialisation. From torch's, SGD at this rate idles for half a task.
_PERMUTED = EMBEDDING_PAPER.changed(
    tasks=4, epochs=20.0, optimizer="sgd", hidden_size=400, init="glorot", si_strength=1.0
)
_PERMUTED_TUNED = _PERMUTED.changed(
    epochs=2.0,
    scaling="fitted",
    batch_size=128,
    optimizer="adam",
    schedule="cosine",
    init="torch",
    embedding_strength=5.0,
    two_step=False,
)
_PERMUTED_PRESETS = {
    "paper": _PERMUTED,
    "tuned": _PERMUTED_TUNED,
    "quick": _PERMUTED_TUNED.changed(epochs=3.0, **_SHORT),
}

_SPLIT = _PERMUTED_TUNED.changed(tasks=5, project_step=True)
_SPLIT_PRESETS = {"default": _SPLIT, "quick": _SPLIT.changed(epochs=3.0, **_SHORT)}


def load_mnist(data: Path | None) -> LabelledData[Images]:
    path = locate("mnist", ("train-images?idx3-ubyte*", "mnist.npz"), data)
    if path.suffix == ".npz":
        return marked(read_image_npz(path), 60_000)
    folder = path.parent
    if data is None and not find_idx(folder, "t10k-labels-idx1-ubyte"):
        fetch("mnist", folder)  # An earlier download broke off.
    return marked(read_mnist(folder), 60_000)


PERMUTED_MNIST = Scenario(
    "MNIST under four orders of its pixels",
    IMAGES,
    _PERMUTED_PRESETS,
    lambda data: [load_mnist(data)],
    permuted_images,
    splits_classes=False,
)
SPLIT_MNIST = Scenario(
    "MNIST, two digits to a task, with one head",
    IMAGES,
    _SPLIT_PRESETS,
    lambda data: [load_mnist(data)],
    partial(split_images, is_convolutional=False),
)
