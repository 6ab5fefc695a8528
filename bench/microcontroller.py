"""A compact classifier of gestures on an emulated Cortex-M4. These are counts, and no real times.

    python bench/microcontroller.py FOLDER [--seeds N]

The folder is an export of Edge Impulse. It needs the cross-compiler and the emulator that .ci/run
installs. Flash is what the model adds to an empty program, with its share of libm. RAM is one
window, the deepest stack of any call, and for learning the state.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from fastcl.data.any_file import read_paths
from fastcl.data.recordings import TableOptions
from fastcl.estimators import SequenceClassifier

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import firmware
from firmware import LEARN, PREDICT, PREDICT_EXPORTED, UNLEARN, Firmware, each

WINDOW, HOP, COLUMNS, TAKES = 125, 31, 128, 5
PROGRAMS = {
    "nothing": "0",
    "predicting": "model_predict(0, window, 0, 0)",
    "learning": "(model_init(&state), model_learn(&state, window, 0) + "
    "model_unlearn(&state, window, 0) + model_predict(&state, window, 0, 0))",
}


def gestures(folder, split):
    options = TableOptions(window=WINDOW, hop=HOP)
    data = read_paths([folder], options, is_training=True, split=split)
    X, y = np.stack(data.series()).astype(np.float32), np.array(data.labels)
    return X, y, np.array(data.keys["file"])


def flash_of(folder, call):
    start = '#include "model.h"\nmodel_state state;\nfloat window[MODEL_STEPS * MODEL_CHANNELS];\n'
    (folder / "main.c").write_text(f"{start}int main(void) {{ return {call}; }}\n")
    command = f"{firmware.CORTEX_M4} --specs=nano.specs --specs=nosys.specs main.c model.c -lm"
    firmware.checked(command, cwd=folder)
    text, data, *_ = firmware.checked("arm-none-eabi-size a.out", cwd=folder).split()[6:]
    return int(text) + int(data)


def costs(small, test, folder):
    X, y, _ = test
    device, sizes = Firmware(small, folder, "cortex-m4"), small.device_sizes()
    answers = device(each(PREDICT_EXPORTED, X))
    error = np.abs(
        answers["probabilities"][:, : len(small.classes_)] - small.predict_proba(X)
    ).max()
    nothing, *flash = (flash_of(folder, call) for call in PROGRAMS.values())
    accuracy = np.mean(small.classes_[answers["result"]] == y)
    print(f"  {accuracy:.2%} of {len(y):,} windows, within {error:.0e} of Python")
    print(
        f"  Predicting: {flash[0] - nothing:,} bytes of flash ({sizes.flash:,} of constants), "
        f"{sizes.window + answers['stack'].max():,} of RAM ({sizes.window + sizes.stack:,} "
        f"stated), {answers['instructions'].max():,} instructions"
    )
    some, labels = X[:: len(X) // 16], np.arange(17) % device.classes
    calls = [each(kind, some[:16], labels[:16]) for kind in (LEARN, PREDICT, UNLEARN)]
    answers = device([call for part in calls for call in part])
    counts = answers["instructions"].reshape(3, -1).max(1)
    print(
        f"  Learning: {flash[1] - nothing:,} bytes of flash, "
        f"{sizes.window + sizes.state + answers['stack'].max():,} of RAM, {counts[0]:,} "
        f"instructions; {counts[2]:,} to unlearn, {counts[1]:,} to predict from a state"
    )


def one_more_gesture(train, test, new, folder, seed):
    """Its five windows come from five recordings."""
    (X, y, files), random = train, np.random.default_rng(seed)
    small = SequenceClassifier(random_state=seed).fit(X[y != new], y[y != new]).compact(COLUMNS)
    takes = random.choice(np.unique(files[y == new]), TAKES, replace=False)
    windows = [X[random.choice(np.flatnonzero((files == take) & (y == new)))] for take in takes]
    calls = each(LEARN, windows, len(small.classes_)) + each(PREDICT, test[0])
    given = np.array([*small.classes_, new])[
        Firmware(small, folder, "cortex-m4")(calls)["result"][TAKES:]
    ]
    recalls = (f"{label} {np.mean(given[test[1] == label] == label):.1%}" for label in np.unique(y))
    print(f"  With {new} taught on the chip: {', '.join(recalls)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    train, test = (gestures(arguments.folder, split) for split in ("train", "test"))
    is_known = np.isin(test[1], train[1])
    print(f"{np.sum(~is_known):,} test windows have a label that training lacks, and are left out.")
    test = [part[is_known] for part in test]
    for seed in range(arguments.seeds):
        whole = SequenceClassifier(random_state=seed).fit(*train[:2])
        print(f"Seed {seed}, where the whole model gets {whole.score(*test[:2]):.2%}:")
        with tempfile.TemporaryDirectory() as folder:
            costs(whole.compact(COLUMNS), test, Path(folder))
            for new in whole.classes_ if seed == 0 else ():
                one_more_gesture(train, test, new, Path(folder), seed)


if __name__ == "__main__":
    main()
