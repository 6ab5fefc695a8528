"""CIFAR-10 and CIFAR-100, split by class, with the task given."""

from functools import partial
from pathlib import Path

from fastcl.data import DataError, Images, LabelledData, read_cifar, read_image_npz
from fastcl.data.downloads import locate
from fastcl.experiments.recipe import IMAGES, Preset
from fastcl.experiments.scenarios.images import split_images
from fastcl.experiments.scenarios.scenario import EMBEDDING_PAPER, PAPERS_GEM, Scenario, marked

_CIFAR = EMBEDDING_PAPER.changed(epochs=10.0, scaling="fitted", task_incremental=True)
_CIFAR10 = Preset(
    _CIFAR.changed(batch_size=32, hidden_size=32, kaf_kernel="softplus").recipe,
    {**_CIFAR.by_method, "embedding": {"sample_size": 30}},
)
_CIFAR100 = Preset(
    _CIFAR.changed(tasks=10, hidden_size=64, embedding_strength=5.0).recipe,
    {
        **_CIFAR.by_method,
        "embedding": {"sample_size": 50},
        "gem": {"memory_size": 500, **PAPERS_GEM},
    },
)
_QUICK_CIFAR = {"steps": 30, "hidden_size": 16, "sample_size": 16, "test_samples": 200}


def load_cifar(classes: int, data: Path | None) -> LabelledData[Images]:
    patterns = [f"cifar-{classes}-{end}" for end in ("binary*", "python*", "batches-*")]
    path = locate(f"cifar{classes}", [*patterns, f"cifar{classes}.npz"], data)
    if path.suffix == ".npz":
        return marked(read_image_npz(path), 50_000)
    loaded = read_cifar(path)
    if (len(loaded.class_names) > 10) != (classes == 100):
        raise DataError(f"{path}: has {len(loaded.class_names)} classes, so is not CIFAR-{classes}")
    return marked(loaded, 50_000)


def _scenario(summary: str, classes: int, paper: Preset) -> Scenario:
    return Scenario(
        summary,
        IMAGES,
        {"paper": paper, "quick": paper.changed(**_QUICK_CIFAR)},
        lambda data: [load_cifar(classes, data)],
        partial(split_images, is_convolutional=True),
    )


SPLIT_CIFAR10 = _scenario("CIFAR-10 in five tasks, with the task given", 10, _CIFAR10)
SPLIT_CIFAR100 = _scenario("CIFAR-100 in ten tasks, with the task given", 100, _CIFAR100)
