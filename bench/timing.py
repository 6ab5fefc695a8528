"""Times rivals in turn, since a shared machine's speed drifts by half within a minute."""

import platform
import re
import time
from pathlib import Path
from statistics import median

ROUNDS = 9
_SECONDS_PER_TURN = 0.06
_REST = 0.02  # Lets the last rival's threads stop spinning.


def turn(call):
    """The median time of `call`, after one run that warms the caches and the threads."""
    time.sleep(_REST)
    call()
    times = []
    while sum(times) < _SECONDS_PER_TURN:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times)


def processor():
    listing = Path("/proc/cpuinfo")
    model = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    return model[1] if model else platform.machine()
