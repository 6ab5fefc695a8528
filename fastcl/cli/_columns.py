"""What `fastcl evaluate --columns` shows: compact models' accuracy, beside what they take."""

import statistics
from typing import Any, NamedTuple

from fastcl.data.recordings import Recordings


class Compact(NamedTuple):
    columns: int
    accuracy: float
    flash: int  # the bytes of its constants
    ram: int  # to predict: a window, and the buffers on the stack
    ram_to_learn: int
    operations: int


def measured(small: Any, columns: int, accuracy: float, data: Recordings) -> Compact:
    steps = None if small.method == "features" else statistics.median_low(data.lengths.tolist())
    sizes = small.device_sizes(window=steps)
    ram = sizes.window + sizes.stack
    return Compact(columns, accuracy, sizes.flash, ram, ram + sizes.state, sizes.operations)


def lines_on_columns(rows: list[Compact]) -> list[str]:
    if not rows:
        return []
    return [
        "On a microcontroller, with four spare classes, and beside about 10 kB of code:",
        "  Columns  Accuracy     Flash       RAM  To learn  Operations",
        *(
            f"  {row.columns:7,}  {row.accuracy:8.1%}  {row.flash / 1e3:5.1f} kB  "
            f"{row.ram / 1e3:5.1f} kB  {row.ram_to_learn / 1e3:5.1f} kB  {row.operations:10,}"
            for row in rows
        ),
    ]
