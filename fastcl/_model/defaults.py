"""How the model is called on a batch if the user gives no `forward`."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fastcl._model.batches import Batch
from fastcl._model.outputs import field_of, logits_of


def default_forward(model: nn.Module, batch: Batch) -> Any:
    if not isinstance(batch, Mapping):
        check_default_format(batch, "forward=lambda model, batch: logits")
        return model(*batch[:-1])
    try:
        output = model(**batch)
    except TypeError:
        _check_keywords(model, batch)
        raise
    logits, loss = logits_of(output), field_of(output, "loss")
    if type(output) in (tuple, list) and isinstance(output[0], Tensor):
        # As Hugging Face's `Trainer` reads it: the loss comes first, if there is one.
        has_loss = len(output) > 1 and not output[0].ndim
        logits, loss = (output[1], output[0]) if has_loss else (output[0], None)
    if isinstance(logits, Tensor) and loss is not None:
        # On the logits themselves, the loss would close a cycle through its own graph.
        logits = logits.view_as(logits)
        vars(logits)["loss"] = loss
    return logits


def _check_keywords(model: nn.Module, batch: Mapping[str, Any]) -> None:
    try:
        inspect.signature(model.forward).bind(**batch)
    except TypeError as error:
        raise TypeError(
            f"a mapping's entries are the model's keywords, and do not fit them ({error}); "
            "pass forward=lambda model, batch: logits"
        ) from None


def check_default_format(batch: Batch, remedy: str) -> None:
    if not isinstance(batch, (tuple, list)) or len(batch) < 2:
        raise TypeError(
            f"a batch must be (*inputs, target) or a mapping, got {type(batch).__name__}; "
            f"for another format, pass {remedy}"
        )
