"""Finds the parts of a batch that a model on an accelerator needs on the CPU.

Packed sequences need their lengths there, and a checkpoint does not keep devices.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from fastcl._model.batches import Batch, Path, leaves
from fastcl._model.probes.trials import Trials

Parts = tuple[Path, ...]
_MOST_TRIES = 16


def probe_placement(batch: Batch, uses: Sequence[Callable[[Parts], object]]) -> Parts | None:
    """The parts with which the first of `uses` that can work does so, or None if none can."""
    tensors = {path: leaf for path, leaf in leaves(batch) if isinstance(leaf, Tensor)}
    for use, parts in itertools.product(uses, _choices(tensors)):
        (trials := Trials()).attempt(use, parts)
        if trials.cause is None:
            return parts
    return None


def _choices(tensors: dict[Path, Tensor]) -> Iterator[Parts]:
    """Which parts might stay on the CPU: those that the user left there, none, or some counts."""
    if 0 < len(left := [path for path, leaf in tensors.items() if leaf.is_cpu]) < len(tensors):
        yield tuple(left)
    counts = [p for p, leaf in tensors.items() if leaf.ndim < 2 and not leaf.is_floating_point()]
    by_size = (itertools.combinations(counts, size) for size in range(len(counts) + 1))
    yield from itertools.islice(itertools.chain.from_iterable(by_size), _MOST_TRIES)
