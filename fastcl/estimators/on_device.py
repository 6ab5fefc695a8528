"""The calls that take a classifier to a microcontroller, and back."""

import copy
import logging
import os
from pathlib import Path
from typing import Any, Self

from fastcl._checks import checked_count, checked_integer
from fastcl.analytic.compact.choice import compacted
from fastcl.analytic.compact.features import CompactVectors
from fastcl.analytic.compact.model import CompactModel
from fastcl.data.storage import write_text
from fastcl.estimators._host import working_on_cpu
from fastcl.estimators.export import c_state
from fastcl.estimators.export.device import MOST_VALUES, Device, DeviceSizes
from fastcl.estimators.labels import labels_like
from fastcl.estimators.learned import Learned
from fastcl.estimators.storable import Storable

_MOST_SPARE_CLASSES = 256

_log = logging.getLogger(__name__)


class OnDevice(Storable):
    def compact(self, columns: int = 128) -> Self:
        """Gives a new classifier that is small enough for `export_c`.

        It computes only the random features, or *columns*, that serve best. They are chosen from
        the sums alone, and then fixed. It learns, merges and unlearns like any other. Its novelty
        is its own, so it has no `max_novelty` until you set one. Only an analytic classifier of
        sequences or vectors can be made compact, and it needs two classes.

        Args:
            columns: How many to keep, up to 1,024.
        """
        learned, small = self._taught(), copy.copy(self)
        with working_on_cpu():
            model = compacted(learned.model, checked_count("columns", columns))
        if self.max_novelty is not None:
            _log.warning(
                "A compact model's novelty is its own, so it has no limit yet. Set one with "
                "set_max_novelty or --false-refusals."
            )
        small.max_novelty = None
        return small._adopt(Learned(model, learned.provenance, learned.declared))

    def export_c(
        self,
        folder: str | os.PathLike[str],
        name: str = "model",
        spare_classes: int = 4,
        *,
        window: int | None = None,
        hop: int | None = None,
    ) -> None:
        """Writes a compact classifier as C99, in a folder that is also an Arduino library.

        Args:
            folder: It gets `NAME.c` and `NAME.h`, and `extras/NAME.pt` for `from_device`.
            name: The start of every name in the code.
            spare_classes: How many classes the device can add.
            window: The frames in a window. By default the model's own, or the one length that it
                has learned.
            hop: The frames from one live answer to the next. By default the model's, or `window`.
        """
        from fastcl.estimators.export.c_files import c_files

        with working_on_cpu():
            device = self._device(spare_classes, window, hop)
            files = c_files(device, name)
            fingerprint = c_state.fingerprint_of(device.model, device.labels)
        # The next export replaces the first file, while devices with this one are still at work.
        Path(folder, "extras", "history").mkdir(parents=True, exist_ok=True)
        self.save(Path(folder, "extras", f"{name}.pt"))
        self.save(Path(folder, "extras", "history", f"{name}-{fingerprint:08x}.pt"))
        for path, text in files.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            write_text(Path(folder, path), text)

    def device_sizes(self, spare_classes: int = 4, *, window: int | None = None) -> DeviceSizes:
        """Gives the flash, the RAM and the operations that the code of `export_c` would take.

        Args:
            spare_classes, window: As for `export_c`.
        """
        return self._device(spare_classes, window, None).sizes()

    def from_device(self, state_bytes: Any, new_labels: Any = ()) -> Self:
        """Gives the classifier that a device has become.

        This one must be just as it was exported, and is left as it is.

        Args:
            state_bytes: The bytes of the device's `model_state`.
            new_labels: A label for each spare class in turn, up to the last one that was taught.
        """
        learned, other = self._compact("from_device"), copy.copy(self)
        old = learned.classes.tolist()
        new = labels_like([new_labels] if isinstance(new_labels, str) else [*new_labels], old)
        with working_on_cpu():
            model = c_state.model_of(memoryview(state_bytes).tobytes(), learned.model, old)
            numbers: Any = model.labels
            if (taught := max(numbers, default=0) + 1 - len(old)) > len(new):
                raise ValueError(
                    f"the device has taught spare classes up to number {taught}, and new labels "
                    f"are given for {len(new)}"
                )
            model = model.renamed(dict(enumerate([*old, *new])))
        return other._adopt(learned.with_model(model, learned.provenance))

    def _compact(self, call: str) -> Learned:
        learned = self._taught()
        if not isinstance(learned.model, CompactModel):
            raise ValueError(
                f"{call} needs a compact classifier; call compact first, or pass --columns"
            )
        return learned

    def _device(self, spare_classes: int, window: int | None, hop: int | None) -> Device:
        learned = self._compact("a device")
        features, record = learned.model.features, learned.provenance
        if not 0 <= checked_integer("spare_classes", spare_classes) <= _MOST_SPARE_CLASSES:
            raise ValueError(f"spare_classes must be from 0 to {_MOST_SPARE_CLASSES}")
        if isinstance(features, CompactVectors):
            if (window or 1, hop or 1) != (1, 1):
                raise ValueError("a classifier of vectors has no window and no hop")
            window = hop = 1
        window, hop = record.window_and_hop(window, hop)
        if window * features.channels > MOST_VALUES:
            raise ValueError(f"a window on a device may have at most {MOST_VALUES:,} values")
        seconds, unit = record.table.get("period") or (None, None)
        return Device(
            learned.model,
            labels=learned.classes.tolist(),
            spare_classes=int(spare_classes),
            channel_names=self._channels() or features.channels * [""],
            channel_order=self._channel_order() or [*range(features.channels)],
            steps=window,
            hop=hop,
            frame_seconds=seconds if unit == "s" else None,
            max_novelty=self._checked_max_novelty(),
        )
