"""The one owner of the user's model."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._checks import checked_callable
from fastcl._model.batch_format import BatchFormat
from fastcl._model.batches import (
    Batch,
    Collate,
    Forward,
    Samples,
    batches_of,
    leaves,
    moved,
    structure_of,
)
from fastcl._model.chunks import in_chunks, join_neighbours, samples_first
from fastcl._model.defaults import default_forward
from fastcl._model.losses import CrossEntropy, Loss, LossFunction, ModelLoss, NoLossError, UserLoss
from fastcl._model.outputs import Likelihood, checked_outputs
from fastcl._model.parameters import device_of, dtype_of
from fastcl._model.passes import extra_pass, trial_pass
from fastcl._model.probes.batch_dims import probe_sample_dims
from fastcl._model.probes.likelihood import checked_likelihood, infer_likelihood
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
from fastcl._model.sharding import Sharding, Sums, sharding_of
from fastcl._model.wrappers import distributed_wrapper, unwrapped
from fastcl._precision import FLOATS, widened
from fastcl._ranks import ALONE, Ranks


class BoundModel:
    """A model with its `forward`, its `loss` and its ranks, and a format for each kind of batch.

    `model` is as the user gave it. Every extra pass runs `module`, which is inside any wrapper.
    """

    def __init__(
        self,
        model: nn.Module,
        forward: Forward | None = None,
        loss: LossFunction | None = None,
        process_group: Any = None,
        batch_format: BatchFormat | None = None,
    ) -> None:
        self.bind(model)
        self.process_group = process_group
        self.sharding: Sharding | None = None  # while it is open
        self._is_collective = False
        self.forward: Forward = default_forward
        self.loss: Loss = CrossEntropy()
        self.collate: Collate | None = None  # for a memory that is given none
        self.fill_in(checked_callable("forward", forward), checked_callable("loss", loss))
        self.declared = BatchFormat()
        self.declare(self.declared if batch_format is None else batch_format)
        self.steps_begun = 0
        # What only `Strategy.step` can know, since it alone sees the optimizer.
        self.is_repeating = False  # The optimizer evaluates the same step again.
        self.step_follows_gradient = False  # It moves the weights straight down their gradient.
        self._warned: set[str] = set()

    def bind(self, model: nn.Module) -> None:
        self.model, self.module = model, unwrapped(model)

    def fill_in(
        self, forward: Forward | None, loss: LossFunction | None, collate: Collate | None = None
    ) -> None:
        """Replaces the defaults, and keeps what the user has given."""
        if forward is not None and self.forward is default_forward:
            self.forward = forward
        if loss is not None and self.loss.is_default:
            self.loss = UserLoss(loss)
        self.collate = self.collate or collate

    def declare(self, batch_format: BatchFormat) -> None:
        """Fixes its fields that are not None, for every batch. The probes start again."""
        if not isinstance(batch_format, BatchFormat):
            found = type(batch_format).__name__
            raise TypeError(f"batch_format must be a BatchFormat, got {found}")
        given = {name: value for name, value in vars(batch_format).items() if value is not None}
        self.declared = self.latest_format = dataclasses.replace(self.declared, **given)
        self._formats: dict[Hashable, BatchFormat] = {}

    @property
    def device(self) -> torch.device:
        return device_of(self.module)

    @property
    def ranks(self) -> Ranks:
        if self.sharding:
            return self.sharding.ranks
        wrapper = distributed_wrapper(self.model)
        group = self.process_group or (wrapper.process_group if wrapper else None)
        return Ranks(group, None if group is None else self.device)

    @property
    def shards(self) -> Ranks:
        """The ranks that each hold a part of the weights."""
        return self.sharding.ranks if self.sharding else ALONE

    @property
    def replicas(self) -> Ranks:
        """The ranks that hold the same weights."""
        return ALONE if self.sharding else self.ranks

    @contextlib.contextmanager
    def collective(self) -> Iterator[Sharding | None]:
        """Opens the model's sharding, and gives it; or None if it has none, or that is open."""
        if self._is_collective:
            yield None
            return
        try:
            self._is_collective, self.sharding = True, sharding_of(self.module)
            with self.sharding.opened() if self.sharding else contextlib.nullcontext():
                yield self.sharding
        finally:
            self._is_collective, self.sharding = False, None

    def collecting(
        self, sums: Sums, squares: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """Within it, a sharded model's gradients are summed over the ranks into `sums`."""
        return (
            self.sharding.collecting(sums, squares) if self.sharding else contextlib.nullcontext()
        )

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    # Running the model.

    def run(self, batch: Batch) -> Any:
        return self.forward(self.module, batch)

    def extra_pass(self, keep_mode: bool = False) -> contextlib.AbstractContextManager[None]:
        return extra_pass(self.module, keep_mode)

    def loss_for(self, batch: Batch) -> Loss:
        return self.model_loss(batch) if self._takes_model_loss(batch) else self.loss

    def loss_of(self, output: Any, batch: Batch) -> Tensor:
        try:
            loss = self.loss_for(batch)(output, batch)
        except NoLossError as refusal:  # Keeping the cause would have kept its frames' tensors.
            self._probe_model_loss(batch, trials := Trials())
            raise refusal from trials.cause
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ValueError(f"loss must return the batch's mean as one tensor value, got {found}")
        return loss.reshape(())

    def scored_outputs(self, batch: Batch, method: str) -> Tensor:
        """Floats [B, ...], with NaN for masked logits and for ignored positions."""
        output = checked_outputs(self.run(batch), method)
        wide = widened(output).masked_fill(output <= torch.finfo(output.dtype).min, math.nan)
        if output.ndim <= 2:
            return wide
        loss = self.loss_for(batch)
        found = self._likelihood(output, batch, loss, self._format_of(batch), Trials())
        if found and (counted := loss.counted(found, output, batch)) is not None:
            ignored = ~counted.any(-1)
            ignored = ignored if found.dim is None else ignored.unsqueeze(found.dim)
            wide = wide.masked_fill(ignored, math.nan)
        return samples_first(self.run, self.cut(batch), wide)

    # What follows from a batch's format. Each probes only for a field that the format lacks.

    def cut(self, batch: Batch) -> Samples:
        dims = self._format_of(batch).sample_dims
        if isinstance(dims, int):
            return Samples.of(batch, dims)
        if samples := Samples.along(batch, dims or {}):
            return samples
        if self.declared.sample_dims is not None:
            raise ValueError(
                f"sample_dims is {dims}, but those parts are missing or differ in size"
            )
        if (samples := Samples.of(batch)).size:
            with trial_pass(self.module):
                samples = probe_sample_dims(samples, self._trial)
            self._record(batch, sample_dims=samples.dims)
        return samples

    def size_of(self, batch: Batch) -> int:
        """The samples in it, with no probe: a guess, unless its format is known."""
        if not (structure := structure_of(batch)):
            return 0
        dims = self._formats.get(structure, self.declared).sample_dims
        if isinstance(dims, int):
            return Samples.of(batch, dims).size
        return (Samples.along(batch, dims or {}) or Samples.of(batch)).size

    def cut_each(self, loader: Iterable[Batch]) -> Iterator[Samples]:
        return (self.cut(part) for batch in batches_of(loader) for part in unpacked_texts(batch))

    def place(
        self, batch: Batch, stale: Collection[torch.dtype] = (), *, tries_loss: bool = True
    ) -> Batch:
        """A stored or loaded batch, as the model takes it. A `stale` dtype becomes the model's."""
        device, dtype = self.device, dtype_of(self.module)

        def but_for(on_cpu: Collection[Any]) -> Batch:
            return moved(batch, device, on_cpu, dtype, stale)

        def with_loss(on_cpu: Parts) -> Tensor:
            return self.loss(self.run(placed := but_for(on_cpu)), placed)

        on_cpu = () if device.type == "cpu" else self._format_of(batch).on_cpu
        if on_cpu is None:
            uses = [with_loss] if tries_loss and not self._takes_model_loss(batch) else []
            with trial_pass(self.module):  # The batch may lack the labels that the loss needs.
                on_cpu = probe_placement(batch, [*uses, lambda parts: self.run(but_for(parts))])
            self._record(batch, on_cpu=on_cpu)
        return but_for(on_cpu or ())  # If nothing works, the caller meets the model's error.

    def place_samples(self, samples: Samples, stale: Collection[torch.dtype] = ()) -> Samples:
        return Samples(self.place(samples.batch, stale), samples.dims, samples.size)

    def in_chunks(
        self, groups: list[Samples], limit: int, collate: Collate | None
    ) -> list[Samples]:
        """The samples in order, in as few batches of at most `limit` as they allow."""
        return in_chunks(groups if collate or limit == 1 else self._padded(groups), limit, collate)

    def model_loss(self, batch: Mapping[str, Any]) -> ModelLoss:
        known = self._format_of(batch)
        if known.model_loss is not None and known.label_shift is not None:
            return ModelLoss(known.model_loss, known.label_shift, known.virtual_tokens or 0)
        loss = self._probe_model_loss(batch, Trials())
        found = {"label_shift": loss.label_shift, "virtual_tokens": loss.virtual_tokens or None}
        self._record(batch, model_loss=loss.formula, **found)
        return loss

    def likelihood(
        self, output: Tensor, batch: Batch, method: str, loss: Loss | None = None
    ) -> Likelihood | None:
        """For a method that cannot do without one. It is inferred anew, since tasks may differ."""
        loss, trials = loss or self.loss_for(batch), Trials()
        found = self._likelihood(output, batch, loss, self.declared, trials)
        if found and (warning := checked_likelihood(found, method, output, trials)):
            self.warn_once("likelihood", warning)
        return found

    def _format_of(self, batch: Batch) -> BatchFormat:
        if (structure := structure_of(batch)) not in self._formats:
            for part in self.declared.on_cpu or ():
                if part not in dict(leaves(batch)):
                    raise ValueError(f"on_cpu names {part}, and the batch has no such part")
        self.latest_format = self._formats.setdefault(structure, self.declared)
        return self.latest_format

    def _record(self, batch: Batch, **found: Any) -> None:
        self.latest_format = dataclasses.replace(self._format_of(batch), **found)
        self._formats[structure_of(batch)] = self.latest_format

    def _takes_model_loss(self, batch: Batch) -> bool:
        return self.loss.is_default and isinstance(batch, Mapping)

    def _trial(self, batch: Batch) -> tuple[Any, Callable[[], Tensor]]:
        output = self.run(batch := self.place(batch, FLOATS))
        return output, lambda: self.loss_of(output, batch)

    def _probe_model_loss(self, batch: Batch, trials: Trials) -> ModelLoss:
        placed = self.place(batch, FLOATS, tries_loss=False)
        return probe_model_loss(self.module, self.forward, placed, self.declared, trials)

    def _likelihood(
        self, output: Tensor, batch: Batch, loss: Loss, known: BatchFormat, trials: Trials
    ) -> Likelihood | None:
        """None if the loss ignores this whole batch, which then shows nothing."""
        found = infer_likelihood(output, batch, loss, known, trials)
        if found and None in (known.likelihood, known.class_dim):
            self._record(batch, likelihood=found.kind, class_dim=found.dim or "none")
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
        known = self._format_of(groups[0].batch).harmless_padding
        harmless = dict.fromkeys(names, known) if isinstance(known, bool) else dict(known or {})
        if self.declared.harmless_padding is None and not harmless.keys() >= {*names}:
            shortest = min(groups, key=lambda group: sum(lengths_in(group).values())).take(slice(1))
            pair = shortest.batch, padded(shortest, longest, self.module).batch
            with trial_pass(self.module):
                is_alike = probe_padding(*pair, self._trial)
            harmless = dict.fromkeys(names, is_alike) | harmless
            self._record(groups[0].batch, harmless_padding=harmless)
        if not names or not all(map(harmless.get, names)):
            return groups
        return join_neighbours(padded(group, longest, self.module) for group in groups)
