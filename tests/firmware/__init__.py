"""Builds an exported classifier with `driver.c`, and calls it, here or on an emulated Cortex-M4."""

import subprocess
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
PREDICT_EXPORTED, PREDICT, LEARN, UNLEARN, PUSH, SAVE, LOAD = range(7)
OK, UNKNOWN, BAD_WINDOW, BAD_LABEL, NEVER_LEARNED, BAD_STATE, NO_CLASS, WAITING = range(0, -8, -1)

WARNINGS = "-Wall -Wextra -Wpedantic -Wconversion -Wdouble-promotion -Wshadow -Wvla -Werror"
SANITIZERS = "-fsanitize=address,undefined,float-divide-by-zero -fno-sanitize-recover=all"
CORTEX_M4 = (
    "arm-none-eabi-gcc -std=c99 -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -O2 "
    "-ffunction-sections -fdata-sections -Wl,--gc-sections"
)
COMPILERS = {
    "gcc": "gcc -std=c99 -O2",
    "gcc, sanitized": f"gcc -std=c99 -O1 {SANITIZERS}",
    "clang, sanitized": f"clang -std=c99 -O1 {SANITIZERS}",
    "cortex-m4": f"{CORTEX_M4} --specs=rdimon.specs -Wl,--section-start=.vectors=0,-u,vectors",
}
EMULATOR = "qemu-system-arm -M mps2-an386 -display none -semihosting -icount shift=0 -kernel"


def checked(command, *paths, cwd=None):
    result = subprocess.run([*command.split(), *paths], cwd=cwd, capture_output=True, timeout=600)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


class Firmware:
    def __init__(self, small, folder, target="gcc", spare_classes=4, **arguments):
        self.folder, self.is_emulated = Path(folder), target == "cortex-m4"
        self.classes = len(small.classes_) + spare_classes
        self.values = small.device_sizes(window=arguments.get("window")).window // 4
        small.export_c(folder, spare_classes=spare_classes, **arguments)
        sources = [HERE / "driver.c", *([HERE / "board.c"] if self.is_emulated else [])]
        command = f"{COMPILERS[target]} {WARNINGS} -I. -o program model.c"
        checked(command, *sources, "-lm", cwd=folder)

    def __call__(self, calls):
        """Each is a kind, a window and a label. A new state is made for the first."""
        layout = [("kind", "<i4"), ("label", "<i4"), ("window", "<f4", (self.values,))]
        records = np.zeros(len(calls), layout)
        for record, (kind, window, label) in zip(records, calls, strict=True):
            record["kind"], record["label"] = kind, label
            record["window"][: np.size(window)] = np.ravel(window)
        records.tofile(self.folder / "calls.bin")
        command = f"{EMULATOR} program" if self.is_emulated else "./program"
        self.printed = checked(command, cwd=self.folder)
        layout = [(name, "<i4") for name in ("result", "instructions", "stack", "checksum")]
        layout += [("novelty", "<f4"), ("probabilities", "<f4", (self.classes,))]
        answers = np.fromfile(self.folder / "answers.bin", layout)
        assert len(answers) == len(calls)
        return answers

    @property
    def state(self):
        return (self.folder / "state.bin").read_bytes()


def each(kind, windows, labels=None):
    labels = np.broadcast_to(0 if labels is None else labels, len(windows))
    return [(kind, window, label) for window, label in zip(windows, labels, strict=True)]
