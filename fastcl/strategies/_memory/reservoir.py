"""A uniform sample of a stream, in a fixed total of slots (Vitter, 1985)."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fastcl._checks import checked_callable, checked_count, checked_integer
from fastcl._devices import sent
from fastcl._model.batches import Batch, Collate, Samples, copied, leaves
from fastcl._model.bound import BoundModel
from fastcl._model.chunks import even_slices, join_neighbours, padded_cat
from fastcl._model.keeping import items_in
from fastcl._model.parameters import dtype_of
from fastcl._model.passes import outside_inference_mode, trial_pass
from fastcl._model.probes.trials import Trials
from fastcl._model.whole import holds_batches, opened, samples_per_item, stored
from fastcl._precision import without_autocast
from fastcl._ranks import Ranks
from fastcl.strategies._memory.draw import Draw, total_size, warn_if_scattered
from fastcl.strategies._memory.packing import FLOATS_BY_NAME, dtype_names, packed, unpacked
from fastcl.strategies._memory.pieces import ChunkSize
from fastcl.strategies._memory.slots import Group, Slots
from fastcl.strategies._memory.task import distinct_positions
from fastcl.strategies._stepping import OncePerStep


class Owner(Protocol):
    """What a reservoir needs of its strategy."""

    bound_model: BoundModel

    @property
    def generator(self) -> torch.Generator: ...


class Reservoir:
    """A memory that needs no task boundary: the n-th sample gets a slot with chance capacity / n.

    Call `offer` and `draw` in the strategy's `penalty`, and `commit` in its `after_step`. As an
    attribute of the strategy, it is saved and resumed with it. Each rank stores its own samples,
    on the device where they came. Where samples are not sure to stand alone, a slot holds a whole
    batch, and the counts take every batch to be as large as the first.

    Args:
        strategy: The one that it serves.
        capacity: Samples kept, over all time and all ranks.
        annotate: `annotate(batch)` gives floats [B, ...] to keep with samples as they enter, such
            as their logits. It runs in eval mode, with no gradient, on those samples alone.
        collate: Makes one batch from a list of samples, as for a `DataLoader`. Without it, samples
            of unlike shape take separate passes. So they do if a sample's note has several
            dimensions, since `collate` might move the positions that the note describes. In a draw,
            notes of unlike shape are padded with NaN.
        chunk_size: The most samples that go through the model at once; by default as many as in
            the largest batch that was offered.

    Example:
        >>> from fastcl.strategies import Strategy
        >>> memory = Reservoir(Strategy(torch.nn.Linear(4, 3)), capacity=5)
        >>> memory.offer((torch.randn(8, 4), torch.arange(8) % 3))
        >>> memory.commit()
        >>> len(memory), memory.draw(2).size
        (5, 2)
    """

    def __init__(
        self,
        strategy: Owner,
        capacity: int,
        *,
        annotate: Callable[[Batch], Tensor] | None = None,
        collate: Collate | None = None,
        chunk_size: int | None = None,
    ) -> None:
        self.capacity = checked_count("capacity", capacity)
        self._chunk_size = ChunkSize(chunk_size)
        self.collate: Collate | None = checked_callable("collate", collate)
        self._model, self._annotate = strategy.bound_model, checked_callable("annotate", annotate)
        # Its own generator, since `end_task` reseeds the strategy's.
        seed = int(torch.randint(2**62, (), generator=strategy.generator, device="cpu"))
        self._generator = torch.Generator().manual_seed(seed)
        self._model.replays_loss = True
        self._seen = 0  # items, which are samples or whole batches
        self._item_size = 1  # the samples that each counts for
        self._slots = Slots(self.capacity)  # Those of other ranks' samples are empty here.
        self._offered: list[Samples] = []
        self._dtypes: set[torch.dtype] = set()  # The model's, when it stored samples.
        self._step: OncePerStep[bool] = OncePerStep()
        self._draws: dict[Hashable, OncePerStep[Draw]] = defaultdict(OncePerStep)

    def __len__(self) -> int:
        """The samples kept, over all ranks."""
        return self._held * self._item_size

    @property
    def seen(self) -> int:
        """The samples committed so far, over all ranks."""
        return self._seen * self._item_size

    @property
    def chunk_size(self) -> int:
        """The most remembered samples that go through the model at once."""
        return self._chunk_size.value

    def offer(self, batch: Batch) -> None:
        """Holds a copy of a batch for the next `commit`.

        With gradients off it does nothing, so that a validation batch never enters the memory.

        Args:
            batch: What the strategy's `penalty` was given.
        """
        if torch.is_grad_enabled() and not self._model.is_repeating:
            self._step.get(self._model, self._start_step)
            for items in items_in(self._model, batch, self.collate or self._model.collate):
                self._offered.append(stored(items, copy=True))
                self._chunk_size.see_batch(items.size)

    @outside_inference_mode()
    def commit(self) -> None:
        """Gives each offered sample its chance of a slot, and ends the step. Collective."""
        offered = join_neighbours(self._trainable(self._offered))
        if not self._seen:
            sizes = (size for part in offered for size in samples_per_item(part))
            self._item_size = max(self._model.ranks.gather(max(sizes, default=1)))
        room, arrivals = self._room, self._arrivals(sum(part.size for part in offered))
        numbers = torch.arange(self._seen, self._seen + len(arrivals), device="cpu")
        chances = torch.rand(
            len(arrivals), generator=self._generator, dtype=torch.float64, device="cpu"
        )
        slots = torch.where(numbers < room, numbers, (chances * (numbers + 1)).long())
        # Of two samples that draw one slot, the later keeps it.
        entering = {s: row for s, row in zip(slots.tolist(), arrivals, strict=True) if s < room}
        groups = self._admitted(offered, {row: slot for slot, row in entering.items() if row >= 0})

        self._seen += len(arrivals)
        self._slots.free(entering)
        for group in groups:
            self._slots.put(group)
        self._offered = []
        self._step.clear()
        self._draws.clear()

    def draw(self, count: int, name: Hashable = None) -> Draw:
        """Gives a `Draw` of remembered samples, chosen at random.

        The same arguments give the same draw until the next optimizer step, so accumulating
        micro-batches changes no result.

        Args:
            count: The most samples to draw. No sample is drawn twice.
            name: Tells the draws of one step apart. Another name gives an independent draw.
        """
        count = checked_count("count", count)
        return self._draws[count, name].get(self._model, lambda: self._draw(count))

    def state_dict(self) -> dict[str, Any]:
        """Gives this rank's samples, as tensors and plain values."""
        return {
            "capacity": self.capacity,
            "seen": self._seen,
            "item_size": self._item_size,
            "generator": self._generator.get_state(),
            "groups": _packed(self._slots.take(range(self._held))),
            "offered": [packed(part) for part in self._offered],
            "dtypes": dtype_names(self._dtypes),
            "batch_sizes": self._chunk_size.state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from a saved state. If it fails, nothing has changed.

        Args:
            state: What `state_dict` gave.
        """
        if state["capacity"] != self.capacity:
            raise ValueError(f"state has the capacity {state['capacity']}, not {self.capacity}")
        seen = checked_integer("seen", state["seen"])
        item_size = checked_count("item_size", state.get("item_size", 1))  # since format 4
        generator = torch.Generator().set_state(state["generator"].cpu())
        slots = _slots_in(state)
        offered = [unpacked(part) for part in state["offered"]]
        dtypes = {FLOATS_BY_NAME[name] for name in state["dtypes"]}
        self._dtypes, self._chunk_size = dtypes, self._chunk_size.resumed(state.get("batch_sizes"))
        self._seen, self._generator, self._slots, self._offered = seen, generator, slots, offered
        self._item_size = item_size
        self._step.clear()
        self._draws.clear()

    @property
    def _room(self) -> int:
        return max(1, self.capacity // self._item_size)

    @property
    def _held(self) -> int:
        return min(self._seen, self._room)

    def _start_step(self) -> bool:
        if self._offered:  # The loop left out after_step.
            self.commit()
        return True

    def _trainable(self, offered: list[Samples]) -> list[Samples]:
        """Leaves out a batch whose NaN or infinity reaches the loss: it would spoil later draws."""
        floats = [
            leaf
            for part in offered
            for _, leaf in leaves(part.batch)
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and not leaf.is_sparse
        ]
        if not floats or math.isfinite(sum(leaf.sum(dtype=torch.float32) for leaf in floats)):
            return offered

        def loss_on(part: Samples) -> Tensor:
            with trial_pass(self._model.module, "own" if holds_batches(part) else "eval"):
                return self._model.replayed(self._model.place(opened(part)[0].batch))[0]

        # A method of the user's may have no use for a loss.
        return [part for part in offered if math.isfinite(Trials().attempt(loss_on, part) or 0)]

    def _arrivals(self, count: int) -> list[int]:
        """For each sample of this step, over all ranks: its index here, or -1.

        Ranks take turns, as a `DistributedSampler` dealt the samples out to them.
        """
        ranks = self._model.ranks
        if ranks.size == 1:
            return list(range(count))
        if not self._seen:  # From here on all ranks draw alike, however each was seeded.
            self._generator.set_state(ranks.gather(self._generator.get_state())[0])
        sizes = [count * (rank == ranks.rank) for rank in range(ranks.size)]
        counts = ranks.add_up(sent(torch.tensor(sizes, device="cpu"), self._model.device)).tolist()
        return [
            index if rank == ranks.rank else -1
            for index in range(max(counts))
            for rank in range(ranks.size)
            if index < counts[rank]
        ]

    def _admitted(self, offered: list[Samples], slot_of: dict[int, int]) -> list[Group]:
        """`slot_of` has an entry for the index of each offered sample that enters."""
        groups, start = [], 0
        for part in offered:
            kept = [row for row in range(part.size) if start + row in slot_of]
            limit = 1 if holds_batches(part) else self.chunk_size
            for rows in (kept[some] for some in even_slices(len(kept), limit)):
                samples = (
                    part if len(rows) == part.size else part.take(torch.tensor(rows, device="cpu"))
                )
                groups.append(
                    Group([slot_of[start + row] for row in rows], samples, self._notes_on(samples))
                )
            start += part.size
        if groups and (dtype := dtype_of(self._model.module)) is not None:
            self._dtypes.add(dtype)
        return groups

    def _notes_on(self, samples: Samples) -> Tensor | None:
        if self._annotate is None:
            return None
        with torch.no_grad(), self._model.extra_pass(), without_autocast(self._model.device):
            notes = self._annotate(copied(self._model.place(opened(samples)[0].batch)))
        if isinstance(notes, Tensor) and holds_batches(samples):
            return notes[None]  # one for the item
        if not isinstance(notes, Tensor) or notes.shape[:1] != (samples.size,):
            found = list(notes.shape) if isinstance(notes, Tensor) else type(notes).__name__
            raise ValueError(
                f"annotate must give one row for each of {samples.size} samples, got {found}"
            )
        return notes

    def _draw(self, count: int) -> Draw:
        held, wanted = self._held, -(-count // self._item_size)
        slots = distinct_positions(held, wanted, self._generator).tolist() if held else []
        chunks: list[Samples] = []
        notes: list[Tensor] = []
        # Notes may have changed their form, as from all logits to the largest.
        for _, groups in itertools.groupby(sorted(self._slots.take(slots), key=_form), _form):
            some, their_notes = self._in_chunks(list(groups))
            chunks += some
            notes += their_notes
        warn_if_scattered(self._model, chunks, self.chunk_size)
        ranks = self._model.ranks
        # Ranks compare sizes only for whole batches, which all know of by their item size.
        size = len(slots) if ranks.size > 1 and self._item_size == 1 else total_size(chunks, ranks)
        return Draw(self._model, chunks, size, self._dtypes, notes)

    def _in_chunks(self, groups: list[Group]) -> tuple[list[Samples], Sequence[Tensor]]:
        notes = [sent(own.notes, self._model.device) for own in groups if own.notes is not None]
        if holds_batches(groups[0].samples):
            batches = [batch for group in groups for batch in opened(group.samples)]
            return batches, [row for rows in notes for row in rows]
        collate = None if _form(groups[0])[1] > 2 else self.collate or self._model.collate
        chunks = self._model.in_chunks([own.samples for own in groups], self.chunk_size, collate)
        # Notes from before and after a head grew differ in shape.
        joined = [padded_cat(notes, 0, math.nan)] if len(notes) > 1 else notes
        return chunks, joined[0].split([chunk.size for chunk in chunks]) if notes else ()


def dealt_reservoir(states: list[dict[str, Any]], ranks: Ranks) -> dict[str, Any]:
    """This rank's state, from those of any number of ranks."""
    first, groups = states[0], list[Group]()
    missing = range(min(first["seen"], first["capacity"]))[ranks.rank :: ranks.size]
    for state in states:  # Ranks that worked alone each hold all.
        held = {slot for group in groups for slot in group.slots}
        groups += _slots_in(state).take(slot for slot in missing if slot not in held)
    offered = [part for state in states[ranks.rank :: ranks.size] for part in state["offered"]]
    return first | {"groups": _packed(groups), "offered": offered}


def _packed(groups: list[Group]) -> list[dict[str, Any]]:
    return [
        packed(samples) | {"notes": notes, "slots": torch.tensor(slots, device="cpu")}
        for slots, samples, notes in groups
    ]


def _slots_in(state: Mapping[str, Any]) -> Slots:
    slots = Slots(state["capacity"])
    for group in state["groups"]:
        slots.put(Group(group["slots"].tolist(), unpacked(group), group["notes"]))
    return slots


def _form(group: Group) -> tuple[bool, int]:
    return holds_batches(group.samples), 0 if group.notes is None else group.notes.ndim
