"""The one record of how a kind of batch is read."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Literal

from fastcl._checks import check_choice, checked_index
from fastcl._model.batches import Path
from fastcl._model.losses import FORMULAS
from fastcl._model.outputs import LIKELIHOODS, UNKNOWN
from fastcl._model.whole import NO_CUT


@dataclasses.dataclass(frozen=True)
class BatchFormat:
    """How a strategy reads a batch. A field that is None is found by a probe when first needed.

    A part of a batch is named by its key or position, or if nested by a tuple of those.

    Args:
        sample_dims: For each part that has an entry per sample, the dimension that counts them.
            One number serves all tensors, but for those with too few dimensions, which take 0.
            With `"none"`, batches are never cut, and a memory keeps them whole.
        on_cpu: The parts that stay on the CPU when the model is on an accelerator.
        harmless_padding: Whether tokenized samples may be padded on the right: for all entries
            of a mapping, or for each by name.
        model_loss: For a mapping, the loss that the model computes from its `labels`:
            `"cross_entropy"`, `"inexact_cross_entropy"` if it adds something such as smoothing,
            `"mse"`, `"binary_cross_entropy"` or `"unknown"`.
        label_shift: 1 if each position predicts the next one's label, and else 0.
        virtual_tokens: The positions that the model puts before its input, as in prompt tuning.
        likelihood: `"categorical"` for softmax logits, `"bernoulli"` for sigmoid logits,
            `"gaussian"` for a regression, or `"unknown"`.
        class_dim: The outputs' dimension of classes, 1 or -1; or `"none"` for one value each.

    Example:
        >>> BatchFormat(sample_dims={0: 1, 1: 0}).sample_dims  # x is [T, B, D], and y is [B].
        {(0,): 1, (1,): 0}
    """

    sample_dims: int | Mapping[Any, int] | Literal["none"] | None = None
    on_cpu: Collection[Any] | None = None
    harmless_padding: bool | Mapping[str, bool] | None = None
    model_loss: str | None = None
    label_shift: int | None = None
    likelihood: str | None = None
    class_dim: int | Literal["none"] | None = None
    virtual_tokens: int | None = None

    def __post_init__(self) -> None:
        dims, parts = self.sample_dims, self.on_cpu
        if isinstance(dims, Mapping):
            dims = {_path(part): checked_index("sample_dims", dims[part], 8) for part in dims}
        elif dims not in (None, NO_CUT):
            dims = checked_index("sample_dims", dims, 8)
        if not isinstance(parts, list | tuple | set | None):
            raise TypeError(f"on_cpu must be a list of the batch's parts, got {parts!r}")
        if not isinstance(self.harmless_padding, bool | Mapping | None):
            raise TypeError(f"harmless_padding must be a bool, got {self.harmless_padding!r}")
        if self.virtual_tokens is not None:
            checked_index("virtual_tokens", self.virtual_tokens, 2**31)
        parts = None if parts is None else tuple(map(_path, parts))
        vars(self).update(sample_dims=dims, on_cpu=parts)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not None:
                check_choice(name, value, choices)


_CHOICES: dict[str, tuple[Any, ...]] = {
    "model_loss": (*FORMULAS, UNKNOWN),
    "label_shift": (0, 1),
    "likelihood": (*LIKELIHOODS, UNKNOWN),
    "class_dim": (1, -1, "none"),
}


def _path(part: Any) -> Path:
    return part if isinstance(part, tuple) else (part,)
