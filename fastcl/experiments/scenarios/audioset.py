"""The GIM paper's 40 classes of AudioSet."""

from functools import partial
from pathlib import Path

from fastcl.data import LabelledData, Sequences, read_audioset
from fastcl.data.downloads import locate
from fastcl.experiments.recipe import SEQUENCES
from fastcl.experiments.scenarios.scenario import GIM_PAPER, OWN_DATA, Scenario, marked
from fastcl.experiments.scenarios.sequences import sequence_stream

# Table 11 of the GIM paper: indices in AudioSet's list of labels, ten to a task.
AUDIOSET_CLASSES = [
    *(4, 6, 10, 525, 14, 15, 17, 18, 21, 23),
    *(368, 369, 377, 382, 386, 387, 390, 391, 398, 400),
    *(403, 407, 411, 414, 415, 419, 421, 442, 450, 452),
    *(453, 454, 467, 468, 469, 470, 471, 481, 483, 493),
]

_PRESETS = {
    "paper": GIM_PAPER.changed(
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


def load_audioset(data: Path | None) -> LabelledData[Sequences]:
    path = locate("audioset", ("features.tar.gz", "features*.tar*", "audioset_v1_embeddings"), data)
    return marked(read_audioset(path, AUDIOSET_CLASSES), 15_552)


AUDIOSET = Scenario(
    "40 sound classes in four tasks",
    SEQUENCES,
    _PRESETS,
    lambda data: [load_audioset(data)],
    partial(sequence_stream, centre=128, spread=128),
)
