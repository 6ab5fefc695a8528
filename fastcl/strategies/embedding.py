"""Embedding regularization (Pomponi, Scardapane, Lomonaco and Uncini, 2020)."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from fastcl._checks import check_choice, checked_count, checked_non_negative
from fastcl._choices import SAMPLINGS
from fastcl._devices import sent
from fastcl._model.batches import Batch, Samples, copied
from fastcl._model.chunks import in_chunks, join_neighbours
from fastcl._model.gradients import FlatLayout
from fastcl._model.layer_inputs import embed, layers_named
from fastcl._model.parameters import cloned, trainable
from fastcl._model.probes.padding import is_tokenized
from fastcl._model.sharding import part_of, whole_shape
from fastcl._model.snapshot import Snapshot
from fastcl.strategies._memory.draw import as_penalty
from fastcl.strategies._memory.pieces import piecewise
from fastcl.strategies._memory.task import TaskMemory
from fastcl.strategies._stepping import OncePerStep
from fastcl.strategies.episodic import EpisodicStrategy, MemoryOptions

_LEAST_WEIGHT = 1e-6  # At zero, a sample could never be drawn again.
_COLLAPSED = 1e-3  # Below this share of its stored length, an embedding counts as zero.


@dataclasses.dataclass
class _Targets:
    """For one task: the embeddings of this rank's samples, and the weights of all."""

    embeddings: list[Tensor]
    weights: Tensor
    times_drawn: Tensor

    def copy(self) -> "_Targets":
        return _Targets(
            list(self.embeddings), self.weights.cpu().clone(), self.times_drawn.cpu().clone()
        )


@dataclasses.dataclass
class _Draw:
    """From one task."""

    positions: Tensor
    held: Tensor  # the entries of `positions` that this rank holds


@dataclasses.dataclass
class _Step:
    """The draws, and this rank's samples of them all in turn, which share their passes."""

    draws: list[_Draw]
    chunks: list[Samples]
    stored: list[Tensor]
    repeats: Tensor
    distances: Tensor
    batch_directions: list[Tensor]  # of each micro-batch, in the reference network


