"""The settings of each scenario. `paper` follows the paper; `tuned` and `quick` are ours."""

from fastcl.experiments.recipe import Preset, Recipe

_WHOLE_MEMORY = {"sample_size": 0}

OWN_DATA = Preset(Recipe(), {"gem": _WHOLE_MEMORY, "agem": _WHOLE_MEMORY})
SEQUENCES = {"default": OWN_DATA, "quick": OWN_DATA.changed(steps=100, test_samples=500)}

# The GIM paper gives no lengths of training, so `steps` is ours throughout.
_GIM_PAPER = OWN_DATA.changed(
    scaling="fixed",
    batch_size=4,
    optimizer="rmsprop",
    learning_rate=3e-5,
    schedule="constant",
    momentum=0.9,
    weight_decay=1e-3,
    clip_norm=5.0,
    memory_start="orthogonal",
    gate_learning_rate=1e-4,
    gate_weight_decay=1e-3,
)

_COPY_RECIPE = _GIM_PAPER.changed(
    tasks=6, steps=50_000, batch_size=3, weight_decay=0.0, hidden_size=128, orthogonality=0.1
).recipe
_COPY_TUNED = Preset(_COPY_RECIPE).changed(
    steps=3000,
    batch_size=16,
    optimizer="adam",
    learning_rate=2e-3,
    schedule="cosine",
    clip_norm=1.0,
)
COPY = {
    "paper": Preset(_COPY_RECIPE, {"lstm": {"hidden_size": 256}, "a-lstm": {"hidden_size": 256}}),
    "tuned": _COPY_TUNED,
    "quick": _COPY_TUNED.changed(tasks=2, steps=1000, test_samples=100),
}

STROKE_DIGITS = {
    "paper": _GIM_PAPER.changed(steps=10_000, gate_size=40),
    "tuned": OWN_DATA,
    "quick": OWN_DATA.changed(steps=150, test_samples=500),
}

_STROKE_SEQUENCES_TUNED = OWN_DATA.changed(tasks=3, steps=4000, batch_size=16, learning_rate=6e-4)
STROKE_SEQUENCES = {
    "paper": _GIM_PAPER.changed(tasks=3, steps=50_000, gate_size=200),
    "tuned": _STROKE_SEQUENCES_TUNED,
    "quick": _STROKE_SEQUENCES_TUNED.changed(steps=300, test_samples=200),
}

AUDIOSET = {
    "paper": _GIM_PAPER.changed(
        tasks=4,
        steps=10_000,
        hidden_size=32,
        gate_size=200,
        gate_learning_rate=3e-5,
        gate_weight_decay=0.0,
    ),
    "tuned": OWN_DATA.changed(tasks=4),
    "quick": OWN_DATA.changed(tasks=4, steps=100),
}

# The paper gives no strength for EWC: 1,000 is the default in its authors' code.
_EMBEDDING_PAPER = Preset(
    Recipe(
        scaling="fixed",
        batch_size=64,
        learning_rate=1e-3,
        schedule="constant",
        clip_norm=0.0,
        memory_size=100,
        ridge=1e-3,
        ewc_strength=1e3,
        ewc_decay=1.0,
        si_strength=0.01,
        two_step=True,
    ),
    {"gem": {"memory_size": 200, **_WHOLE_MEMORY}, "agem": _WHOLE_MEMORY},
)
_SHORT = {"train_samples": 2000, "test_samples": 500}

# The paper names no initialisation. From torch's, SGD at this rate idles for half a task.
_PERMUTED = _EMBEDDING_PAPER.changed(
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
PERMUTED_MNIST = {
    "paper": _PERMUTED,
    "tuned": _PERMUTED_TUNED,
    "quick": _PERMUTED_TUNED.changed(epochs=3.0, **_SHORT),
}

_SPLIT_MNIST = _PERMUTED_TUNED.changed(tasks=5)
SPLIT_MNIST = {"default": _SPLIT_MNIST, "quick": _SPLIT_MNIST.changed(epochs=3.0, **_SHORT)}

_CIFAR = _EMBEDDING_PAPER.changed(epochs=10.0, scaling="fitted", task_incremental=True)
_CIFAR10 = Preset(
    _CIFAR.changed(batch_size=32, hidden_size=32, kaf_kernel="softplus").recipe,
    {**_CIFAR.by_method, "embedding": {"sample_size": 30}},
)
_CIFAR100 = Preset(
    _CIFAR.changed(tasks=10, hidden_size=64, embedding_strength=5.0).recipe,
    {
        **_CIFAR.by_method,
        "embedding": {"sample_size": 50},
        "gem": {"memory_size": 500, **_WHOLE_MEMORY},
    },
)
_QUICK_CIFAR = {"steps": 30, "hidden_size": 16, "sample_size": 16, "test_samples": 200}
CIFAR10 = {"paper": _CIFAR10, "quick": _CIFAR10.changed(**_QUICK_CIFAR)}
CIFAR100 = {"paper": _CIFAR100, "quick": _CIFAR100.changed(**_QUICK_CIFAR)}
