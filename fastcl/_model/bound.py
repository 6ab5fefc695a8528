"""The one owner of the user's model, which knows how to read each kind of its batches."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._model.batch_format import BatchFormat
from fastcl._model.batches import (
    Batch,
    Collate,
    Forward,
    Samples,
    batches_of,
    copied,
    holds_objects,
    leaves,
    moved,
    structure_of,
)
from fastcl._model.chunks import in_chunks, join_neighbours, samples_first
from fastcl._model.losses import Loss, LossFunction, ModelLoss, NoLossError
from fastcl._model.outputs import (
    CATEGORICAL,
    UNKNOWN,
    Likelihood,
    checked_outputs,
    field_of,
    logits_of,
)
from fastcl._model.parameters import dtype_of
from fastcl._model.passes import start_run, trial_pass
from fastcl._model.probes.batch_dims import NoCutError, probe_sample_dims
from fastcl._model.probes.likelihood import check_known, from_own_loss, infer_likelihood
from fastcl._model.probes.model_loss import probe_model_loss
from fastcl._model.probes.padding import (
    is_tokenized,
    lengths_in,
    padded,
    probe_padding,
    unpacked_texts,
)
from fastcl._model.probes.placement import Parts, probe_placement
from fastcl._model.probes.trials import Trials
from fastcl._model.runner import Runner
from fastcl._model.whole import NO_CUT, count_of, holds_batches, opened
from fastcl._precision import FLOATS, widened

Replayed = tuple[Tensor, Any, Batch]  # a loss, and its two arguments


class BoundModel(Runner):
    """A runner with a format for each kind of batch."""

    def __init__(
        self,
        model: nn.Module,
        forward: Forward | None = None,
        loss: LossFunction | None = None,
        process_group: Any = None,
        batch_format: BatchFormat | None = None,
    ) -> None:
        super().__init__(model, forward, loss, process_group)
        self.declared = BatchFormat()
        self.declare(self.declared if batch_format is None else batch_format)

    def declare(self, batch_format: BatchFormat) -> None:
        """Fixes its fields that are not None, for every batch. The probes start again."""
        if not isinstance(batch_format, BatchFormat):
            found = type(batch_format).__name__
            raise TypeError(f"batch_format must be a BatchFormat, got {found}")
        given = {name: value for name, value in vars(batch_format).items() if value is not None}
        self.declared = self.latest_format = dataclasses.replace(self.declared, **given)
        self._formats: dict[Hashable, BatchFormat] = {}
        self.regrouped: set[Hashable] = set()  # the kinds whose samples may form new batches

    # Losses and outputs.

    def loss_for(self, batch: Batch) -> Loss:
        return self.model_loss(batch) if self.takes_model_loss(batch) else self.loss

    def takes_model_loss(self, batch: Batch) -> bool:
        return self.loss.is_default and isinstance(batch, Mapping)

    def loss_of(self, output: Any, batch: Batch) -> Tensor:
        loss = field_of(output, "loss") if self.takes_model_loss(batch) else None
        try:
            with self.precision.in_force(self.module):
                loss = self.loss_for(batch)(output, batch) if loss is None else loss
        except NoLossError as refusal:  # Keeping the cause would have kept its frames' tensors.
            self._probe_model_loss(batch, trials := Trials())
            raise refusal from trials.cause
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ValueError(f"loss must return the batch's mean as one tensor value, got {found}")
        return loss.reshape(())

    def replayed(self, batch: Batch) -> Replayed:
        """The loss that training would give a batch that is on the model's device."""
        start_run()
        batch = copied(batch)
        if self.trainer_loss is not None:
            return self.call(self.trainer_loss, batch), None, batch
        output = self.call(self.forward, batch)
        batch = self.loss.brought_up_to_date(batch, output)
        return self.loss_of(output, batch), output, batch

    def scored_outputs(self, batch: Batch, method: str) -> Tensor:
        """Floats [B, ...], with NaN for masked logits and for ignored positions."""
        output = logits_of(self.call(self.forward, copied(batch)))
        is_squeezed = isinstance(output, Tensor) and output.ndim < 2 and output.shape != (1,)
        if is_squeezed and self.size_of(batch) == 1:
            output = output[None]
        output = checked_outputs(output, method)
        wide = widened(output).masked_fill(output <= torch.finfo(output.dtype).min, math.nan)
        if output.ndim <= 2:
            return wide
        loss = self.loss_for(batch)
        found = self._likelihood(output, batch, loss, self.format_of(batch), Trials())
        if found and (counted := loss.counted(found, output, batch)) is not None:
            ignored = ~counted.any(-1)
            ignored = ignored if found.dim is None else ignored.unsqueeze(found.dim)
            wide = wide.masked_fill(ignored, math.nan)
        if self.format_of(batch).sample_dims == NO_CUT:
            return wide
        return samples_first(self.run, self.cut(batch, method), wide)

    # What follows from a batch's format. Each probes only for a field that the format lacks.

    def cut(self, batch: Batch, method: str) -> Samples:
        """For a method that cannot do without single samples."""
        try:
            return self.cut_if_confirmed(batch, for_any_batch=False)
        except NoCutError as error:
            raise NoCutError(
                f"{method} needs single samples, and the batch cannot be cut into samples: "
                f"{error}. That is so for graphs, packed sequences and contrastive losses. Use "
                "Replay, GEM, SI or LwF, which take whole batches; or if the samples do stand "
                "alone, name their dimension with batch_dim="
            ) from error.__cause__

    def cut_each(self, loader: Iterable[Batch], method: str) -> Iterator[Samples]:
        parts = (part for batch in batches_of(loader) for part in unpacked_texts(batch))
        return (self.cut(part, method) for part in parts)

    def size_of(self, batch: Batch) -> int:
        """The samples in it, with no probe: a guess, unless its format is known."""
        if not (structure := structure_of(batch)):
            return 0
        dims = self._formats.get(structure, self.declared).sample_dims
        if isinstance(dims, str):
            return count_of(batch)
        if isinstance(dims, int):
            return Samples.of(batch, dims).size
        return (Samples.along(batch, dims or {}) or Samples.of(batch)).size

    def place(
        self, batch: Batch, stale: Collection[torch.dtype] = (), *, tries_loss: bool = True
    ) -> Batch:
        """A stored or loaded batch, as the model takes it. A `stale` dtype becomes the model's."""
        device, dtype = self.device, dtype_of(self.module)

        def but_for(on_cpu: Collection[Any]) -> Batch:
            return moved(batch, device, on_cpu, dtype, stale)

        def with_loss(on_cpu: Parts) -> Tensor:
            return self.loss(self.run(placed := but_for(on_cpu)), placed)

        on_cpu = () if device.type == "cpu" else self.format_of(batch).on_cpu
        if on_cpu is None:
            uses = [with_loss] if tries_loss and not self.takes_model_loss(batch) else []
            with trial_pass(self.module):  # The batch may lack the labels that the loss needs.
                on_cpu = probe_placement(batch, [*uses, lambda parts: self.run(but_for(parts))])
            self.record(batch, on_cpu=on_cpu)
        return but_for(on_cpu or ())  # If nothing works, the caller meets the model's error.

    def place_samples(self, samples: Samples, stale: Collection[torch.dtype] = ()) -> Samples:
        return Samples(self.place(samples.batch, stale), samples.dims, samples.size)

    def in_chunks(
        self, groups: list[Samples], limit: int, collate: Collate | None
    ) -> list[Samples]:
        """The items in order, in as few batches of at most `limit` samples as they allow."""
        chunks: list[Samples] = []
        for is_whole, run in itertools.groupby(groups, holds_batches):
            alike = list(run)
            if is_whole:
                chunks += [batch for group in alike for batch in opened(group)]
            else:
                joined = alike if collate or limit == 1 else self._padded(alike)
                chunks += in_chunks(joined, limit, collate)
        return chunks

    def model_loss(self, batch: Mapping[str, Any]) -> ModelLoss:
        known = self.format_of(batch)
        if known.model_loss is not None and known.label_shift is not None:
            return ModelLoss(known.model_loss, known.label_shift, known.virtual_tokens or 0)
        loss = self._probe_model_loss(batch, Trials())
        found = {"label_shift": loss.label_shift, "virtual_tokens": loss.virtual_tokens or None}
        self.record(batch, model_loss=loss.formula, **found)
        return loss

    def likelihood(
        self, output: Tensor, batch: Batch, method: str, loss: Loss | None = None
    ) -> Likelihood | None:
        """For a method that cannot do without one. It is inferred anew, since tasks may differ."""
        loss, trials = loss or self.loss_for(batch), Trials()
        is_opaque = (
            isinstance(loss, ModelLoss) and loss.formula == UNKNOWN and hasattr(output, "loss")
        )
        found = self._from_own_loss(batch) if is_opaque else None
        if found is None:
            found = self._likelihood(output, batch, loss, self.declared, trials)
        if found:
            check_known(found, method, output, trials)
        return found

    def _from_own_loss(self, batch: Batch) -> Likelihood | None:
        """The labels of such a loss need not line up with the outputs, so they cannot tell."""
        if self.declared.class_dim or self.declared.likelihood not in (None, CATEGORICAL):
            return None
        with torch.enable_grad(), self.extra_pass():
            found = from_own_loss(self.run(batch))
        if found is None:
            return None if self.declared.likelihood else Likelihood(UNKNOWN, None)
        self.record(batch, likelihood=found.kind, class_dim=found.dim)
        return found

    def cut_if_confirmed(self, batch: Batch, for_any_batch: bool) -> Samples:
        """With `for_any_batch`, the samples must also bear any neighbours, in any order."""
        dims = self.format_of(batch).sample_dims
        if isinstance(dims, str) or (holds_objects(batch) and not structure_of(batch)):
            is_declared = self.declared.sample_dims == NO_CUT
            raise NoCutError('batch_dim is "none"' if is_declared else "it has no part per sample")
        if isinstance(dims, int):
            return Samples.of(batch, dims)
        is_settled = self.declared.sample_dims is not None or not for_any_batch
        if is_settled and (samples := Samples.along(batch, dims or {})):
            return samples
        if self.declared.sample_dims is not None:
            raise ValueError(
                f"sample_dims is {dims}, but those parts are missing or differ in size"
            )
        if (samples := Samples.of(batch)).size:
            with trial_pass(self.module):
                samples = probe_sample_dims(samples, self._trial, for_any_batch)
            self.record(batch, sample_dims=samples.dims)
        return samples

    def format_of(self, batch: Batch) -> BatchFormat:
        if (structure := structure_of(batch)) not in self._formats:
            for part in self.declared.on_cpu or ():
                if part not in dict(leaves(batch)):
                    raise ValueError(f"on_cpu names {part}, and the batch has no such part")
        self.latest_format = self._formats.setdefault(structure, self.declared)
        return self.latest_format

    def record(self, batch: Batch, **found: Any) -> None:
        self.latest_format = dataclasses.replace(self.format_of(batch), **found)
        self._formats[structure_of(batch)] = self.latest_format

    def _trial(self, batch: Batch) -> tuple[Any, Callable[[], Tensor]]:
        output = self.run(batch := self.place(batch, FLOATS))
        rounded = partial(self.precision.rounded, model=self.module)
        return rounded(output), lambda: rounded(self.loss_of(output, batch))

    def _probe_model_loss(self, batch: Batch, trials: Trials) -> ModelLoss:
        placed = self.place(batch, FLOATS, tries_loss=False)
        return probe_model_loss(self.module, self.run, placed, self.declared, trials)

    def _likelihood(
        self, output: Tensor, batch: Batch, loss: Loss, known: BatchFormat, trials: Trials
    ) -> Likelihood | None:
        """None if the loss ignores this whole batch, which then shows nothing."""
        found = infer_likelihood(output, batch, loss, known, trials)
        if found and None in (known.likelihood, known.class_dim):
            self.record(batch, likelihood=found.kind, class_dim=found.dim or "none")
        return found

    def _padded(self, groups: list[Samples]) -> list[Samples]:
        """The same samples in the same order, in fewer groups if they are tokenized."""
        if len(groups) < 2 or not all(map(is_tokenized, groups)):
            return groups
        lengths = [lengths_in(group) for group in groups]
        if any(entry.keys() != lengths[0].keys() for entry in lengths):
            return groups
        longest = {name: max(entry[name] for entry in lengths) for name in lengths[0]}
        names = [name for name in longest if any(entry[name] < longest[name] for entry in lengths)]
        known = self.format_of(groups[0].batch).harmless_padding
        harmless = dict.fromkeys(names, known) if isinstance(known, bool) else dict(known or {})
        if self.declared.harmless_padding is None and not harmless.keys() >= {*names}:
            shortest = min(groups, key=lambda group: sum(lengths_in(group).values())).take(slice(1))
            pair = shortest.batch, padded(shortest, longest, self.module).batch
            with trial_pass(self.module):
                is_alike = probe_padding(*pair, self._trial)
            harmless = dict.fromkeys(names, is_alike) | harmless
            self.record(groups[0].batch, harmless_padding=harmless)
        if not names or not all(map(harmless.get, names)):
            return groups
        return join_neighbours(padded(group, longest, self.module) for group in groups)
