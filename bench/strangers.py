"""How often a sample counts as unlike every class, which draws the note on other units.

    python bench/strangers.py PATH[:WINDOW]...

It holds out a fold of each path's training data, and scores that as it is, in other units, and as
a dead sensor's zeros. `UNLIKE` in fastcl/cli/_strangers.py is chosen with it.
"""

import sys
from pathlib import Path

import numpy as np

from fastcl.cli._strangers import UNLIKE
from fastcl.data.any_file import read_paths
from fastcl.data.holding_out import folds_of
from fastcl.data.recordings import TableOptions
from fastcl.estimators import SequenceClassifier

FACTORS = {"As it is": 1, "Times 9.81": 9.81, "Over 9.81": 1 / 9.81, "Zeros": 0}
MOST_LEARNED, MOST_SCORED = 1000, 200


def shares(path, window):
    data = read_paths([path], TableOptions(window=window), is_training=True)
    learned, scored = folds_of(data).splits[0]
    learned = learned[:: 1 + len(learned) // MOST_LEARNED]
    scored = scored[:: 1 + len(scored) // MOST_SCORED]
    classifier = SequenceClassifier(channels_first=False, random_state=0)
    classifier.fit(data.series(learned), np.array(data.labels)[learned])
    for factor in FACTORS.values():
        yield np.mean(classifier.novelty([factor * x for x in data.series(scored)]) > UNLIKE)


if __name__ == "__main__":
    print(f"| Data | {' | '.join(FACTORS)} |\n" + (len(FACTORS) + 1) * "|---" + "|")
    for argument in sys.argv[1:]:
        name, _, window = argument.partition(":")
        found = shares(Path(name), int(window) if window else None)
        print(
            f"| {Path(name).stem} | {' | '.join(f'{share:.0%}' for share in found)} |", flush=True
        )
