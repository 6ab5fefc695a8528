"""Brings a stored or loaded batch to the model."""

import itertools
from collections.abc import Callable, Collection, Container, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._batches import Batch, Path, leaves, map_parts
from fastcl._devices import sent
from fastcl._model import device_of, dtype_of, trial_pass
from fastcl._precision import HALVES

Use = Callable[[Batch], Any]
_MOST_TRIES = 16


class Placer:
    """Moves batches to the model's device, but for the parts that the model needs on the CPU.

    Packed sequences need their lengths there. Nothing declares that, and a checkpoint does not
    keep devices, so it is found by trial, once for each structure of batch.
    """

    def __init__(self) -> None:
        self._on_cpu: dict[Hashable, Container[Path]] = {}

    def __call__(
        self,
        batch: Batch,
        model: nn.Module,
        uses: Sequence[Use],
        stale: Collection[torch.dtype] = (),
    ) -> Batch:
        """`batch` in tensors that autograd can use, placed for the first of `uses` that can work.

        Tensors of a `stale` dtype take the model's. So do halves, which only autocast lets it read.
        """
        device, dtype = device_of(model), dtype_of(model)

        def placed(on_cpu: Container[Path]) -> Batch:
            def place(path: Path, leaf: Any) -> Any:
                if not isinstance(leaf, Tensor):
                    return leaf
                is_stale = leaf.dtype in stale or leaf.dtype in HALVES
                leaf = leaf.to(dtype=dtype if is_stale else None, copy=leaf.is_inference())
                return sent(leaf, torch.device("cpu") if path in on_cpu else device)

            return map_parts(place, (), batch)

        if device.type == "cpu":
            return placed(())
        tensors = {path: leaf for path, leaf in leaves(batch) if isinstance(leaf, Tensor)}
        key = device, *((path, leaf.ndim, leaf.device) for path, leaf in tensors.items())
        if key not in self._on_cpu:
            with trial_pass(model):
                working = (
                    own for use in uses for own in _choices(tensors) if _works(use, placed(own))
                )
                self._on_cpu[key] = next(working, ())  # With none, the caller meets the error.
        return placed(self._on_cpu[key])


def _choices(tensors: dict[Path, Tensor]) -> Iterator[Container[Path]]:
    """Which parts might stay on the CPU: those that the user left there, none, or some counts."""
    if 0 < len(left := [path for path, leaf in tensors.items() if leaf.is_cpu]) < len(tensors):
        yield left
    counts = [p for p, leaf in tensors.items() if leaf.ndim < 2 and not leaf.is_floating_point()]
    subsets = (own for n in range(len(counts) + 1) for own in itertools.combinations(counts, n))
    yield from itertools.islice(subsets, _MOST_TRIES)


def _works(use: Use, batch: Batch) -> bool:
    try:
        use(batch)
    except Exception:  # The user's model may raise anything.
        return False
    return True
