"""`fastcl gather`."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

from fastcl._errors import SettingError
from fastcl.cli._updating import save, updating
from fastcl.data._files import check_size, reading
from fastcl.estimators import load

_LARGEST_STATE = 2**26


def execute(out: Path, exported: Path, states: list[Path], labels: list[list[str]]) -> None:
    if len(labels) not in (0, 1, len(states)):
        raise SettingError("give --labels once for all devices, or once for each")
    if len({state.resolve() for state in states}) < len(states):
        raise SettingError("a state is named twice, so its samples would count twice")
    with updating(out):
        if out.exists():
            raise SettingError(f"{out} exists already; name a new file")
        start = load(exported, lazily=True)
        pairs = zip(states, labels if labels[1:] else len(states) * (labels or [[]]), strict=True)
        fleet, *others = (_device(start, state, names) for state, names in pairs)
        for device in others:  # Each began with the exported samples, which must count once.
            fleet.merge(_without_files(device)).subtract(_without_files(start))
        save(fleet, out)


def _device(start: Any, state: Path, labels: list[str]) -> Any:
    with reading(state):
        check_size("it", state.stat().st_size, _LARGEST_STATE)
        content = state.read_bytes()
    try:
        return start.from_device(content, labels)
    except ValueError as error:
        raise ValueError(f"{state}: {error}") from None


def _without_files(classifier: Any) -> Any:
    other = copy.copy(classifier)
    other.provenance_ = dataclasses.replace(classifier.provenance_, sources=())
    return other
