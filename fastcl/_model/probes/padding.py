"""Pads tokenized samples, and finds whether the model reads that padding, as some do."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastcl._model.batches import IGNORED_LABEL, LABELS, Batch, Samples
from fastcl._model.outputs import logits_of
from fastcl._model.probes.trials import Run, Trials, are_close

Lengths = dict[str, int]


def is_tokenized(samples: Samples) -> bool:
    return isinstance(samples.batch, Mapping) and samples.dims.get(("attention_mask",)) == 0


def unpacked_texts(batch: Batch) -> list[Batch]:
    """A batch for each labelled text, if rows pack several with positions that start anew."""
    is_bare = isinstance(batch, Mapping) and "attention_mask" not in batch
    parts = [batch.get(name) for name in ("position_ids", "input_ids", LABELS)] if is_bare else []
    if not parts or not all(isinstance(part, Tensor) and part.ndim == 2 for part in parts):
        return [batch]
    if len({part.shape for part in parts}) > 1 or parts[0][:, 1:].all():
        return [batch]
    starts = (parts[0].flatten() == 0).nonzero()[1:, 0].tolist()
    texts = zip(*(part.reshape(1, -1).tensor_split(starts, 1) for part in parts[1:]), strict=True)
    return [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), LABELS: labels}
        for ids, labels in texts
        if (labels != IGNORED_LABEL).any()  # The others only fill a row.
    ]


def lengths_in(samples: Samples) -> Lengths:
    return {
        name: part.shape[1]
        for name, part in samples.batch.items()
        if samples.dims.get((name,)) == 0 and isinstance(part, Tensor) and part.ndim > 1
    }


def padded(samples: Samples, lengths: Lengths, model: nn.Module) -> Samples:
    """On the right, which moves no token."""
    batch = dict(samples.batch)
    for name, length in lengths.items():
        value = IGNORED_LABEL if name == LABELS else 0
        if name.endswith("input_ids"):  # A decoder that classifies finds its last token by this.
            value = getattr(getattr(model, "config", None), "pad_token_id", None) or 0
        widths = (0, 0) * (batch[name].ndim - 2) + (0, length - batch[name].shape[1])
        batch[name] = pad(batch[name], widths, value=value)
    return Samples(batch, samples.dims, samples.size)


def probe_padding(plain: Batch, longer: Batch, run: Run) -> bool:
    """Whether both give the same logits, and the same loss if there are labels."""

    def results(batch: Batch) -> list[Tensor]:
        output, loss = run(batch)
        values = logits_of(output), Trials().attempt(loss)
        return [value for value in values if isinstance(value, Tensor)]

    def are_alike() -> bool:
        pairs = list(zip(results(plain), results(longer), strict=True))
        return bool(pairs) and all(are_close(b[tuple(map(slice, a.shape))], a) for a, b in pairs)

    return bool(Trials().attempt(are_alike))