class EmbeddingRegularization(EpisodicStrategy):
    """Keeps the embeddings of remembered samples pointing where their task left them.

    The penalty is `strength` times the sum, over past tasks, of the mean of `1 - cosine` on a
    weighted draw from the task's memory. It uses no labels.

    From "Efficient Continual Learning in Neural Networks with Embedding Regularization" (Pomponi,
    Scardapane, Lomonaco and Uncini, 2020).

    Args:
        model: The network to protect.
        layer: Name of the module whose input is the embedding; by default the last `nn.Linear`
            that runs.
        memory_size: Samples kept per task.
        sampling: The weight that a sample gets once drawn, having started at 1. `"uniform"`: 1.
            `"frequency"`: 1 / (1 + times drawn). `"distance"`: its latest distance. `"reference"`:
            its mean distance to the current batch, in a frozen random copy of the model.
        two_step: Makes `step` take one optimizer step on the loss, then one on the penalty.
        sample_size: Draws per past task and optimizer step, with replacement.
        strength: Weight of the penalty.
        options: `collate` and `chunk_size`, as for `EpisodicStrategy`, and those of `Strategy`.

    Example:
        >>> import torch
        >>> model, batch = torch.nn.Linear(4, 3), (torch.randn(8, 4), torch.arange(8) % 3)
        >>> strategy = EmbeddingRegularization(model, memory_size=5)
        >>> loss = strategy.step(batch, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> strategy.end_task([batch])
        >>> strategy.penalty(batch).item() < 1e-6  # Nothing has moved yet.
        True
    """

    def __init__(
        self,
        model: nn.Module,
        layer: str | None = None,
        memory_size: int = 100,
        strength: float = 1.0,
        sampling: str = "distance",
        two_step: bool = False,
        sample_size: int = 32,
        **options: Unpack[MemoryOptions],
    ) -> None:
        super().__init__(model, memory_size, **options)
        check_choice("sampling", sampling, SAMPLINGS)
        if layer is not None:
            layers_named(self.bound_model.module, layer)
        self.layer, self.sampling, self.two_step = layer, sampling, two_step
        self.bound_model.replays_loss = False
        self.bound_model.penalty_reads_batch |= sampling == "reference"
        self.strength = checked_non_negative("strength", strength)
        self.sample_size = checked_count("sample_size", sample_size)
        self._targets: list[_Targets] = []
        self._reference = Snapshot({}, self.bound_model.module)
        self._step: OncePerStep[_Step] = OncePerStep()
        self._unread: tuple[list[_Draw], Tensor] | None = None  # new weights, still on the device

    @property
    def steps_per_batch(self) -> int:
        return 2 if self.two_step else 1

    @property
    def sampling_weights(self) -> list[Tensor]:
        """For each past task, the weight of each remembered sample."""
        self._read_weights()
        return [targets.weights.clone() for targets in self._targets]

    def step(self, batch: Batch, optimizer: torch.optim.Optimizer) -> Tensor:
        if not self.two_step:
            return super().step(batch, optimizer)
        loss = self._optimize(lambda: self._batch_loss(copied(batch)), optimizer)
        if not self._memories or not self.strength:
            return loss
        penalty = self.penalty(batch)
        if penalty.requires_grad and (self._holds_shards or self.bound_model.ranks.size == 1):
            ready = [penalty]  # A closure must compute it anew.
            return loss + self._optimize(
                lambda: ready.pop() if ready else self.penalty(batch), optimizer
            )
        # The wrapper has no part in this pass, so it cannot average the gradients.
        layout = FlatLayout(trainable(self.bound_model.module).values())
        grad = layout.empty()
        layout.fill_with_gradient(grad, [penalty / self.bound_model.ranks.size])
        self.bound_model.module.zero_grad()
        layout.assign(self.bound_model.ranks.add_up(grad))
        self.before_step()
        optimizer.step()
        self.after_step()
        return loss + penalty.detach()

    def penalty(self, batch: Batch) -> Tensor:
        total = super().penalty(batch)
        if not self._memories or not self.strength:
            return total
        step = self._step.get(self.bound_model, self._draw)
        if step.chunks:
            distances = self._distances(step.chunks, step.stored)
            total = total + (distances * step.repeats).sum() / self.sample_size
            step.distances = distances.detach()
        if self.sampling == "reference":
            samples = self.bound_model.cut(batch, type(self).__name__)
            step.batch_directions.append(self._reference_directions([samples]))
        if self.bound_model.ranks.size == 1:  # Several ranks wait for before_step.
            self._reweight(step)
        return self.strength * as_penalty(total, self.bound_model)

    def before_step(self) -> None:
        super().before_step()
        if self.bound_model.ranks.size > 1 and self._step.value is not None:
            self._reweight(self._step.value)

    def after_step(self) -> None:
        super().after_step()
        self._step.clear()

    def _draw(self) -> _Step:
        self._read_weights()
        device = self.bound_model.device
        draws, parts, stored, held_repeats = [], [], [], []
        for memory, targets in zip(self._memories, self._targets, strict=True):
            if targets.embeddings and targets.embeddings[0].device != device:
                targets.embeddings = [row.to(device) for row in targets.embeddings]
            drawn = targets.weights.multinomial(self.sample_size, True, generator=self._generator)
            positions, repeats = drawn.unique(return_counts=True)
            targets.times_drawn[positions] += repeats
            held, indices = memory.locate(positions)
            draws.append(_Draw(positions, held))
            parts += memory.take(indices)
            stored += [targets.embeddings[index] for index in indices.tolist()]
            held_repeats.append(repeats[held])
        chunks = self._in_chunks(join_neighbours(parts))
        repeats = sent(torch.cat(held_repeats), device)
        return _Step(draws, chunks, stored, repeats, torch.zeros(0, device=device), [])

    def _reweight(self, step: _Step) -> None:
        if self.sampling == "uniform":
            return
        if self.sampling == "reference":
            seen = torch.cat(step.batch_directions)
            sums = self.bound_model.ranks.add_up(
                torch.cat([seen.sum(0), seen.new_full((1,), len(seen))])
            )
            directions = self._reference_directions(step.chunks)  # on every rank
            if step.chunks:
                step.distances = 1 - (directions * sums[:-1] / sums[-1]).sum(1)

        if self.sampling == "frequency":
            for draw, targets in zip(step.draws, self._targets, strict=True):
                targets.weights[draw.positions] = 1 / (1 + targets.times_drawn[draw.positions])
            return

        ends = [0, *itertools.accumulate(len(draw.positions) for draw in step.draws)]
        held = torch.cat([draw.held + start for draw, start in zip(step.draws, ends, strict=False)])
        weights = torch.zeros(ends[-1], device=step.distances.device)
        weights.index_copy_(0, sent(held, weights.device), step.distances.to(weights))
        self._unread = step.draws, self.bound_model.ranks.add_up(weights)

    def _read_weights(self) -> None:
        """As late as possible, so that the host does not wait between forward and backward."""
        if self._unread is None:
            return
        (draws, weights), self._unread = self._unread, None
        by_task = weights.cpu().double().split([len(draw.positions) for draw in draws])
        for draw, new, targets in zip(draws, by_task, self._targets, strict=False):
            new, before = new.clamp(min=_LEAST_WEIGHT), targets.weights[draw.positions]
            targets.weights[draw.positions] = torch.where(new.isfinite(), new, before)

    def _embed(self, chunks: list[Samples]) -> list[Tensor]:
        def embed_chunk(index: int) -> Tensor:
            return embed(self.bound_model, self.layer, self._placed(chunks[index]))

        with self.bound_model.extra_pass():
            return list(piecewise(embed_chunk, len(chunks), self.bound_model.module))

    def _distances(self, chunks: list[Samples], stored: list[Tensor]) -> Tensor:
        distances, start = [], 0
        for chunk, current in zip(chunks, self._embed(chunks), strict=True):
            rows, start = stored[start : start + len(current)], start + len(current)
            if current.ndim == 3 and self._collate is None and is_tokenized(chunk):
                rows = [_padded(value, current.shape[1]) for value in rows]
            if other := {value.shape for value in rows} - {current.shape[1:]}:
                raise ValueError(
                    f"an embedding changed shape from {list(other.pop())} to "
                    f"{list(current.shape[1:])}; choose a layer= whose input keeps its size, "
                    "whatever the padding"
                )
            distances.append(cosine_distances(current, torch.stack(rows).to(current)))
        return torch.cat(distances)

    def _reference_directions(self, chunks: list[Samples]) -> Tensor:
        """Unit vectors, [B, E]. Any dimensions between are averaged, since they may be ragged."""
        bound = self.bound_model
        embeddings = self._reference.run(bound.module, lambda: self._embed(chunks), bound.shards)
        pooled = []
        for chunk, value in zip(chunks, embeddings, strict=True):
            if (
                is_tokenized(chunk)
                and (mask := chunk.batch["attention_mask"]).shape == value.shape[:-1]
            ):
                value = value.where(sent(mask, value.device)[..., None] != 0, 0)
            pooled.append(value.reshape(len(value), -1, value.shape[-1]).mean(1))
        return normalize(torch.cat(pooled)) if pooled else torch.zeros(0, 0, device=bound.device)

    def _items_in(self, loader: Iterable[Batch]) -> Iterator[Samples]:
        return self.bound_model.cut_each(loader, type(self).__name__)

    def _add_memory(self, memory: TaskMemory) -> None:
        embeddings = self.bound_model.ranks.together(lambda: self._first_embeddings(memory))
        if self.sampling == "reference" and not self._reference.tensors:
            self._reference = _random_snapshot(self.bound_model.module, self._generator)
        weights = torch.ones(memory.size, dtype=torch.float64, device="cpu")
        self._targets.append(_Targets(embeddings, weights, torch.zeros_like(weights)))
        super()._add_memory(memory)

    def _set_memories(self, memories: list[TaskMemory]) -> None:
        super()._set_memories(memories)
        self._step.clear()

    @torch.no_grad()
    def _first_embeddings(self, memory: TaskMemory) -> list[Tensor]:
        chunks = in_chunks(memory.groups, self.chunk_size, self._collate)  # with no padding of ours
        embeddings = self._embed(chunks)
        if not all(value.isfinite().all() for value in embeddings):
            raise ValueError("an embedding of this task is not finite; check the data and weights")
        return [row for value in map(self._without_ignored, embeddings, chunks) for row in value]

    def _without_ignored(self, embeddings: Tensor, samples: Samples) -> Tensor:
        """With NaN at the tokens that the loss ignores, such as padding."""
        if embeddings.ndim == 2:
            return embeddings
        with self.extra_pass(), contextlib.suppress(ValueError):  # It may give no logits.
            missing = self.scored_outputs(self._placed(samples).batch).isnan()
            for dim in (-1, 1) if missing.ndim == embeddings.ndim else ():
                if (ignored := missing.all(dim)).shape == embeddings.shape[:-1] and ignored.any():
                    return embeddings.masked_fill(ignored[..., None], math.nan)
        return embeddings

    def _state(self) -> dict[str, Any]:
        self._read_weights()
        targets = [vars(targets.copy()) for targets in self._targets]
        return {
            **super()._state(),
            "targets": targets,
            "reference": self._reference.state(self.bound_model.module),
        }

    def _load_state(self, state: Mapping[str, Any]) -> None:
        targets = [_Targets(**fields).copy() for fields in state["targets"]]
        reference = Snapshot(cloned(state["reference"]), self.bound_model.module)
        if self.sampling == "reference" and targets and not reference.tensors:
            raise ValueError('state has no reference network; it is not from sampling="reference"')
        super()._load_state(state)
        self._targets, self._reference, self._unread = targets, reference, None


