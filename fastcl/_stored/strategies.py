"""Opens a strategy that 0.2.0 pickled whole, with its model."""

from typing import Any

from fastcl._model import snapshot
from fastcl._model.parameters import Watched
from fastcl._model.precision import Precision


class SharedWeight(Watched):
    """What `_model.snapshot._Shared` now names."""

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        attributes = dict(attributes)
        if "parameter" in attributes:
            attributes["weight"] = attributes.pop("parameter")
        vars(self).update(attributes)


vars(snapshot)["_Shared"] = SharedWeight


def upgraded(attributes: dict[str, Any]) -> dict[str, Any]:
    """A pickled strategy's attributes as today's. Its memories held single samples alone."""
    bound = attributes["bound_model"]
    if "precision" in vars(bound):
        return attributes
    memories = attributes.get("_memories")
    reservoirs = [value for value in attributes.values() if type(value).__name__ == "Reservoir"]
    has_memory = bool(reservoirs) or (memories is not None and "_targets" not in attributes)
    vars(bound).update(
        precision=Precision(),
        regrouped=set(),
        trainer_loss=None,
        optimizer_searches=False,
        penalty_reads_batch=True,
        replays_loss=has_memory or attributes.get("fisher") == "empirical",
    )
    for memory in memories or ():
        vars(memory).update(sample_count=memory.size, has_whole_batches=False)
    for reservoir in reservoirs:
        vars(reservoir).update(_item_size=1)
    return attributes | ({"_watched": {}, "progress": True} if "_texts" in attributes else {})
