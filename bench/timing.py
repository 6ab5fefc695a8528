"""Times rivals in turn, since a shared machine's speed drifts by half within a minute."""

import platform
import re
import time
from pathlib import Path
from statistics import median

import torch

import fastcl

REPLAY = "reference, graph replay"
TYPES = "float32", "bfloat16", "float16"
ROUNDS = 9
_SECONDS_PER_TURN = 0.06
_PAUSE, _MOST_PAUSES = 0.01, 100


def rest():
    """Waits until the last rival's threads have stopped spinning, which some do for a long time."""
    for _ in range(_MOST_PAUSES):
        start = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - start < _PAUSE / 10:
            return
    raise RuntimeError("some thread of this process never rests, and would disturb the timing")


def turn(call):
    """The median time of `call`, after one run that warms the caches and the threads."""
    rest()
    call()
    times, end = [], time.perf_counter() + _SECONDS_PER_TURN
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times)


def captured(step):
    """`step` on the PyTorch references, as a CUDA graph."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with fastcl.backend("torch"):
        with torch.cuda.stream(side):
            step()
        with torch.cuda.graph(graph, stream=side):
            step()
    return graph.replay


def type_of(shape):
    return getattr(torch, shape.get("type", "float32"))


def processor():
    listing = Path("/proc/cpuinfo")
    model = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    return model[1] if model else platform.machine()