def _padded(tokens: Tensor, length: int) -> Tensor:
    return pad(tokens, (0, 0, 0, max(length - len(tokens), 0)), value=math.nan)


def _random_snapshot(model: nn.Module, generator: torch.Generator) -> Snapshot:
    """The model with each trainable matrix drawn anew, scaled by its number of inputs."""
    snapshot = Snapshot.of(model)
    for name, parameter in trainable(model).items():
        if len(shape := whole_shape(parameter)) > 1 and shape.numel():
            noise = part_of(torch.randn(shape, generator=generator, device="cpu"), parameter)
            # Halved, so that recurrent weights contract.
            snapshot.tensors[name].copy_(noise * 0.5 * shape[1:].numel() ** -0.5)
    return snapshot


def cosine_distances(current: Tensor, stored: Tensor) -> Tensor:
    """1 - cosine for each sample, [B]. A stored zero has no direction to keep, and gives 0.

    What is stored as NaN does not count.
    """
    if stored.ndim > 2:
        counts = ~stored.isnan()
        current, stored = current.where(counts, 0).flatten(1), stored.where(counts, 0).flatten(1)
    length, stored_length = current.norm(dim=1), stored.norm(dim=1)
    has_direction = stored_length > 0
    stored_length = torch.where(has_direction, stored_length, 1)
    # The true gradient grows as 1 / length. This one stays modest, and leads back.
    length = torch.where(length > _COLLAPSED * stored_length, length, stored_length)
    cosines = (current * stored).sum(1) / (length * stored_length)
    return torch.where(has_direction, 1 - cosines, 0)
