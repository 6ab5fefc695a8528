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
